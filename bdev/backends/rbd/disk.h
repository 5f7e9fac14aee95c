/* An RBD bdev, whose worker hands a remote's slots to librbd. It is for bdev/backends/rbd/ only. */
#pragma once

#include "bdev/backends/rbd/image.h"

enum disk_state {
    DISK_OPENING,
    DISK_FAILED, /* to open */
    DISK_READY,
    DISK_RECONNECTING,
    DISK_FENCED,
    DISK_CLOSED,
};

enum resize_state {
    RESIZE_NONE,
    RESIZE_ASKED,
    RESIZE_RUNNING,
    RESIZE_DONE,
};

struct rbd_disk {
    struct bdev bdev;
    struct rbd_options options;
    uint64_t opened_ns;
    struct remote remote; /* started once it is registered */

    /* Written by the worker. The state is stored last. */
    struct image image;
    uint64_t image_bytes; /* as it was opened */
    struct error failure;
    enum disk_state state;

    /* For the worker, which remote.wake wakes. */
    struct mailbox ended;
    bool closing;

    /* Held briefly, and never by a reactor. */
    pthread_mutex_t lock;
    struct {
        enum resize_state state;
        bool awaited;
        uint64_t bytes;
        struct error error; /* with a code of 0 after a success */
    } resize;

    unsigned holds;
};

static inline struct rbd_disk *disk_of(const struct bdev *bdev)
{
    return container_of(bdev, struct rbd_disk, bdev);
}

/* Drops a reference, and frees the disk with the last one. Reactors must not call it. */
void disk_release(struct rbd_disk *disk);
/* This is the worker's thread. It owns a reference to the disk. */
void *disk_worker_main(void *disk);
