/*
 * Changing a bdev under load: drain it, and then put a filter on it, or replace it with another.
 * Its users notice only a pause. A bdev that is not drained and has no filter pays nothing for
 * this.
 *
 * These need the control lock, and a claim on the stack of each bdev, unless they say otherwise.
 */
#pragma once

#include "bdev/core/bdev.h"
#include "bdev/core/diversion.h"

/*
 * Holds new requests back, the daemon's own too, and waits for those in flight, with the lock given
 * up. It does not wait for throttled ones. With -ETIMEDOUT the bdev has been resumed.
 */
int bdev_drain(struct bdev *bdev, uint64_t timeout_ns, struct error *error);
/*
 * Does the same for several at once, none of which is on another. It drains all of them, or none.
 */
int bdev_drain_all(struct bdev *const *group, unsigned count, uint64_t timeout_ns,
                   struct error *error);
/* Ends a drain, and lets the requests that it held go on. */
void bdev_resume(struct bdev *bdev);

/* Puts a filter on a drained bdev. NULL takes the filter off, which may then be freed. */
void bdev_set_filter(struct bdev *bdev, struct bdev_filter *filter);
/* Takes off a filter that holds no request and passes all on. It needs no drain, and no claim. */
void bdev_clear_filter(struct bdev *bdev);

/*
 * Checks that bdev_replace() would work: `successor` must be unused and like `old`, and each user
 * of `old` must have a `replaced` callback.
 */
int bdev_check_replace(const struct bdev *old, const struct bdev *successor, struct error *error);
/*
 * Gives `successor` the users, the layers, the rate limits and the statistics of `old`, which is
 * drained, and then the requests that were held. Passive users stay. Afterwards `old` is resumed
 * and unused, with no filter. It never gives the lock up.
 */
void bdev_replace(struct bdev *old, struct bdev *successor);
