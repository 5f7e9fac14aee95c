/*
 * Ringway's block layer as a library. docs/library.md is its manual.
 *
 * A thread opens a channel, submits requests to it and polls it. The I/O is done inside
 * ringway_poll(), on that thread. All else may be called from any thread, and may block.
 *
 * A function that fails returns a negative errno, and ringway_error() then tells why.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define RINGWAY_CHANNELS_MAX 64
#define RINGWAY_DEPTH_MAX 65536

struct ringway_disk;
struct ringway_channel;

/* Starts the library, once in a process. `channels` is the most that will be open at one time. */
int ringway_start(unsigned channels);
/* Closes all bdevs cleanly. It is refused while a channel or a disk is open. */
int ringway_stop(void);
/* Returns the cause of this thread's last failure. The text is good until the next one. */
const char *ringway_error(void);

/*
 * Creates a bdev. `spec` is null[:SIZE], malloc[:SIZE], uring:PATH, aio:PATH, uring_cmd:PATH or
 * nvme:PCI_ADDRESS, whose bdevs are NAMEn1 and so on. Only a PATH can be `read_only`.
 */
int ringway_create(const char *name, const char *spec, bool read_only);
/*
 * Creates the bdevs of a file for `ringwayd -c`, and leaves out its controllers. At most once, and
 * only in libringway-config. After a failure, those before the failed call exist.
 */
int ringway_configure(const char *path);

/* Opens a bdev by name, alias or UUID. It may be opened many times, and used on any channels. */
int ringway_open(const char *name, struct ringway_disk **disk);
/* Closes a disk. ringway_poll() must have returned all of its requests. */
void ringway_close(struct ringway_disk *disk);

struct ringway_geometry {
    uint64_t size; /* in bytes; 0 once the device has gone */
    uint32_t block_size;
    bool read_only;
};

struct ringway_geometry ringway_geometry(const struct ringway_disk *disk);

/*
 * Returns zeroed pages that devices can reach directly, or NULL. Other memory works too, but may be
 * copied.
 */
void *ringway_alloc(size_t bytes);
void ringway_free(void *memory, size_t bytes);

/* A channel belongs to the thread that opens it, which must close it before it ends. */
int ringway_channel_open(unsigned depth, struct ringway_channel **channel);
/* Waits for the requests that have been submitted, and drops their completions. */
void ringway_channel_close(struct ringway_channel *channel);

enum ringway_op {
    RINGWAY_READ,
    RINGWAY_WRITE,
    RINGWAY_FLUSH,   /* makes every completed write durable; it has no range */
    RINGWAY_DISCARD, /* leaves the range with its old contents, zeros, or a mix */
    RINGWAY_WRITE_ZEROES,
};

struct ringway_request {
    struct ringway_disk *disk;
    enum ringway_op op;
    bool durable;            /* write, write-zeroes: it completes only when it is durable */
    uint64_t offset, length; /* in bytes, and in whole blocks */
    void *buffer;            /* read, write: the library's until the request has been returned */
    void *cookie;            /* comes back in the completion */
};

struct ringway_completion {
    void *cookie;
    /*
     * 0 or a negative errno: -ERANGE for a range that is outside the disk or not in whole blocks,
     * -EROFS, -ENOSPC in a full store, -ENODEV once the device has gone, -EIO and the like.
     */
    int status;
};

/*
 * Queues a copy of the request, which the next ringway_poll() starts. Requests are not ordered. It
 * returns -EAGAIN while `depth` of them have yet to be returned.
 */
int ringway_submit(struct ringway_channel *channel, const struct ringway_request *request);
/* Starts what is queued, and returns up to `max` completions. It never waits for a device. */
unsigned ringway_poll(struct ringway_channel *channel, struct ringway_completion *completions,
                      unsigned max);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
