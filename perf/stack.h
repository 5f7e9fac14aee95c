/* The bdevs that `ringway-perf bdev` builds from a SPEC. Needs the control lock. */
#pragma once

#include "bdev/core/bdev.h"
#include "perf/options.h"

/*
 * Builds the SPEC of operand `index`, and stores the top bdevs in `disks`: --split of them, or one.
 * A file is opened read-only unless the workload writes or flushes.
 */
int stack_create(const struct options *options, unsigned index, struct bdev **disks,
                 struct error *error);

/* Takes the stack apart from the top, as far as it was built. `disks` started as all NULL. */
void stack_destroy(struct bdev **disks);
