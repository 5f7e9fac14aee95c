/*
 * Finding volume stores on bdevs as they appear. All of this runs with the control lock, or before
 * any thread.
 */
#pragma once

#include <jansson.h>

#include "bdev/core/bdev.h"

/* Opens the bdev's store, if it has one and may be looked at. A failure is logged. */
void examine_new_bdev(struct bdev *bdev);

/* Keeps the store that `spec` names from being opened unasked. */
int keep_store_closed(json_t *spec, struct error *error);
/* Forgets a store that was found on the bdev and not opened, since it is there no longer. */
void forget_unopened(const struct bdev *bdev);
/* Returns the name of some store of this host that was closed or could not be opened, or NULL. */
const char *unopened_store_name(void);

/* Appends the calls that must come before all bdevs. */
void save_examine_options(json_t *calls);
/* Appends the call that opens the bdev's store. */
void save_examine(const struct bdev *bdev, json_t *calls);
/* Notes that the records of all open stores are in the saved state. */
void examine_note_saved(void);
