/*
 * Notices what happens to a backing behind the daemon's back. Even a look at a path can hang, so
 * threads of this module look, and callers get what was last seen. All of this runs off the
 * reactors.
 */
#pragma once

#include "bdev/backends/file/backing.h"
#include "bdev/core/health.h"

struct inspection *inspection_new(const struct backing *backing);
/* Frees it, without waiting for a look that is under way. */
void inspection_free(struct inspection *inspection);

/*
 * Raises `finding` for what was last seen, and starts a new look when one is due. `bytes` is the
 * size that the backing must have.
 */
void inspection_report(struct inspection *inspection, uint64_t bytes, bool measure_room,
                       struct bdev_finding *finding);
