/* An NBD bdev, whose worker hands a remote's slots to libnbd. It is for bdev/backends/nbd/ only. */
#pragma once

#include "bdev/backends/nbd.h"
#include "bdev/core/extents.h"
#include "bdev/core/remote.h"

enum disk_state {
    DISK_OPENING,
    DISK_FAILED, /* to open */
    DISK_READY,
    DISK_RECONNECTING,
    DISK_REFUSED, /* the server answers, but its export is not the one that was opened */
};

/* A call of bdev_extent(). The worker answers each one, with no flags if it cannot find out. */
struct question {
    struct mail mail;
    uint64_t offset;
    struct bdev_extent *extent;
    struct event answered;
};

struct nbd_disk {
    struct bdev bdev;
    struct remote remote;

    /* Written by the worker. The options are fixed once the state has left DISK_OPENING. */
    struct nbd_options options;
    enum disk_state state;
    uint64_t stamp;   /* that of the latest connection */
    bool writes_lost; /* the next flush fails */

    /* For the worker, which remote_wake() wakes. */
    struct mailbox questions;
    bool closing;

    pthread_mutex_t lock; /* held briefly, and never by a reactor */
    struct error failure; /* with that lock: why there is no connection */

    struct event opened;
    unsigned holds;
};

/* Drops a reference, and frees the disk with the last one. Reactors must not call it. */
void nbd_disk_release(struct nbd_disk *disk);
/* This is the worker's thread. It owns a reference to the disk. */
void *nbd_worker_main(void *disk);
