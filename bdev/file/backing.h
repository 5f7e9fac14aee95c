/* Opens the file or kernel block device behind a bdev, safely. Off the reactors. */
#pragma once

#include "base/error.h"

struct backing {
    char *path;
    int fd;
    bool is_device;
    bool direct;
    uint64_t numa_nodes;
    uint32_t sector_bytes;          /* the unit of offsets, lengths and buffers in direct I/O */
    uint32_t physical_sector_bytes; /* 0 when unknown */
};

/* Locks it against other processes and bdevs, and refuses it while it is mounted. */
int backing_open(struct backing *backing, const char *path, bool read_only, struct error *error);
void backing_close(struct backing *backing);
int backing_size(const struct backing *backing, uint64_t *bytes, struct error *error);
