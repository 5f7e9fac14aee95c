/*
 * Storage across a network can be away for hours, and a request that was sent cannot be recalled.
 * So a remote bdev works on private buffers, and can let go of a request before the storage has
 * ended it. It serves nothing newer until the storage has.
 *
 * A submitter names its requests by the memory that their `struct bdev_io` lie in, which costs the
 * request path nothing. That holds since no layer on a remote bdev makes requests of its own.
 */
#pragma once

#include "base/util.h"

/* How often to ask bdev_remote_is_stuck(), while waiting for requests to end. */
#define BDEV_REMOTE_CHECK_NS 10000000

struct bdev_span {
    const void *start;
    size_t bytes;
};

/* Any thread. Whether there is a remote bdev at all. */
bool bdev_remote_exists(void);

/* On the requests' reactor. Whether one of them waits for storage that does not answer. */
bool bdev_remote_is_stuck(struct bdev_span requests);
/* Likewise. Ends those that are at a remote bdev with -ECANCELED. They may still take effect. */
void bdev_remote_cut_off(struct bdev_span requests);

/* Off the reactors. Their submitter has stopped, and may go on at another host. */
void bdev_remote_leave(struct bdev_span requests);

static inline bool bdev_span_has(struct bdev_span span, const void *io)
{
    return (uintptr_t)io - (uintptr_t)span.start < span.bytes;
}
