/*
 * Intercepts the requests of a bdev that is drained or has a filter (bdev/core/drain.h). All of
 * this runs on reactors.
 */
#pragma once

#include "bdev/core/cancel.h"
#include "bdev/core/device.h"

struct bdev_filter {
    /*
     * On a reactor. Gets each request after its range check and its rate limits, and before the
     * splitter. It ends in bdev_complete() or bdev_pass(), now or later, and may use one frame
     * (bdev_on_return()). To other bdevs it sends child requests only (bdev/core/pool.h).
     */
    void (*submit)(struct bdev_filter *filter, struct bdev_io *io);
};

/* On a reactor, for a filter: passes a request on to the bdev itself. */
void bdev_pass(struct bdev *bdev, struct bdev_io *io);

/* The rest is for bdev/core/. */

/* One reactor's view of a bdev that is drained or has a filter. */
struct bdev_diversion {
    bool drained;
    struct bdev_filter *filter;
    struct bdev_backlog held;
} CACHE_ALIGNED;

static inline struct bdev_diversion *diversion_of(const struct bdev *bdev)
{
    return &bdev->diversions[reactor_self->index];
}

/* Takes a request that has passed the limits of a `diverted` bdev. */
void bdev_divert(struct bdev *bdev, struct bdev_io *io);
