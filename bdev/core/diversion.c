#include "bdev/core/diversion.h"

#include "bdev/core/splitter.h"

void bdev_pass(struct bdev *bdev, struct bdev_io *io)
{
    splitter_admit(bdev, io);
}

void bdev_divert(struct bdev *bdev, struct bdev_io *io)
{
    struct bdev_diversion *diversion = diversion_of(bdev);

    if (diversion->drained) {
        io->released_ticks = UINT64_MAX;
        bdev_backlog_push(&diversion->held, io);
    } else if (diversion->filter) {
        diversion->filter->submit(diversion->filter, io);
    } else {
        bdev_pass(bdev, io);
    }
}
