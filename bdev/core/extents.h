/*
 * What a range of a bdev holds: data or zeros, and whether it has changed since a snapshot. Export,
 * backup, move and rebuild use this to leave out what they need not copy.
 */
#pragma once

#include "bdev/core/bdev.h"

/* Each flag is a promise, so an answer with none is always right. */
enum bdev_extent_flag {
    BDEV_EXTENT_ZEROS = 1,     /* it reads as zeros, and takes no space */
    BDEV_EXTENT_UNCHANGED = 2, /* it reads as it does in `since` */
    BDEV_EXTENT_LOST = 4,      /* damage has made its contents unknown, and a read fails */
};

struct bdev_extent {
    uint64_t length;
    unsigned flags;
};

/*
 * Describes the stretch that starts at `offset`: at least one block, and at most `length` bytes.
 * The next stretch may have the same flags. The range is whole blocks within the bdev, or else the
 * result is -ERANGE. The answer covers every write that had completed before the call.
 *
 * `since` is NULL, or a snapshot that the bdev descends from; any other gives -EINVAL. Beyond its
 * end, a snapshot counts as zeros. The caller keeps both bdevs open.
 *
 * It runs on any thread but a reactor, without the control lock, and may wait for storage.
 */
int bdev_extent(struct bdev *bdev, struct bdev *since, uint64_t offset, uint64_t length,
                struct bdev_extent *extent);
