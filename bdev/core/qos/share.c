#include "bdev/core/qos/share.h"

#include <stdlib.h>

#include "base/clock.h"
#include "bdev/core/diversion.h"
#include "bdev/core/qos/meter.h"

#define PERIODS_A_SECOND 32
#define LEVEL_BITS 16
/*
 * If none of a disk's requests has ended for this long, they are not in a drive's queue: they may
 * wait for space, which a discard behind them would free. Those that wait here then pass.
 */
#define STALL_NS (250 * NS_PER_MS)

_Static_assert(BDEVS_MAX <= TIMERS_MAX / 4, "each flow has a timer");

/* What a drive knows of its disks. Any reactor, atomically. */
struct share_tally {
    uint64_t period;       /* the number of the one in which `used` and `top_level` are reported */
    uint64_t used;         /* the sum of what the disks had in flight, on average */
    uint64_t top_level;    /* the highest that any of them made use of */
    uint64_t level;        /* bytes for each unit of weight, in fixed point; 0: there is room */
    uintptr_t last_disk;   /* that reported; only ever compared */
    uint64_t shared_until; /* ticks */
} CACHE_ALIGNED;

/* One disk's requests on one reactor. Amounts are in bytes, by cost_of(). */
struct share_flow {
    uint64_t period_end; /* ticks */
    uint64_t window;     /* 0 while it has the drive to itself, and then nothing is counted */
    uint64_t in_flight;
    uint64_t area, last_change; /* `in_flight`, summed over the ticks since `period_start` */
    struct bdev_io_list waiting;
    struct bdev *bdev;

    uint64_t period_start, level;
    uint64_t last_end; /* of a request, while others wait */
    struct timer stall;
    LIST_ENTRY(share_flow) link; /* while any wait */
} CACHE_ALIGNED;

static LIST_HEAD(, share_flow) CACHE_ALIGNED flows_with_waiting[REACTORS_MAX];

static uint64_t cost_of(const struct bdev_io *io)
{
    return io->op <= BDEV_WRITE ? MAX(io->length, QOS_DEPTH_UNIT) : QOS_DEPTH_UNIT;
}

static const struct gate *gate_of(const struct bdev *bdev)
{
    static const struct gate unset;
    const struct bdev_qos *qos = load_acquire(&bdev->qos);

    return qos ? &qos->gates[reactor_self->index] : &unset;
}

static void raise_top_level(struct share_tally *tally, uint64_t value)
{
    uint64_t *maximum = &tally->top_level;

    for (uint64_t seen = load_relaxed(maximum); seen < value;)
        if (__atomic_compare_exchange_n(maximum, &seen, value, true, __ATOMIC_RELAXED,
                                        __ATOMIC_RELAXED))
            return;
}

/* The first to report in a period sets the level from the reports of the one before. */
static void begin_period(struct share_tally *tally, uint64_t period, uint64_t depth)
{
    uint64_t last = load_relaxed(&tally->period);

    if (last >= period || !__atomic_compare_exchange_n(&tally->period, &last, period, false,
                                                       __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        return;

    uint64_t used = __atomic_exchange_n(&tally->used, 0, __ATOMIC_RELAXED);
    unsigned __int128 top_level = __atomic_exchange_n(&tally->top_level, 0, __ATOMIC_RELAXED);
    bool has_room = used <= depth / 2 || last + 1 < period;

    store_relaxed(&tally->level, has_room ? 0 : (uint64_t)MAX(top_level * depth / used, 1));
}

static void count_in_flight(struct share_flow *flow, int64_t change)
{
    flow->area += flow->in_flight * (reactor_self->now - flow->last_change);
    flow->last_change = reactor_self->now;
    flow->in_flight += change;
}

/* Tells the drive what the flow has used since its last report, and gets a new window. */
static __attribute__((noinline)) void report(struct share_flow *flow)
{
    const struct bdev *drive = flow->bdev;

    for (const struct bdev *base; (base = load_acquire(&drive->base));)
        drive = base;

    struct share_tally *tally = drive->tally;
    uint64_t now = reactor_self->now, period_ticks = clock_hz / PERIODS_A_SECOND;
    uint64_t depth = (gate_of(drive)->drive_depth ?: QOS_DEPTH_DEFAULT) * QOS_DEPTH_UNIT;
    uint64_t weight = gate_of(bdev_shown(flow->bdev))->weight ?: QOS_WEIGHT_DEFAULT;

    count_in_flight(flow, 0);
    begin_period(tally, now / period_ticks, depth);

    /* A request may overshoot a window, which must not pass for a higher level. */
    uint64_t used = flow->area / MAX(now - flow->period_start, 1);
    __atomic_fetch_add(&tally->used, used, __ATOMIC_RELAXED);
    raise_top_level(tally, MIN((used << LEVEL_BITS) / weight, flow->level ?: UINT64_MAX));

    uintptr_t disk = (uintptr_t)flow->bdev;
    uintptr_t last_disk = __atomic_exchange_n(&tally->last_disk, disk, __ATOMIC_RELAXED);
    if (last_disk && last_disk != disk)
        store_relaxed(&tally->shared_until, now + clock_hz);

    flow->level = load_relaxed(&tally->level);
    flow->window = now >= load_relaxed(&tally->shared_until) ? 0
                   : flow->level ? MIN(1 + (flow->level * weight >> LEVEL_BITS), depth)
                                 : depth;
    flow->area = 0;
    flow->period_start = now;
    flow->period_end = (now / period_ticks + 1) * period_ticks;
}

static bool has_room(const struct share_flow *flow)
{
    return !flow->window || flow->in_flight < flow->window;
}

static void on_done(struct bdev_io *io);

static void let_in(struct share_flow *flow, struct bdev_io *io)
{
    count_in_flight(flow, cost_of(io));
    io->share.flow = flow;
    io->share.done = io->done;
    io->done = on_done;
}

/* A drained bdev's requests are not counted, since they may end on the one that replaces it. */
static void release(struct share_flow *flow, struct bdev_io *io)
{
    io->released_ticks = reactor_self->now;
    if (load_acquire(&flow->bdev->diverted)) {
        bdev_divert(flow->bdev, io);
    } else {
        let_in(flow, io);
        bdev_pass(flow->bdev, io);
    }
}

static void unlist(struct share_flow *flow)
{
    LIST_REMOVE(flow, link);
    timer_cancel(&flow->stall);
}

static __attribute__((noinline)) void release_waiting(struct share_flow *flow, bool all)
{
    flow->last_end = reactor_self->now;
    while (flow->waiting.first && (all || has_room(flow)))
        release(flow, bdev_io_list_pop(&flow->waiting));
    if (!flow->waiting.first)
        unlist(flow);
}

static void on_done(struct bdev_io *io)
{
    struct share_flow *flow = io->share.flow;

    count_in_flight(flow, -cost_of(io));
    if (unlikely(flow->waiting.first))
        release_waiting(flow, false);
    io->done = io->share.done;
    io->done(io);
}

static void check_stall(struct timer *timer)
{
    struct share_flow *flow = container_of(timer, struct share_flow, stall);
    uint64_t due = flow->last_end + ticks_from_ns(STALL_NS);

    if (reactor_self->now >= due)
        release_waiting(flow, true);
    else
        timer_set(timer, due);
}

static __attribute__((noinline)) void hold(struct share_flow *flow, struct bdev_io *io)
{
    if (!flow->waiting.first) {
        LIST_INSERT_HEAD(&flows_with_waiting[reactor_self->index], flow, link);
        flow->last_end = reactor_self->now;
        check_stall(&flow->stall);
    }
    io->released_ticks = UINT64_MAX;
    bdev_io_list_push(&flow->waiting, io);
}

bool share_admit(struct bdev *bdev, struct bdev_io *io)
{
    struct share_flow *flow = &bdev->flows[reactor_self->index];

    if (unlikely(io->op == BDEV_FLUSH) || unlikely(io->flags & BDEV_INTERNAL))
        return true;
    if (unlikely(reactor_self->now >= flow->period_end))
        report(flow);
    if (unlikely(flow->waiting.first || !has_room(flow)) && !is_unthrottled(io)) {
        hold(flow, io);
        return false;
    }
    if (flow->window)
        let_in(flow, io);
    return true;
}

void share_unthrottle(void)
{
    for (struct share_flow *flow = LIST_FIRST(&flows_with_waiting[reactor_self->index]), *next;
         flow; flow = next) {
        struct bdev_io_list all = flow->waiting;

        next = LIST_NEXT(flow, link);
        flow->waiting = (struct bdev_io_list){0};
        for (struct bdev_io *io; (io = bdev_io_list_pop(&all));)
            if (is_unthrottled(io))
                release(flow, io);
            else
                bdev_io_list_push(&flow->waiting, io);
        if (!flow->waiting.first)
            unlist(flow);
    }
}

void share_attach(struct bdev *bdev)
{
    if (!bdev->base) {
        bdev->tally = must_alloc(sizeof(*bdev->tally));
        return;
    }
    bdev->flows = must_alloc(reactor_count * sizeof(*bdev->flows));
    for (unsigned i = 0; i < reactor_count; i++)
        bdev->flows[i] = (struct share_flow){.bdev = bdev, .stall.fire = check_stall};
    bdev->shares_drive = true;
}

void share_detach(struct bdev *bdev)
{
    free(bdev->flows);
    free(bdev->tally);
    bdev->flows = NULL;
    bdev->tally = NULL;
    bdev->shares_drive = false;
}
