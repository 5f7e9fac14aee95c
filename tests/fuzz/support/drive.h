/* A drive in memory that checks each request, and can keep requests until it is told to end them.
 */
#pragma once

#include "bdev/core/bdev.h"

#define DRIVE_BYTES (768 * KIB)

extern struct drive {
    struct bdev bdev;
    uint8_t *data;
    uint64_t start, end; /* no request may go outside these */
    bool forbids_changes, holds;
    bool (*may_use)(const void *buffer, size_t bytes); /* optional */
    bool may_bounce; /* so a lone buffer of whole blocks is allowed anywhere, if it starts a page */
    struct bdev_io_list held;
} drive;

/* Registers it, with whatever data it had. */
struct bdev *drive_create(uint32_t block_size, struct bdev_limits limits);
/* Registers it full of zeros, and returns its middle third, the only part that may be touched. */
struct bdev *drive_create_part(uint32_t block_size, struct bdev_limits limits);
/* Ends the oldest held request that comes after `skip` others, counting round and round. */
void drive_end_one(unsigned skip, int status);
/* Ends all, and holds no more. */
void drive_release(void);
