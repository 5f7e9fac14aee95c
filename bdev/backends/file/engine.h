/*
 * What the two kinds of file bdev share. It is for bdev/backends/file/ only.
 *
 * A reactor gives the kernel only what it can begin at once (RWF_NOWAIT), and all else goes to the
 * file's own threads. io_uring's workers are never used: a reactor's files would share their number
 * and their queues, and a killed reactor would wait for one that hangs before it let go of any
 * file.
 */
#pragma once

#include "bdev/backends/file.h"
#include "bdev/backends/file/backing.h"
#include "bdev/backends/file/threads.h"
#include "bdev/core/cancel.h"
#include "bdev/core/range_lock.h"

#define FILE_ALIGNMENT_MAX (64 * KIB)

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
    bool holds_aio; /* as well, for the writes that its threads begin */
    /* Of offsets and lengths in direct I/O. The worker raises it when the kernel asks for more. */
    uint32_t alignment;
    struct range_lock range_lock; /* the worker's, for writes of less than that */
    /* The page cache has dropped data that it could not write. No later flush can be honest. */
    bool writeback_failed;

    bool always_waits;     /* the kernel has no RWF_NOWAIT for it, or it has no direct I/O */
    bool ran_out_of_space; /* at any time */
    struct inspection *inspection;

    /* The threads take turns at being the worker, which serves the jobs that go in order. */
    struct {
        struct file_threads threads;
        struct file_lane *lanes; /* one for each reactor */
        char *buffer;            /* NULL until a request is emulated */
    } worker;
};

static inline struct file_bdev *file_of(const struct bdev *bdev)
{
    return container_of(bdev, struct file_bdev, bdev);
}

/* These run with the control lock. */
int file_create(struct file_engine *engine, const struct bdev_file_options *options,
                struct bdev **created, struct error *error);
void file_destroy(struct bdev *bdev);
void file_probe(struct bdev *bdev, struct bdev_finding *finding);
int file_worker_start(struct file_bdev *file);
void file_worker_stop(struct file_bdev *file);

/* These two serve `extent` and `stamp` of bdev_ops. */
int file_extent(struct bdev *bdev, struct bdev *since, uint64_t offset, struct bdev_extent *extent);
uint64_t file_modified_ns(struct bdev *bdev);

/* Has the worker serve any request with blocking calls. It runs on a reactor. */
void file_worker_submit(struct file_bdev *file, struct bdev_io *io);
/*
 * Has a thread make the one call for a read, write or flush that has begun. It runs on a reactor.
 */
void file_offload(struct file_bdev *file, struct bdev_io *io);
/*
 * Ends a request that has begun, with a count of bytes or a negative errno. It runs on a reactor.
 */
void file_complete(struct file_bdev *file, struct bdev_io *io, long result);

/* Ends what file_offload() took, likewise. It runs on a reactor. */
void file_complete_offloaded(struct bdev_io *io, long result);

/*
 * A thread that waited for each write to a file would serve one at a time, since a file system may
 * keep its lock meanwhile. So the thread only begins them, in the reactor's libaio context.
 */
extern struct file_engine aio_engine;
/* Reserves a place in that context, or returns false if it is full. It runs on a reactor. */
bool aio_reserve(void);
/* Submits a list of writes that each have a place. It runs on one of the file's threads. */
void aio_begin_writes(struct mail *jobs);

/* Reads or writes the whole range, and returns 0 or a negative errno. It runs on the worker. */
int file_transfer(int fd, bool writing, char *buffer, size_t length, uint64_t offset);
/*
 * Serves the stretch from `offset` to `end` of a read, a write or a write-zeroes. It runs on the
 * worker.
 */
int file_emulate(struct file_bdev *file, const struct bdev_io *io, uint64_t offset, uint64_t end,
                 uint32_t alignment);
/* Returns whether direct I/O with this alignment takes a request as it is. */
bool file_is_aligned(const struct bdev_io *io, uint32_t alignment);

/* A file bdev keeps this in a request's scratch. */
struct file_request {
    struct file_bdev *file;
    struct range_use use; /* for a write that has begun */
    /* One message carries it to a thread, and then back. */
    struct message message;
    struct reactor *reactor;
};

static inline struct bdev_io *file_io_of(struct message *message)
{
    return container_of(container_of(message, struct file_request, message), struct bdev_io,
                        scratch);
}

static inline struct file_bdev *file_of_io(struct bdev_io *io)
{
    return bdev_io_scratch(io, struct file_request)->file;
}

/*
 * Returns true if the engine is to serve the request. Otherwise a thread has it. It runs on a
 * reactor.
 */
static ALWAYS_INLINE bool file_begin(struct file_bdev *file, struct bdev_io *io)
{
    struct file_request *request = bdev_io_scratch(io, struct file_request);
    uint32_t alignment = load_relaxed(&file->alignment);

    /* Up to the bdev's limits, the splitter has seen to the alignment. */
    if (unlikely(io->op > BDEV_FLUSH) ||
        (unlikely(alignment > file->bdev.limits.length_alignment) &&
         !file_is_aligned(io, alignment)) ||
        (io->op == BDEV_WRITE &&
         unlikely(!range_use_begin(&file->range_lock, &request->use, io->offset, io->length)))) {
        file_worker_submit(file, io);
        return false;
    }
    request->file = file;
    if (unlikely(io->op == BDEV_FLUSH) || unlikely(load_relaxed(&file->always_waits))) {
        file_offload(file, io);
        return false;
    }
    return true;
}

static inline int file_sync_flag(const struct bdev_io *io)
{
    return io->op == BDEV_WRITE && (io->flags & BDEV_FUA) ? RWF_DSYNC : 0;
}
