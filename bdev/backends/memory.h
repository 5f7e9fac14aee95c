/* Bdevs with no storage behind them. These need the control lock. */
#pragma once

#include "bdev/core/bdev.h"

struct bdev_memory_options {
    const char *name;
    const unsigned char *uuid; /* may be NULL */
    uint64_t num_blocks;
    uint32_t block_size;
    uint32_t physical_block_size; /* may be 0 */
};

/* Drops writes, and leaves the buffer of a read untouched. */
extern const struct bdev_ops bdev_null_ops;
int bdev_null_create(const struct bdev_memory_options *options, struct bdev **created,
                     struct error *error);

/* A RAM disk. All of its memory is taken at once. */
extern const struct bdev_ops bdev_malloc_ops;
int bdev_malloc_create(const struct bdev_memory_options *options, struct bdev **created,
                       struct error *error);
