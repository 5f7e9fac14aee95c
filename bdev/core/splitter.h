/*
 * Serves a request that is beyond a bdev's limits as several pieces that are within them. A stretch
 * whose buffers the bdev cannot take goes through a bounce buffer. It is for bdev/ only.
 */
#pragma once

#include "bdev/core/device.h"

/* These run with the control lock. */
void splitter_start(void);
void splitter_stop(void);
/* Fills in the limits that the bdev left at 0. */
void splitter_attach(struct bdev *bdev);
void splitter_detach(struct bdev *bdev);

/* These run on a reactor. */
bool splitter_fits_fully(const struct bdev *bdev, const struct bdev_io *io);
void splitter_submit(struct bdev *bdev, struct bdev_io *io);

static ALWAYS_INLINE bool splitter_fits(const struct bdev *bdev, const struct bdev_io *io)
{
    if (io->op > BDEV_WRITE || bdev->limits_buffers)
        return splitter_fits_fully(bdev, io);
    /* Within a boundary, the first and last bytes differ only in lower bits. 0 masks out all. */
    return io->length <= bdev->limits.max_transfer_bytes &&
           !((io->offset ^ (io->offset + io->length - 1)) & -(uint64_t)bdev->limits.boundary_bytes);
}

/* Gives a request to the bdev itself, in pieces if need be. */
static ALWAYS_INLINE void splitter_admit(struct bdev *bdev, struct bdev_io *io)
{
    if (bdev->has_limits && unlikely(!splitter_fits(bdev, io)))
        splitter_submit(bdev, io);
    else
        bdev->ops->submit(bdev, io);
}
