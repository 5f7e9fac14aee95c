/*
 * Lets one thread keep the reactors' writes out of a range of bytes: for a read-modify-write, or to
 * copy the range for a mirror. A reactor never waits for it, and shares no cache line that is
 * written while the lock is free. It lists its writes in flight, and one that meets the range is
 * either handed to that thread or queued with range_use_wait().
 *
 * To lock [8K, 12K) while reactor 1 is writing [0, 64K): the holder publishes the range, and sends
 * each reactor a message. From then on they turn such writes away. Reactor 0 lists none in the
 * range, and answers at once. Reactor 1 answers when its write has ended.
 */
#pragma once

#include "bdev/core/cancel.h"

/* A write in flight. */
struct range_use {
    uint64_t start, end;
    LIST_ENTRY(range_use) link;
};

/* One reactor's. */
struct range_lock_part {
    LIST_HEAD(, range_use) uses;
    uint64_t start, end; /* the range that was last announced here */
    uint64_t serial;     /* of that locking */
    unsigned blockers;   /* uses that it is waiting for */

    struct bdev_backlog waiters;
    struct range_lock *lock;
    struct message announcement;
    struct event clear;
} CACHE_ALIGNED;

struct range_lock {
    struct range_lock_part *parts;
    /* Written by the holder. */
    uint64_t serial; /* odd while it is locked */
    uint64_t start, end;
    /* Set after range_lock_init(), for range_use_wait(). It runs on the request's reactor. */
    void (*retry)(struct range_lock *lock, struct bdev_io *io);
};

void range_lock_init(struct range_lock *lock);
void range_lock_free(struct range_lock *lock);

/*
 * Locks the range, and waits for the writes in flight there. One thread at a time may hold the
 * lock, and no reactor.
 */
void range_lock_take(struct range_lock *lock, uint64_t start, uint64_t end);
void range_lock_give(struct range_lock *lock);

static inline bool range_use_meets(const struct range_use *use, const struct range_lock_part *part)
{
    return use->start < part->end && part->start < use->end;
}

/*
 * Lists a write that is about to start, or returns false while any of its range is locked. It runs
 * on a reactor.
 */
static ALWAYS_INLINE bool range_use_begin(struct range_lock *lock, struct range_use *use,
                                          uint64_t offset, uint64_t length)
{
    struct range_lock_part *part = &lock->parts[reactor_self->index];

    use->start = offset;
    use->end = offset + length;
    /* Pairs with the store in range_lock_give(), which follows the holder's write. */
    if (unlikely(range_use_meets(use, part)) && load_acquire(&lock->serial) == part->serial)
        return false;
    LIST_INSERT_HEAD(&part->uses, use, link);
    return true;
}

/* Keeps a request that was turned away until the lock is given, and then hands it to `retry`. */
void range_use_wait(struct range_lock *lock, struct bdev_io *io);

/* Takes a write that has ended off the list, on the same reactor. */
static ALWAYS_INLINE void range_use_end(struct range_lock *lock, struct range_use *use)
{
    struct range_lock_part *part = &lock->parts[reactor_self->index];

    LIST_REMOVE(use, link);
    if (unlikely(part->blockers) && range_use_meets(use, part) && --part->blockers == 0)
        event_signal(&part->clear);
}
