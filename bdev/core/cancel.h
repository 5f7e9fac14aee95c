/*
 * Taking requests back from storage that does not answer, so that their submitter can stop.
 *
 * A request is cut off only where nothing can touch its buffers afterwards: while it waits in a
 * backlog, on any back end, or while a remote one works on a private copy (bdev/core/remote.h). One
 * whose buffers a kernel or a drive has is waited for, however long that takes.
 *
 * A submitter names its requests by the memory that their `struct bdev_io` lie in, which costs the
 * request path nothing. All of this is for the requests' reactor.
 */
#pragma once

#include "bdev/core/request.h"

/* How often to ask bdev_is_stuck(), while waiting for requests to end. */
#define BDEV_STUCK_CHECK_NS 10000000

/* A range of memory. It names all the requests whose `struct bdev_io` lie in it. */
struct bdev_span {
    const void *start;
    size_t bytes;
};

static inline bool bdev_span_covers(struct bdev_span span, const void *address)
{
    return (uintptr_t)address - (uintptr_t)span.start < span.bytes;
}

/* A child request belongs to the submitter of its parent. */
static inline bool bdev_span_has(struct bdev_span span, const struct bdev_io *io)
{
    return bdev_span_covers(span, bdev_io_root(io));
}

/* Returns whether one of the requests has waited for long, and could be cut off. */
bool bdev_is_stuck(struct bdev_span requests);
/*
 * Ends all that can be cut off with -ECANCELED. They may have taken effect in part, and on a remote
 * bdev may yet. One that has pieces at a device ends after those.
 */
void bdev_cut_off(struct bdev_span requests);

/* A back end or a layer adds one of these wherever it keeps requests that can be cancelled. */
struct bdev_holder {
    bool (*is_stuck)(struct bdev_holder *holder, struct bdev_span requests);
    /* It may remove its own holder, and no other. */
    void (*cut_off)(struct bdev_holder *holder, struct bdev_span requests);
    LIST_ENTRY(bdev_holder) link;
};

void bdev_holder_add(struct bdev_holder *holder);
void bdev_holder_remove(struct bdev_holder *holder);
bool bdev_io_is_overdue(const struct bdev_io *io);

/* Requests that wait for a resource, oldest first. The owner zeroes it and sets `cancel`. */
struct bdev_backlog {
    struct bdev_io_list waiting;
    /* Ends a request that has been taken out, with -ECANCELED. */
    void (*cancel)(struct bdev_io *io);
    struct bdev_holder holder; /* added while any are waiting */
};

void bdev_backlog_push(struct bdev_backlog *backlog, struct bdev_io *io);
/* Removes and returns the oldest request. The backlog must not be empty. */
struct bdev_io *bdev_backlog_pop(struct bdev_backlog *backlog);

/* Moves the requests of the span to a list of their own. */
struct bdev_io_list bdev_io_list_extract(struct bdev_io_list *list, struct bdev_span requests);
