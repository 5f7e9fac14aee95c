/* The one place where requests are checked and counted between layers. */
#include "bdev/core/io.h"

#include <stdlib.h>

#include "bdev/core/pool.h"
#include "bdev/core/qos/gate.h"
#include "bdev/core/splitter.h"
#include "bdev/core/stats.h"

#define RELAY_SLOTS 256

/* Carries a request on into `bdev`, with a fresh stack of frames. */
struct relay {
    struct bdev_pool pool;
    struct bdev *bdev;
};

struct relayed {
    struct bdev_io io;
    struct bdev_pool *pool;
};

static ALWAYS_INLINE void enter(struct bdev *bdev, struct bdev_io *io, unsigned depth)
{
    uint64_t size = bdev_size(bdev);

    io->depth = depth + 1;
    io->frames[depth] = (struct bdev_frame){NULL, &bdev->stats[reactor_self->index]};

    if (unlikely(!range_fits(io->offset, io->length, size) ||
                 ((io->offset | io->length) & (bdev->block_size - 1))))
        bdev_complete(io, -ERANGE);
    else if (unlikely(bdev->read_only) && io->op != BDEV_READ)
        bdev_complete(io, io->op == BDEV_FLUSH ? 0 : -EROFS);
    else if (unlikely(io->length == 0) && io->op != BDEV_FLUSH)
        bdev_complete(io, 0);
    else if (likely(!load_relaxed(&bdev->qos) && !load_relaxed(&bdev->off_quick_path)))
        splitter_admit(bdev, io);
    else
        gates_pass(bdev, io->paid ? NULL : bdev, io);
}

void bdev_submit(struct bdev *bdev, struct bdev_io *io)
{
    io->start_ticks = reactor_self->now;
    io->paid = false;
    io->is_whole = true;
    bdev_io_track(io);
    enter(bdev, io, 0);
}

void bdev_submit_child(struct bdev *bdev, struct bdev_io *child)
{
    child->start_ticks = reactor_self->now;
    bdev_io_track(child);
    enter(bdev, child, 1);
}

static void relayed_done(struct bdev_io *io)
{
    struct relayed *relayed = container_of(io, struct relayed, io);

    bdev_complete(io->frames[0].context, io->status);
    bdev_pool_give(relayed->pool, relayed);
}

static void start_relayed(struct bdev_pool *pool, struct bdev_io *io, void *slot)
{
    struct relayed *relayed = slot;

    relayed->pool = pool;
    bdev_child_init(&relayed->io, io, relayed_done);
    bdev_submit_child(container_of(pool, struct relay, pool)->bdev, &relayed->io);
}

static COLD void relay(struct bdev *bdev, struct bdev_io *io)
{
    struct bdev_pool *pool = load_acquire(&bdev->relay);

    ASSERT(pool);

    void *slot = bdev_pool_take(pool, io);
    if (slot)
        start_relayed(pool, io, slot);
}

void bdev_relay_attach(struct bdev *bdev)
{
    /* The request may be a child, whose first frame names its parent. */
    if (bdev->relay || 1 + (bdev->levels_above + 1) * BDEV_FRAMES_EACH <= BDEV_IO_FRAMES)
        return;

    struct relay *relay = must_alloc(sizeof(*relay));
    *relay = (struct relay){{start_relayed}, bdev};
    bdev_pool_init(&relay->pool, sizeof(struct relayed), RELAY_SLOTS);
    store_release(&bdev->relay, &relay->pool);
}

void bdev_relay_detach(struct bdev *bdev)
{
    if (bdev->relay)
        bdev_pool_free(bdev->relay);
    free(bdev->relay);
    bdev->relay = NULL;
}

void bdev_forward(struct bdev *base, struct bdev_io *io)
{
    if (unlikely(io->depth > BDEV_IO_FRAMES - BDEV_FRAMES_EACH))
        relay(base, io);
    else
        enter(base, io, io->depth);
}

static ALWAYS_INLINE void count_and_charge(struct bdev_stats *stats, const struct bdev_io *io,
                                           const struct bdev_latency *latency)
{
    bdev_stats_count(stats, io, latency);
    if (unlikely(io->flags & BDEV_PART_PAID) && stats->gate)
        gate_charge_zeros(stats->gate, io);
}

static ALWAYS_INLINE void unwind(struct bdev_io *io, const struct bdev_latency *latency)
{
    while (io->depth) {
        const struct bdev_frame *frame = &io->frames[--io->depth];

        if (likely(!frame->function))
            count_and_charge(frame->context, io, latency);
        else if (!frame->function(io, frame->context))
            return;
    }

    struct bdev_link flight = io->flight;
    flight.next->previous = flight.previous;
    store_relaxed(&flight.previous->next, flight.next);
    io->done(io);
}

static unsigned run_completions(struct poller *poller)
{
    struct bdev_local *local = container_of(poller, struct bdev_local, poller);
    struct bdev_io *io = local->first_ended;
    unsigned count = 0;

    if (!io)
        return 0;
    /* What ends during these callbacks waits for the next turn, which bounds this one. */
    local->first_ended = NULL;
    local->last_link = &local->first_ended;

    /* Requests that began in one turn share their start, and so the search for its bucket. */
    uint64_t now = reactor_update_now(reactor_self);
    struct bdev_latency latency = {0};
    for (; io; count++) {
        struct bdev_io *next = io->next;
        uint64_t ticks = now - io->start_ticks;

        if (ticks != latency.ticks)
            latency = (struct bdev_latency){ticks, histogram_bucket(ticks)};
        unwind(io, &latency);
        io = next;
    }
    return count;
}

static uint64_t prepare_sleep(struct poller *poller)
{
    return bdev_local_of(reactor_self)->first_ended ? 0 : SLEEP_FOREVER;
}

static void start_here(void *unused)
{
    struct bdev_local *local = bdev_local_of(reactor_self);

    local->poller = (struct poller){.poll = run_completions, .prepare_sleep = prepare_sleep};
    local->last_link = &local->first_ended;
    local->flight = (struct bdev_link){&local->flight, &local->flight};
    reactor_add_poller(reactor_self, POLL_COMPLETE, &local->poller);
}

static void stop_here(void *unused)
{
    struct bdev_local *local = bdev_local_of(reactor_self);

    ASSERT(!local->first_ended);
    reactor_remove_poller(reactor_self, &local->poller);
}

void bdev_io_start(void)
{
    for (unsigned i = 0; i < reactor_count; i++)
        reactor_call(reactors[i], start_here, NULL);
}

void bdev_io_stop(void)
{
    for (unsigned i = 0; i < reactor_count; i++)
        reactor_call(reactors[i], stop_here, NULL);
}

struct awaited_io {
    struct bdev_io io;
    struct bdev *bdev;
    struct event done;
};

static void signal_awaited(struct bdev_io *io)
{
    event_signal(&container_of(io, struct awaited_io, io)->done);
}

static void submit_awaited(void *argument)
{
    struct awaited_io *awaited = argument;

    bdev_submit(awaited->bdev, &awaited->io);
}

int bdev_io_wait(struct bdev *bdev, enum bdev_op op, unsigned flags, uint64_t offset,
                 uint64_t length, void *buffer)
{
    struct iovec iov = {buffer, length};
    struct awaited_io awaited = {
        .io = {.op = op,
               .flags = flags | BDEV_INTERNAL,
               .iov = &iov,
               .iov_count = buffer ? 1 : 0,
               .offset = offset,
               .length = length,
               .done = signal_awaited},
        .bdev = bdev,
    };

    reactor_call(reactors[0], submit_awaited, &awaited);
    reactor_await(&awaited.done);
    return awaited.io.status;
}
