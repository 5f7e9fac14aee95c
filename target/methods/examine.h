/* Finding volume stores on bdevs as they appear. With the control lock, or before any thread. */
#pragma once

#include <jansson.h>

#include "bdev/bdev.h"

/* Opens the bdev's store, if it has one and may be looked at. A failure is logged. */
void examine_new_bdev(struct bdev *bdev);

/* Tells of a call that is to come. A bdev that it exports or splits will not be looked at. */
void examine_foresee(const char *method, json_t *params);
/* Those calls have been made. */
void examine_forget(void);

/* The calls that open a store which a probe would not. The first comes before all bdevs. */
void save_examine_options(json_t *calls);
void save_examine(const struct bdev *bdev, json_t *calls);
