/*
 * A request is charged once, whole, before it is split. It passes as soon as it has any credit,
 * so that one larger than a second's budget passes too. The debt is then paid off a quantum at a
 * time, in turns with the bucket's other users, which shares bytes fairly whatever their sizes.
 *
 * Requests pass in the order of their arrival, except that a limit on one direction does not hold
 * up the other.
 */
#include "bdev/core/qos/gate.h"

#include "base/clock.h"
#include "bdev/core/diversion.h"
#include "bdev/core/qos/share.h"
#include "bdev/core/splitter.h"
#include "bdev/core/stats.h"

/*
 * A discard moves no data, and most write-zeroes do not. Charged in full, making a file system
 * could take hours. Zeros that turn out to have been written are charged afterwards.
 */
#define DISCARD_CHARGE_MAX MIB

_Static_assert(BDEVS_MAX <= TIMERS_MAX / 4, "each gate has a timer");

/* In a waiting request's scratch. */
struct wait {
    uint64_t arrival, since;
    struct bdev *target;
};

static LIST_HEAD(, gate) CACHE_ALIGNED gates_with_waiting[REACTORS_MAX];

static unsigned direction_of(const struct bdev_io *io)
{
    return io->op == BDEV_READ ? READING : WRITING;
}

static bool has_credit(const struct gate *gate, unsigned direction)
{
    for (const struct meter *meter = gate->meters; meter < gate->meters + gate->meter_count;
         meter++)
        if (meter->credit <= 0 && (meter->directions & BIT(direction)))
            return false;
    return true;
}

/* Returns whether it has left a debt. */
static bool take_credit(struct gate *gate, unsigned direction, uint64_t requests, uint64_t bytes)
{
    bool in_debt = false;

    for (struct meter *meter = gate->meters; meter < gate->meters + gate->meter_count; meter++)
        if (meter->directions & BIT(direction)) {
            meter->credit -= meter->counts_bytes ? bytes : requests;
            in_debt |= meter->credit < 0;
        }
    return in_debt;
}

static bool charge(struct gate *gate, struct bdev_io *io)
{
    uint64_t bytes = io->op > BDEV_WRITE ? MIN(io->length, DISCARD_CHARGE_MAX) : io->length;

    if (unlikely(bytes < io->length) && io->op == BDEV_WRITE_ZEROES) {
        io->flags |= BDEV_PART_PAID;
        io->zeros_written = 0;
    }
    return take_credit(gate, direction_of(io), 1, bytes);
}

static unsigned waiting_directions(const struct gate *gate)
{
    return (gate->waiting[READING].first ? BIT(READING) : 0) |
           (gate->waiting[WRITING].first ? BIT(WRITING) : 0);
}

/* Gets credit for each meter that needs some. Returns when to try again, or UINT64_MAX. */
static uint64_t refill(struct gate *gate, uint64_t now)
{
    unsigned demand = waiting_directions(gate);
    uint64_t next = UINT64_MAX;

    for (struct meter *meter = gate->meters; meter < gate->meters + gate->meter_count; meter++)
        while (meter->credit < 0 || (meter->credit == 0 && (meter->directions & demand))) {
            if (!meter->pending.tokens)
                meter->pending = bucket_reserve(meter->bucket, -meter->credit, now);
            if (meter->pending.due > now) {
                next = MIN(next, meter->pending.due);
                break;
            }
            meter->credit += meter->pending.tokens;
            meter->pending.tokens = 0;
        }
    return next;
}

static struct bdev_io *take_oldest_with_credit(struct gate *gate)
{
    struct bdev_io_list *best = NULL;

    for (unsigned direction = 0; direction < DIRECTIONS; direction++) {
        struct bdev_io_list *list = &gate->waiting[direction];

        if (list->first && has_credit(gate, direction) &&
            (!best || bdev_io_scratch(list->first, struct wait)->arrival <
                          bdev_io_scratch(best->first, struct wait)->arrival))
            best = list;
    }
    return best ? bdev_io_list_pop(best) : NULL;
}

/* The rest of a submission to `bdev`, once the limits of `passed` have let it pass. */
static void go_on(struct bdev *bdev, const struct bdev *passed, struct bdev_io *io)
{
    gates_pass(bdev, bdev->on_volume ? load_acquire(&passed->base) : NULL, io);
}

static void release(struct gate *gate, struct bdev_io *io)
{
    struct bdev_stats *stats = &gate->bdev->stats[reactor_self->index];
    uint64_t waited = reactor_self->now - bdev_io_scratch(io, struct wait)->since;

    io->released_ticks = reactor_self->now;
    if (waited) {
        counter_add(&stats->throttled_ops, 1);
        counter_add(&stats->throttled_ticks, waited);
    }
    charge(gate, io);
    go_on(bdev_io_scratch(io, struct wait)->target, gate->bdev, io);
}

/* Lets pass what can, and sets the timer for the rest. */
static void advance(struct gate *gate)
{
    uint64_t next;

    for (struct bdev_io *io;; release(gate, io)) {
        next = refill(gate, reactor_self->now);
        if (!(io = take_oldest_with_credit(gate)))
            break;
    }
    if (next == UINT64_MAX)
        timer_cancel(&gate->timer);
    else
        timer_set(&gate->timer, next);

    bool has_waiting = waiting_directions(gate);
    if (has_waiting && !gate->listed)
        LIST_INSERT_HEAD(&gates_with_waiting[reactor_self->index], gate, link);
    else if (!has_waiting && gate->listed)
        LIST_REMOVE(gate, link);
    gate->listed = has_waiting;
}

static void on_timer(struct timer *timer)
{
    advance(container_of(timer, struct gate, timer));
}

/* Lets a request for the gate's bdev, or for one above, go on, now or later. */
static void gate_submit(struct gate *gate, struct bdev *target, struct bdev_io *io)
{
    unsigned direction = direction_of(io);

    /* A flush concerns only writes that have completed, and so have been paid for. */
    if (unlikely(io->op == BDEV_FLUSH || (io->flags & BDEV_INTERNAL))) {
        go_on(target, gate->bdev, io);
    } else if (likely(!gate->waiting[direction].first && has_credit(gate, direction)) ||
               is_unthrottled(io)) {
        if (charge(gate, io))
            advance(gate);
        go_on(target, gate->bdev, io);
    } else {
        bool first = !gate->waiting[direction].first;

        *bdev_io_scratch(io, struct wait) =
            (struct wait){gate->arrivals++, reactor_self->now, target};
        io->released_ticks = UINT64_MAX;
        bdev_io_list_push(&gate->waiting[direction], io);
        if (first)
            advance(gate);
    }
}

COLD void gate_charge_zeros(struct gate *gate, const struct bdev_io *io)
{
    /* A bdev under a volume sees only pieces, and cannot tell which of them was paid for. */
    uint64_t paid = io->length > DISCARD_CHARGE_MAX ? DISCARD_CHARGE_MAX : 0;
    uint64_t written = MIN(io->zeros_written, io->length);

    if (io->op == BDEV_WRITE_ZEROES && written > paid &&
        take_credit(gate, WRITING, 0, written - paid))
        advance(gate);
}

static uint64_t ticks_to_pay(const struct gate *gate)
{
    uint64_t ticks = 0;

    for (const struct meter *meter = gate->meters; meter < gate->meters + gate->meter_count;
         meter++)
        if (meter->credit < 0)
            ticks = MAX(ticks,
                        (unsigned __int128)-meter->credit * clock_hz / meter->bucket->per_second);
    return ticks;
}

/* Returns whether there were any. */
static bool release_unthrottled(struct gate *gate)
{
    bool found = false;

    for (unsigned direction = 0; direction < DIRECTIONS; direction++) {
        struct bdev_io_list all = gate->waiting[direction];

        gate->waiting[direction] = (struct bdev_io_list){0};
        for (struct bdev_io *io; (io = bdev_io_list_pop(&all));)
            if (is_unthrottled(io)) {
                found = true;
                release(gate, io);
            } else {
                bdev_io_list_push(&gate->waiting[direction], io);
            }
    }
    return found;
}

uint64_t bdev_qos_unthrottle(void)
{
    uint64_t paid = 0;
    LIST_HEAD(, gate) pending = {0};
    struct gate *gate;

    /* Releasing can list and unlist the gates of lower bdevs, so work from a list of our own. */
    while ((gate = LIST_FIRST(&gates_with_waiting[reactor_self->index]))) {
        LIST_REMOVE(gate, link);
        LIST_INSERT_HEAD(&pending, gate, link);
    }
    while ((gate = LIST_FIRST(&pending))) {
        LIST_REMOVE(gate, link);
        gate->listed = false;
        if (release_unthrottled(gate))
            paid = MAX(paid, reactor_self->now + ticks_to_pay(gate));
        advance(gate);
    }
    share_unthrottle();
    return paid;
}

static void add_meters(struct gate *gate, const struct qos_budget *budget, const struct gate *old)
{
    static const uint8_t directions[] = {BIT(READING) | BIT(WRITING), BIT(READING), BIT(WRITING)};

    for (int limit = 0; limit < QOS_LIMITS; limit++) {
        if (!budget->buckets[limit])
            continue;

        struct meter *meter = &gate->meters[gate->meter_count++];
        *meter = (struct meter){.bucket = budget->buckets[limit],
                                .directions = directions[limit % QOS_BYTES],
                                .counts_bytes = limit >= QOS_BYTES};
        for (unsigned i = 0; i < old->meter_count; i++)
            if (old->meters[i].bucket == meter->bucket)
                *meter = old->meters[i];
    }
}

void gate_rewire(void *argument)
{
    struct bdev *bdev = argument;
    struct gate *gate = &bdev->qos->gates[reactor_self->index], old = *gate;

    gate->timer.fire = on_timer;
    gate->weight = bdev->qos->budget.settings.weight;
    gate->drive_depth = bdev->qos->budget.settings.drive_depth;
    bdev->stats[reactor_self->index].gate = gate;
    gate->meter_count = 0;
    add_meters(gate, &bdev->qos->budget, &old);
    if (bdev->qos->group)
        add_meters(gate, &bdev->qos->group->budget, &old);
    advance(gate);
}

/*
 * A volume's request passes the limits of all bdevs under it before its cluster is looked up. A
 * store waits for the requests that it has passed down, so no limit may hold those back.
 */
__attribute__((noinline)) void gates_pass(struct bdev *bdev, const struct bdev *next,
                                          struct bdev_io *io)
{
    for (; next; next = bdev->on_volume ? load_acquire(&next->base) : NULL) {
        struct bdev_qos *qos = load_acquire(&next->qos);

        if (qos) {
            gate_submit(&qos->gates[reactor_self->index], bdev, io);
            return;
        }
    }
    io->paid |= bdev->on_volume;
    if (unlikely(load_acquire(&bdev->diverted)))
        bdev_divert(bdev, io);
    else if (io->depth > 1 || !io->is_whole || !bdev->shares_drive || share_admit(bdev, io))
        splitter_admit(bdev, io);
}
