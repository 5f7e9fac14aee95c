/* What the two kinds of file bdev share. For bdev/file/ only. */
#pragma once

#include <semaphore.h>

#include "bdev/file.h"
#include "bdev/file/backing.h"

/* A way of doing asynchronous I/O, with one context on each reactor for all of its bdevs. */
struct file_engine {
    const struct bdev_ops *ops;
    int (*start)(struct reactor *reactor, struct error *error);
    void (*stop)(struct reactor *reactor);
    unsigned bdev_count;
};

struct file_bdev {
    struct bdev bdev;
    struct backing backing;
    struct file_engine *engine;
    /* The page cache has dropped data that it could not write. No later flush can be honest. */
    bool writeback_failed;

    /* A thread for each file, so that one that hangs holds up no other. */
    struct {
        pthread_t thread;
        sem_t posted;
        struct mailbox jobs;
        bool stopping;
    } worker;
};

static inline struct file_bdev *file_of(const struct bdev *bdev)
{
    return container_of(bdev, struct file_bdev, bdev);
}

/* With the control lock. */
int file_create(struct file_engine *engine, const struct bdev_file_options *options,
                struct bdev **created, struct error *error);
void file_destroy(struct bdev *bdev);
int file_worker_start(struct file_bdev *file);
void file_worker_stop(struct file_bdev *file);

/* On a reactor. Has the worker serve any request with blocking calls. */
void file_worker_submit(struct file_bdev *file, struct bdev_io *io);
/* On a reactor. Ends a request with the kernel's result: a count of bytes or a negative errno. */
void file_complete(struct file_bdev *file, struct bdev_io *io, long result);

/* The engines keep the bdev of a request in its scratch. */
static inline struct file_bdev **file_of_io(struct bdev_io *io)
{
    return bdev_io_scratch(io, struct file_bdev *);
}

static inline int file_rw_flags(const struct bdev_io *io)
{
    return io->op == BDEV_WRITE && (io->flags & BDEV_FUA) ? RWF_DSYNC : 0;
}
