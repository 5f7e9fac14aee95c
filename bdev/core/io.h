/*
 * A request's way down a stack of bdevs and back. bdev/core/request.h has the request itself. All
 * of this runs on reactors only, unless a function says otherwise.
 */
#pragma once

#include "bdev/core/request.h"

/*
 * Starts a request. io->done() follows later, never from inside this call. A range that is
 * outside the bdev or not in whole blocks gives -ERANGE, and a change to a read-only one -EROFS.
 * A request never fails for lack of room: it waits.
 */
void bdev_submit(struct bdev *bdev, struct bdev_io *io);

/* A layer calls this to pass a request on to the bdev below, after adjusting its offset. */
void bdev_forward(struct bdev *base, struct bdev_io *io);

/* A layer calls this in place of bdev_submit() for a request from bdev_child_init(). */
void bdev_submit_child(struct bdev *bdev, struct bdev_io *child);

/*
 * Submits a BDEV_INTERNAL request through a reactor, waits for it with no deadline, and returns its
 * status. It runs off the reactors. A task with a claim gives the control lock up meanwhile.
 */
int bdev_io_wait(struct bdev *bdev, enum bdev_op op, unsigned flags, uint64_t offset,
                 uint64_t length, void *buffer);

/* The rest is for bdev/, off the reactors. */

/* Gives a bdev a pool of child requests, if it is so deep that a request can run out of frames. */
void bdev_relay_attach(struct bdev *bdev);
void bdev_relay_detach(struct bdev *bdev);
/* These add and remove each reactor's completion poller. */
void bdev_io_start(void);
void bdev_io_stop(void);
