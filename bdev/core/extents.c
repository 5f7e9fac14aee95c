#include "bdev/core/extents.h"

int bdev_extent(struct bdev *bdev, struct bdev *since, uint64_t offset, uint64_t length,
                struct bdev_extent *extent)
{
    if (!length || !range_fits(offset, length, bdev_size(bdev)) ||
        (offset | length) & (bdev->block_size - 1))
        return -ERANGE;
    *extent = (struct bdev_extent){length};
    if (!bdev->ops->extent)
        return since ? -EINVAL : 0;
    return bdev->ops->extent(bdev, since, offset, extent);
}
