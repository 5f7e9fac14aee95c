/*
 * Answers bdev_extent() from the server's block status, one question at a time. It is for the
 * worker.
 */
#pragma once

#include "bdev/backends/nbd/disk.h"
#include "bdev/backends/nbd/link.h"

/* It starts as all zeros. */
struct block_status {
    struct mail *waiting;
    struct question *asked; /* NULL once it has been answered, even if that was for lack of time */
    uint64_t deadline_ns;
    bool in_flight;
    struct bdev_extent reply;
};

/* Sends and answers what it can. Returns when it is to be called again, at the latest. */
uint64_t block_status_serve(struct block_status *status, struct nbd_disk *disk, struct link *link);
