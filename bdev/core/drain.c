#include "bdev/core/drain.h"

#include <unistd.h>

#include "base/clock.h"
#include "base/control.h"
#include "bdev/core/children.h"
#include "bdev/core/qos.h"

#define POLL_US_MIN 20
#define POLL_US_MAX 2000

/* What the control thread asks of each reactor. */
struct order {
    struct bdev *bdev, *successor;
    struct bdev_filter *filter;
    unsigned in_flight;
};

/* The last word of a throttled request's scratch, which the rate limits leave alone. */
struct saved_unthrottle {
    uint64_t for_the_limits[7];
    const bool *unthrottle;
};

static const bool forced = true;

static void on_each_reactor(void (*function)(void *), struct order *order)
{
    for (unsigned i = 0; i < reactor_count; i++)
        reactor_call(reactors[i], function, order);
}

static bool is_frame_of(const struct bdev_frame *frame, const struct bdev *bdev)
{
    return !frame->function && frame->context == &bdev->stats[reactor_self->index];
}

/* It is held or throttled, and has come no further than the door of `bdev`. */
static bool waits_at(const struct bdev_io *io, const struct bdev *bdev)
{
    return io->depth && is_frame_of(&io->frames[io->depth - 1], bdev) &&
           io->released_ticks == UINT64_MAX;
}

static void close_and_count(void *argument)
{
    struct order *order = argument;

    diversion_of(order->bdev)->drained = true;
    for (struct bdev_link *link = bdev_flight()->next; link != bdev_flight(); link = link->next) {
        const struct bdev_io *io = container_of(link, struct bdev_io, flight);

        for (unsigned i = 0; i < io->depth && !waits_at(io, order->bdev); i++)
            order->in_flight += is_frame_of(&io->frames[i], order->bdev);
    }
}

/* Returns one that still has requests in flight at the deadline, or NULL. */
static struct bdev *await_quiet(struct bdev *const *group, unsigned count, uint64_t deadline_ns)
{
    CONTROL_UNLOCKED("its requests in flight");

    for (unsigned pause_us = POLL_US_MIN;; pause_us = MIN(pause_us + pause_us / 4, POLL_US_MAX)) {
        struct bdev *busy = NULL;

        for (unsigned i = 0; i < count; i++) {
            struct order order = {group[i]};

            on_each_reactor(close_and_count, &order);
            busy = order.in_flight ? group[i] : busy;
        }
        if (!busy || clock_ns() >= deadline_ns)
            return busy;
        if (reactor_self)
            reactor_turn(reactor_self);
        else
            usleep(pause_us);
    }
}

static void begin_drain(struct bdev *bdev)
{
    if (!bdev->diversions) {
        bdev->diversions = must_alloc(reactor_count * sizeof(*bdev->diversions));
        for (unsigned i = 0; i < reactor_count; i++)
            bdev->diversions[i].held.cancel = bdev_complete_cancelled;
    }
    ASSERT(!bdev->diversions->drained);
    bdev->is_drained = true;
    store_release(&bdev->diverted, true);
}

int bdev_drain_all(struct bdev *const *group, unsigned count, uint64_t timeout_ns,
                   struct error *error)
{
    uint64_t now = clock_ns();

    for (unsigned i = 0; i < count; i++)
        begin_drain(group[i]);

    const struct bdev *busy = await_quiet(group, count, now + MIN(timeout_ns, UINT64_MAX - now));
    if (!busy)
        return 0;
    for (unsigned i = 0; i < count; i++)
        bdev_resume(group[i]);
    return fail(error, -ETIMEDOUT, "bdev '%s' still has requests in flight after %.1f s",
                bdev_title(busy), (double)timeout_ns / NS_PER_S);
}

int bdev_drain(struct bdev *bdev, uint64_t timeout_ns, struct error *error)
{
    return bdev_drain_all(&bdev, 1, timeout_ns, error);
}

static void release_held(void *argument)
{
    const struct order *order = argument;
    struct bdev_diversion *diversion = diversion_of(order->bdev);
    struct bdev *target = order->successor ?: order->bdev;

    diversion->drained = false;
    while (diversion->held.waiting.first) {
        struct bdev_io *io = bdev_backlog_pop(&diversion->held);

        io->released_ticks = reactor_self->now;
        io->frames[io->depth - 1].context = &target->stats[reactor_self->index];
        if (target->diversions)
            bdev_divert(target, io);
        else
            bdev_pass(target, io);
    }
}

void bdev_resume(struct bdev *bdev)
{
    on_each_reactor(release_held, &(struct order){bdev});
    bdev->is_drained = false;
    store_release(&bdev->diverted, bdev->diversions->filter != NULL);
}

static void set_filter(void *argument)
{
    const struct order *order = argument;

    ASSERT(diversion_of(order->bdev)->drained);
    diversion_of(order->bdev)->filter = order->filter;
}

void bdev_set_filter(struct bdev *bdev, struct bdev_filter *filter)
{
    on_each_reactor(set_filter, &(struct order){bdev, .filter = filter});
}

static void clear_filter(void *argument)
{
    const struct order *order = argument;

    diversion_of(order->bdev)->filter = NULL;
}

void bdev_clear_filter(struct bdev *bdev)
{
    if (!bdev->diversions)
        return;
    on_each_reactor(clear_filter, &(struct order){bdev});
    /* Another task may be draining it. */
    store_release(&bdev->diverted, bdev->is_drained);
}

int bdev_check_replace(const struct bdev *old, const struct bdev *successor, struct error *error)
{
    const char *name = bdev_title(old);
    const struct bdev_user *user = TAILQ_FIRST(&successor->users);
    const struct bdev_edge *edge;

    if (user)
        return fail_for(error, -EBUSY, "in_use", "bdev", successor->name,
                        "bdev '%s' cannot take the place of '%s': it is claimed by %s",
                        successor->name, name, user->name);
    if (successor->size != old->size || successor->block_size != old->block_size ||
        (successor->read_only && !old->read_only))
        return fail(error, -EINVAL,
                    "bdev '%s' cannot take the place of '%s': it has another size or block size, "
                    "or is read-only",
                    successor->name, name);
    TAILQ_FOREACH (user, &old->users, link)
        if (!user->replaced)
            return fail_for(error, -EBUSY, "in_use", "bdev", name,
                            "bdev '%s' is claimed by %s, which cannot follow it; remove that first",
                            name, user->name);
    bdev_foreach_parent (edge, old)
        if (bdev_check_child(edge->parent, successor, error) < 0)
            return error->code;
    return 0;
}

/* The health thread reads some of the counters meanwhile. */
static void move_statistics(void *argument)
{
    const struct order *order = argument;
    const struct bdev_stats *from = &order->bdev->stats[reactor_self->index];
    struct bdev_stats *to = &order->successor->stats[reactor_self->index];

    for (int op = 0; op < BDEV_OPS; op++) {
        store_relaxed(&to->op[op].ops, from->op[op].ops);
        store_relaxed(&to->op[op].errors, from->op[op].errors);
        to->op[op].bytes = from->op[op].bytes;
        to->op[op].latency_ticks = from->op[op].latency_ticks;
    }
    to->throttled_ops = from->throttled_ops;
    to->throttled_ticks = from->throttled_ticks;
    to->latency_ticks = from->latency_ticks;
}

/* A throttled request is bound for the old bdev, and may wait at a limit of one under it. */
static void hand_over_requests(void *argument)
{
    const struct order *order = argument;

    for (struct bdev_link *link = bdev_flight()->next; link != bdev_flight(); link = link->next) {
        struct bdev_io *io = container_of(link, struct bdev_io, flight);

        if (waits_at(io, order->bdev)) {
            bdev_io_scratch(io, struct saved_unthrottle)->unthrottle = io->unthrottle;
            io->unthrottle = &forced;
        }
    }
    bdev_qos_unthrottle();
    for (struct bdev_io *io = diversion_of(order->bdev)->held.waiting.first; io; io = io->next)
        if (io->unthrottle == &forced)
            io->unthrottle = bdev_io_scratch(io, struct saved_unthrottle)->unthrottle;
    diversion_of(order->bdev)->filter = NULL;
    release_held(argument);
}

void bdev_replace(struct bdev *old, struct bdev *successor)
{
    struct qos_settings settings = bdev_qos_settings(old);
    struct order order = {old, successor};

    ASSERT(old->diversions && old->diversions->drained);
    if (old->qos || successor->qos)
        bdev_qos_set(successor, &settings, bdev_qos_group(old));
    on_each_reactor(move_statistics, &order);
    bdev_move_users(old, successor);
    on_each_reactor(hand_over_requests, &order);
    old->is_drained = false;
    store_release(&old->diverted, false);
    if (old->qos)
        bdev_qos_set(old, &(struct qos_settings){0}, NULL);
}
