/* Finding volume stores on bdevs as they appear. With the control lock, or before any thread. */
#pragma once

#include <jansson.h>

#include "bdev/core/bdev.h"

/* Opens the bdev's store, if it has one and may be looked at. A failure is logged. */
void examine_new_bdev(struct bdev *bdev);

/* Keeps the store that `spec` names from being opened unasked. */
int keep_store_closed(json_t *spec, struct error *error);
/* What was found on the bdev, and not opened, is there no longer. */
void forget_unopened(const struct bdev *bdev);
/* The name of some store that was closed or could not be opened, and is this host's. Or NULL. */
const char *unopened_store_name(void);

/* Comes before all bdevs. */
void save_examine_options(json_t *calls);
/* The record of the bdev's store. */
void save_examine(const struct bdev *bdev, json_t *calls);
/* The records of all open stores are in the saved state. */
void examine_note_saved(void);
