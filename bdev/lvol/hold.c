/*
 * Writes that have found no room, and requests whose source is away. One waits on its own reactor,
 * holding nothing that others need, and tries again now and then. A VM that stops takes it back
 * into its ring.
 */
#include "base/clock.h"
#include "base/log.h"
#include "bdev/lvol/request.h"

#define RETRY_NS (20 * NS_PER_MS)
/*
 * A stop that has not taken a request back by then cannot, as another layer has made it. This is
 * well beyond the time for which a queue is unthrottled when it is only to move to another reactor.
 */
#define STOP_TIMEOUT_MS 5000

void lvol_end_hold(struct bdev_io *io)
{
    struct lvol_request *request = lvol_request_of(io);

    if (request->held)
        __atomic_sub_fetch(&request->lvol->held_writes, 1, __ATOMIC_RELAXED);
    request->held = false;
    request->stopping_ms = 0;
}

static struct bdev_io_list take_all(struct lvol_lane *lane)
{
    struct bdev_io_list all = lane->held;

    lane->held = (struct bdev_io_list){0};
    bdev_holder_remove(&lane->holder);
    timer_cancel(&lane->retry);
    return all;
}

static void retry(struct timer *timer)
{
    struct bdev_io_list all = take_all(container_of(timer, struct lvol_lane, retry));

    for (struct bdev_io *io; (io = bdev_io_list_pop(&all));) {
        io->released_ticks = reactor_self->now;
        lvol_continue(io);
    }
}

static bool is_stuck(struct bdev_holder *holder, struct bdev_span requests)
{
    for (struct bdev_io *io = container_of(holder, struct lvol_lane, holder)->held.first; io;
         io = io->next)
        if (bdev_span_has(requests, io))
            return true;
    return false;
}

static void cut_off(struct bdev_holder *holder, struct bdev_span requests)
{
    struct lvol_lane *lane = container_of(holder, struct lvol_lane, holder);
    struct bdev_io_list cut = bdev_io_list_extract(&lane->held, requests);

    if (!lane->held.first)
        take_all(lane);
    for (struct bdev_io *io; (io = bdev_io_list_pop(&cut));) {
        lvol_end_hold(io);
        io->released_ticks = reactor_self->now;
        bdev_complete(io, -ECANCELED);
    }
}

/* Only a submitter that can say when it is stopping may be kept waiting without end. */
static bool can_be_held(const struct bdev_io *io)
{
    return io->unthrottle && !(io->flags & BDEV_NEVER_HELD);
}

static bool may_wait(struct bdev_io *io)
{
    struct lvol_request *request = lvol_request_of(io);
    uint32_t now_ms = ticks_to_ns(reactor_self->now) / NS_PER_MS | 1;

    if (!can_be_held(io))
        return false;
    request->stopping_ms = load_relaxed(io->unthrottle) ? request->stopping_ms ?: now_ms : 0;
    return !request->stopping_ms || now_ms - request->stopping_ms < STOP_TIMEOUT_MS;
}

static void hold(struct bdev_io *io)
{
    struct lvol_lane *lane = lvol_lane_of(lvol_request_of(io)->lvol->store);

    if (!lane->held.first) {
        lane->holder = (struct bdev_holder){is_stuck, cut_off};
        lane->retry.fire = retry;
        bdev_holder_add(&lane->holder);
        timer_set(&lane->retry, reactor_self->now + ticks_from_ns(RETRY_NS));
    }
    /* It is not overdue. But unlike a throttled request, it is one that a drain must wait for. */
    io->released_ticks = UINT64_MAX - 1;
    bdev_io_list_push(&lane->held, io);
}

bool lvol_hold_for_source(struct bdev_io *io, bool is_brief)
{
    bool waits = may_wait(io) || (is_brief && !can_be_held(io));

    if (waits)
        hold(io);
    return waits;
}

static void report(const struct lvol_request *request, const char *outcome)
{
    const char *volume = request->lvol->bdev.name;

    if (request->lacks_memory)
        log_limited(LOG_LEVEL_ERROR, "memory is short: a write to volume '%s' %s", volume, outcome);
    else if (load_relaxed(&request->lvol->is_at_quota))
        log_limited(LOG_LEVEL_ERROR,
                    "the quota of volume '%s' is used up: a write %s; delete a volume or a "
                    "snapshot under that quota, or raise it",
                    volume, outcome);
    else
        log_limited(LOG_LEVEL_ERROR,
                    "the store on bdev '%s' is full: a write to volume '%s' %s; delete a volume or "
                    "a snapshot, or grow the store",
                    request->lvol->store->base->name, volume, outcome);
}

void lvol_hold_or_fail(struct bdev_io *io)
{
    struct lvol_request *request = lvol_request_of(io);
    struct lvol_store *store = request->lvol->store;

    if (!load_relaxed(&request->lvol->waits_for_space) || !may_wait(io)) {
        report(request, "failed");
        __atomic_add_fetch(&store->no_space_errors, 1, __ATOMIC_RELAXED);
        lvol_end_hold(io);
        bdev_complete(io, -ENOSPC);
        return;
    }
    if (!request->held) {
        report(request, "waits");
        __atomic_add_fetch(&request->lvol->held_writes, 1, __ATOMIC_RELAXED);
        request->held = true;
    }
    hold(io);
}
