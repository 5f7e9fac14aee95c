#include "bdev/core/pool.h"

#include <stdlib.h>

#include "base/dma.h"

struct bdev_pool_lane {
    char *slots;
    unsigned ever_used, in_use; /* the second leaves out those set aside */
    void *freed; /* the most recently used first, so that few pages are ever touched */
    struct bdev_backlog backlog;
    bool is_starting;
} CACHE_ALIGNED;

static size_t lane_bytes(const struct bdev_pool *pool)
{
    return pool->slot_bytes * (pool->slot_count + pool->spare_count);
}

void bdev_pool_init(struct bdev_pool *pool, size_t slot_bytes, unsigned slot_count)
{
    pool->slot_bytes = align_up(slot_bytes, CACHE_LINE);
    pool->slot_count = slot_count;
    pool->lanes = must_alloc(reactor_count * sizeof(*pool->lanes));
    for (struct bdev_pool_lane *lane = pool->lanes; lane < pool->lanes + reactor_count; lane++) {
        lane->slots = pages_alloc(lane_bytes(pool));
        lane->backlog.cancel = bdev_complete_cancelled;
        ASSERT(lane->slots);
        if (pool->for_dma)
            dma_register(lane->slots, pool->slot_bytes * slot_count, -1, 0, NULL);
    }
}

void bdev_pool_free(struct bdev_pool *pool)
{
    for (unsigned i = 0; pool->lanes && i < reactor_count; i++) {
        if (pool->for_dma)
            dma_unregister(pool->lanes[i].slots);
        pages_free(pool->lanes[i].slots, lane_bytes(pool));
    }
    free(pool->lanes);
    pool->lanes = NULL;
}

static void *take(const struct bdev_pool *pool, struct bdev_pool_lane *lane)
{
    void *slot = lane->freed;

    if (unlikely(lane->in_use == pool->slot_count))
        return NULL;
    if (likely(slot))
        lane->freed = *(void **)slot;
    else if (lane->ever_used < pool->slot_count + pool->spare_count)
        slot = lane->slots + lane->ever_used++ * pool->slot_bytes;
    lane->in_use += slot != NULL;
    return slot;
}

void *bdev_pool_take(struct bdev_pool *pool, struct bdev_io *io)
{
    struct bdev_pool_lane *lane = &pool->lanes[reactor_self->index];
    void *slot = take(pool, lane);

    if (unlikely(!slot))
        bdev_backlog_push(&lane->backlog, io);
    return slot;
}

/* `start` may give its slot back at once, and must not recurse through the whole backlog. */
static void start_waiting(struct bdev_pool *pool, struct bdev_pool_lane *lane)
{
    if (likely(!lane->backlog.waiting.first) || lane->is_starting)
        return;
    lane->is_starting = true;
    for (void *slot; lane->backlog.waiting.first && (slot = take(pool, lane));)
        pool->start(pool, bdev_backlog_pop(&lane->backlog), slot);
    lane->is_starting = false;
}

void bdev_pool_take_back(struct bdev_pool *pool, void *slot)
{
    struct bdev_pool_lane *lane = &pool->lanes[reactor_self->index];

    *(void **)slot = lane->freed;
    lane->freed = slot;
    start_waiting(pool, lane);
}

void bdev_pool_give(struct bdev_pool *pool, void *slot)
{
    pool->lanes[reactor_self->index].in_use--;
    bdev_pool_take_back(pool, slot);
}

void bdev_pool_set_aside(struct bdev_pool *pool)
{
    struct bdev_pool_lane *lane = &pool->lanes[reactor_self->index];

    lane->in_use--;
    start_waiting(pool, lane);
}

void bdev_child_init(struct bdev_io *child, struct bdev_io *parent,
                     void (*done)(struct bdev_io *child))
{
    child->op = parent->op;
    child->flags = parent->flags;
    child->paid = parent->paid;
    child->iov_count = parent->iov_count;
    child->iov = parent->iov;
    child->offset = parent->offset;
    child->length = parent->length;
    child->done = done;
    child->unthrottle = parent->unthrottle;
    child->released_ticks = child->zeros_written = 0;
    child->depth = 0;
    bdev_on_return(child, bdev_child_mark, parent);
}
