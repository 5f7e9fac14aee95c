/* Equal parts of a bdev, named BASEp0, BASEp1 and so on. These need the control lock. */
#pragma once

#include "bdev/core/bdev.h"

#define BDEV_SPLIT_PARTS_MAX 4096

struct bdev_split_info {
    struct bdev *base;
    unsigned index, count;
    uint64_t offset;
};

extern const struct bdev_ops bdev_split_ops;

/* With `part_bytes` 0, the parts share the whole base. Creates all of them or none. */
int bdev_split_create(struct bdev *base, unsigned count, uint64_t part_bytes, struct error *error);
int bdev_split_delete(struct bdev *base, bool force, struct error *error);

/* Returns a part, or NULL when `base` is not split or has no such part. */
struct bdev *bdev_split_part(const struct bdev *base, unsigned index);
struct bdev_split_info bdev_split_info(const struct bdev *part);
