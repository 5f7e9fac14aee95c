/* Alone in its file, so that the simulator can link one that leaves a chosen flush out. */
#include "bdev/lvol/internal.h"

int lvol_flush_base(struct bdev *base, enum lvol_flush purpose)
{
    return bdev_io_wait(base, BDEV_FLUSH, 0, 0, 0, NULL);
}
