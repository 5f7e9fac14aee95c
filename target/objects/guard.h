/*
 * What a missing record names stays its own until it is forgotten. Otherwise a retry could one day
 * join one tenant's controller to another's disk. Without a state folder nothing was promised, so
 * there the record is forgotten instead, with all that depends on it. All of this runs with the
 * control lock.
 */
#pragma once

#include "bdev/core/bdev.h"
#include "target/objects/record.h"

/* Refuses a call that would take or free what a missing record names. */
int guard_call(const char *method, json_t *params, struct error *error);
/*
 * Refuses to hand a writer the bdev that a missing store's or layer's record names. `bdev` may be
 * NULL.
 */
int check_not_recorded_store(const struct bdev *bdev, struct error *error);
/* Returns whether a name that the daemon chooses itself may be this one. */
bool bdev_name_is_free(const char *name);
/* Returns whether a missing disk has this address, by which its guest still knows it. */
bool missing_has_target(const char *controller, int target);

/* These give missing records up, and return how many, or -EBUSY while one is being opened. */

/*
 * This one takes those of a bdev or a drive, and of all that depends on it other than through a
 * store.
 */
int forget_bdev(const char *name, struct error *error);
int forget_controller(const char *name, struct error *error);
/* This one takes those of stores on this bdev or of this name. Either may be NULL. */
int forget_stores(const struct bdev *bdev, const char *store_name, struct error *error);
