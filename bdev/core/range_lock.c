#include "bdev/core/range_lock.h"

#include <stdlib.h>

static void announce(struct message *message)
{
    struct range_lock_part *part = container_of(message, struct range_lock_part, announcement);
    const struct range_use *use;

    part->start = part->lock->start;
    part->end = part->lock->end;
    part->serial = load_relaxed(&part->lock->serial);
    LIST_FOREACH (use, &part->uses, link)
        part->blockers += range_use_meets(use, part);
    if (!part->blockers)
        event_signal(&part->clear);
}

void range_lock_init(struct range_lock *lock)
{
    *lock = (struct range_lock){must_alloc(reactor_count * sizeof(*lock->parts))};
    for (unsigned i = 0; i < reactor_count; i++)
        lock->parts[i] = (struct range_lock_part){
            .lock = lock, .announcement.run = announce, .waiters.cancel = bdev_complete_cancelled};
}

void range_lock_free(struct range_lock *lock)
{
    free(lock->parts);
}

void range_lock_take(struct range_lock *lock, uint64_t start, uint64_t end)
{
    lock->start = start;
    lock->end = end;
    store_release(&lock->serial, lock->serial + 1);
    for (unsigned i = 0; i < reactor_count; i++) {
        lock->parts[i].clear = (struct event){0};
        reactor_send(reactors[i], &lock->parts[i].announcement);
    }
    for (unsigned i = 0; i < reactor_count; i++)
        reactor_await(&lock->parts[i].clear);
}

void range_use_wait(struct range_lock *lock, struct bdev_io *io)
{
    bdev_backlog_push(&lock->parts[reactor_self->index].waiters, io);
}

static void retry_waiters(void *argument)
{
    struct range_lock *lock = argument;
    struct bdev_backlog *waiters = &lock->parts[reactor_self->index].waiters;

    while (waiters->waiting.first)
        lock->retry(lock, bdev_backlog_pop(waiters));
}

void range_lock_give(struct range_lock *lock)
{
    store_release(&lock->serial, lock->serial + 1);
    for (unsigned i = 0; lock->retry && i < reactor_count; i++)
        reactor_call(reactors[i], retry_waiters, lock);
}
