/*
 * An RBD bdev. For bdev/rbd/ only.
 *
 * A reactor cuts requests into slots, each with a private buffer, and posts them to the disk's
 * worker. That hands them to librbd, and sends them back as messages. Only the reactor touches a
 * request and its buffers, so it can let go of them at any time: the slot is then an orphan.
 */
#pragma once

#include <semaphore.h>

#include "bdev/rbd/image.h"

#define CHANNEL_SLOTS 128
#define SLOT_BYTES (256 * KIB)

struct slot {
    struct message message; /* its mail also takes it to the worker, from either side */
    struct channel *channel;
    struct bdev_io *parent; /* the reactor's. NULL in a free slot and in an orphan */
    uint64_t skip;          /* where in the parent it starts */
    bool orphaned;          /* set by the reactor, and read by the worker */
    struct image_io io;
    int status;
    TAILQ_ENTRY(slot) link; /* the worker's */
};

/* One reactor's share of a disk. */
struct channel {
    struct rbd_disk *disk;
    struct reactor *reactor;
    struct bdev_io_list waiting; /* requests with parts that have no slot yet */
    struct timer timer;
    char *buffers;
    unsigned free_count;
    struct slot *free[CHANNEL_SLOTS]; /* a stack, so that few pages are ever touched */
    struct slot slots[CHANNEL_SLOTS];
    LIST_ENTRY(channel) link;
} CACHE_ALIGNED;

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
    struct channel *channels; /* once it is registered */

    /* Written by the worker. The state is stored last. */
    struct image image;
    uint64_t image_bytes; /* as it was opened */
    struct error failure;
    enum disk_state state;

    /* For the worker, which `wake` wakes. */
    sem_t wake;
    struct mailbox posted, ended;
    uint64_t cuts; /* grows after slots have been orphaned */
    bool leaving;  /* its submitter has stopped */
    bool closing;

    /* The reactors'. */
    const void *last_io; /* never followed */
    bool stalled;        /* requests were cut off, and none has completed since */

    /* Held briefly, and never by a reactor. */
    pthread_mutex_t lock;
    bool has_reactors; /* slots may be sent to them */
    struct {
        enum resize_state state;
        bool awaited;
        uint64_t bytes;
        struct error error; /* with a code of 0 after a success */
    } resize;

    unsigned holds;
    LIST_ENTRY(rbd_disk) link;
};

static inline struct rbd_disk *disk_of(const struct bdev *bdev)
{
    return container_of(bdev, struct rbd_disk, bdev);
}

/* Any thread but a reactor. Frees the disk with the last hold. */
void disk_release(struct rbd_disk *disk);
/* The worker's thread. It has a hold. */
void *disk_worker_main(void *disk);

/* With the control lock. */
int channels_start(struct rbd_disk *disk, struct error *error);
/* With the control lock, once the disk has no requests. Orphans may still have the buffers. */
void channels_stop(struct rbd_disk *disk);
void channels_free(struct rbd_disk *disk);
/* On a reactor. */
void channel_submit(struct bdev *bdev, struct bdev_io *io);
