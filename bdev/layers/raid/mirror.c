/*
 * A mirror's requests, on the reactors. A write passes the range lock, waits for its turn among
 * those that it overlaps, waits for its region to be marked, goes to all legs, and waits for any
 * drop to be recorded. In the common case it waits for none of these.
 */
#include "bdev/layers/raid/mirror.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/iov.h"

#define HEADER_BYTES (4 * KIB)
#define SMALL_BYTES (8 * KIB)
#define SMALL_SLOTS 256
#define LARGE_SLOTS 32
/* A bad sector is read from another leg. A leg that has many is given up. */
#define READ_ERRORS_MAX 16
#define RETRY_NS (50 * NS_PER_US)
#define TURN_SHIFT 12
#define GROUP_WORDS 64 /* they cover 16 MiB, and no request crosses a multiple of that */

/* The start of a slot of a pool. Its buffer follows. */
struct mirror_request {
    struct bdev_io *parent;
    struct mirror *mirror;
    struct bdev_pool *pool;
    struct reactor *reactor;
    uint8_t out, awaited; /* legs that have a child of it, and those that it waits for */
    uint8_t age;
    bool is_inside, is_aside;
    int status;
    unsigned words_held;
    struct range_use use;
    struct iovec iov;
    TAILQ_ENTRY(mirror_request) link;
    struct ledger_wait wait;
    struct mirror_child {
        struct bdev_io io;
        struct mirror_leg *leg;
        struct mirror_request *request;
    } children[MIRROR_LEGS_MAX];
};

_Static_assert(sizeof(struct mirror_request) <= HEADER_BYTES, "the buffer follows the header");

/* In the parent's scratch. */
struct parent_state {
    struct mirror *mirror;
    bool is_inside;
    unsigned tried; /* legs on which a read has failed */
    int status;     /* of the last such read */
};

static void dispatch(struct bdev_io *io);

static struct mirror_lane *lane_of(const struct mirror *mirror)
{
    return &mirror->lanes[reactor_self->index];
}

static unsigned region_of(const struct mirror *mirror, uint64_t offset)
{
    return offset >> mirror->region_shift;
}

static bool changes_data(const struct mirror_request *request)
{
    return !request->is_inside && request->parent->op != BDEV_READ &&
           request->parent->op != BDEV_FLUSH;
}

static void tell_home(struct message *message)
{
    struct mirror_leg *leg = container_of(message, struct mirror_leg, dropped);

    store_relaxed(&leg->is_telling, false);
    ledger_review(leg->mirror);
}

bool mirror_drop(struct mirror_leg *leg, int failure)
{
    struct mirror *mirror = leg->mirror;
    unsigned masks = load_acquire(&mirror->masks), bits = 0x101U << leg->index;

    do {
        if (!(masks & bits) || load_acquire(&mirror->legs[leg->index]) != leg)
            return true;
        if (masks >> 8 == BIT(leg->index))
            return false;
        store_relaxed(&leg->failure, failure);
    } while (!__atomic_compare_exchange_n(&mirror->masks, &masks, masks & ~bits, false,
                                          __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST));
    leg->dropped.run = tell_home;
    store_relaxed(&leg->is_telling, true);
    reactor_send(mirror->home, &leg->dropped);
    return true;
}

/* When all legs in sync hang, nothing says which of them will come back. */
void mirror_drop_overdue(struct mirror *mirror, unsigned overdue)
{
    unsigned in_sync = mirror_in_sync(mirror);

    foreach_leg (index, overdue & mirror_live(mirror) & (in_sync & ~overdue ? ~0U : ~in_sync))
        mirror_drop(mirror->legs[index], -ETIMEDOUT);
}

/* The bits of the `nth` word that a write covers, or 0 past its end. */
static uint64_t turn_bits(const struct mirror_request *request, unsigned nth, uint64_t **word)
{
    uint64_t first = request->use.start >> TURN_SHIFT, last = (request->use.end - 1) >> TURN_SHIFT;
    uint64_t at = first / 64 + nth, bits = UINT64_MAX;
    uint64_t group =
        (at / GROUP_WORDS * 0x9e3779b97f4a7c15 >> 32) % (MIRROR_TURN_WORDS / GROUP_WORDS);

    *word = &request->mirror->turns[group * GROUP_WORDS + at % GROUP_WORDS];
    if (at == first / 64)
        bits <<= first % 64;
    if (at == last / 64)
        bits &= UINT64_MAX >> (63 - last % 64);
    return at <= last / 64 ? bits : 0;
}

/* It keeps the words that it has. They ascend, so no two writes can wait for each other. */
static bool take_turn(struct mirror_request *request)
{
    uint64_t *word;

    for (uint64_t bits; (bits = turn_bits(request, request->words_held, &word));
         request->words_held++) {
        uint64_t old = 0;

        while (!__atomic_compare_exchange_n(word, &old, old | bits, false, __ATOMIC_ACQUIRE,
                                            __ATOMIC_RELAXED))
            if (old & bits)
                return false;
    }
    return true;
}

static void end_write(struct mirror_request *request)
{
    struct mirror_lane *lane = lane_of(request->mirror);
    uint64_t *word;

    while (request->words_held) {
        uint64_t bits = turn_bits(request, --request->words_held, &word);

        __atomic_fetch_and(word, ~bits, __ATOMIC_RELEASE);
    }
    range_use_end(&request->mirror->lock, &request->use);
    if (unlikely(!TAILQ_EMPTY(&lane->contending)))
        timer_set(&lane->retry, reactor_self->now);
}

/* A child that is still out keeps the slot, and another takes its place in the pool. */
static void release(struct mirror_request *request)
{
    request->is_aside = request->out;
    if (likely(!request->is_aside))
        bdev_pool_give(request->pool, request);
    else
        bdev_pool_set_aside(request->pool);
}

static void complete(struct mirror_request *request, int status)
{
    bdev_complete(request->parent, status);
    release(request);
}

static void after_mark(struct message *message);
static void after_commit(struct message *message);

static void answer(struct ledger_wait *wait)
{
    wait->message.run = wait->region < 0 ? after_commit : after_mark;
    reactor_send(container_of(wait, struct mirror_request, wait)->reactor, &wait->message);
}

static void ask_ledger(struct mirror_request *request, int region)
{
    request->wait = (struct ledger_wait){.mirror = request->mirror, region, .done = answer};
    request->reactor = reactor_self;
    ledger_ask(&request->wait);
}

static void acknowledge(struct mirror_request *request)
{
    if (unlikely(mirror_owes_commit(request->mirror)) && !request->status && !request->is_inside)
        ask_ledger(request, -1);
    else
        complete(request, request->status);
}

static void after_commit(struct message *message)
{
    struct mirror_request *request = container_of(message, struct mirror_request, wait.message);

    request->status = request->wait.status;
    acknowledge(request);
}

static void end_read(struct mirror_request *request)
{
    struct bdev_io *io = request->parent;

    if (likely(!request->status))
        iov_scatter(io->iov, io->iov_count, 0, request->iov.iov_base, io->length);
    if (likely(!request->status) || request->status == -ECANCELED || request->is_inside) {
        complete(request, request->status);
        return;
    }
    bdev_io_scratch(io, struct parent_state)->status = request->status;
    release(request);
    dispatch(io);
}

/* It waits for no more children. */
static void conclude(struct mirror_request *request)
{
    TAILQ_REMOVE(&lane_of(request->mirror)->active, request, link);
    if (request->parent->op == BDEV_READ) {
        end_read(request);
        return;
    }
    if (changes_data(request))
        end_write(request);
    acknowledge(request);
}

static COLD void child_failed(struct mirror_request *request, struct mirror_leg *leg, int status)
{
    struct mirror *mirror = request->mirror;

    if (request->parent->op == BDEV_READ) {
        request->status = status;
        if (status != -ECANCELED &&
            __atomic_add_fetch(&leg->read_errors, 1, __ATOMIC_RELAXED) >= READ_ERRORS_MAX)
            mirror_drop(leg, status);
    } else if (status == -ECANCELED) {
        /* A submitter cuts off all of its requests, also those on a leg that is well. */
        request->status = status;
        if (changes_data(request))
            store_release(&mirror->unsynced[region_of(mirror, request->use.start)],
                          REGION_UNSYNCED);
    } else if (!mirror_drop(leg, status)) {
        request->status = status;
        /* A leg that is being rebuilt may now have what the only one in sync lacks. */
        foreach_leg (index, changes_data(request) ? mirror_live(mirror) & ~BIT(leg->index) : 0)
            mirror_drop(mirror->legs[index], status);
    }
}

static void abandon_dropped(struct mirror_request *request)
{
    unsigned dropped = request->awaited & ~mirror_live(request->mirror);

    foreach_leg (index, dropped) {
        bdev_child_orphan(&request->children[index].io);
        if (request->parent->op == BDEV_READ)
            request->status = -ETIMEDOUT;
    }
    request->awaited &= ~dropped;
    if (!request->awaited)
        conclude(request);
}

static void child_done(struct bdev_io *io)
{
    struct mirror_child *child = container_of(io, struct mirror_child, io);
    struct mirror_request *request = child->request;
    unsigned bit = BIT(child - request->children);

    child->leg->in_flight[reactor_self->index].count--;
    request->out &= ~bit;
    if (likely(request->awaited & bit)) {
        if (unlikely(io->status))
            child_failed(request, child->leg, io->status);
        request->awaited &= ~bit;
        abandon_dropped(request);
    } else if (request->is_aside && !request->out) {
        bdev_pool_take_back(request->pool, request);
    }
}

/* What this sets going joins the end of the list, and is not yet waiting for a dropped leg. */
void mirror_abandon_dropped(void *mirror)
{
    for (struct mirror_request *request = TAILQ_FIRST(&lane_of(mirror)->active), *next; request;
         request = next) {
        next = TAILQ_NEXT(request, link);
        abandon_dropped(request);
    }
}

/* Ages are counted in rounds, so that a daemon that was stopped for a while blames no leg. */
static void watch(struct timer *timer)
{
    struct mirror_lane *lane = container_of(timer, struct mirror_lane, watchdog);
    struct mirror_request *request;
    unsigned overdue = 0;

    TAILQ_FOREACH (request, &lane->active, link) {
        unsigned at_storage = 0;

        foreach_leg (index, request->awaited)
            if (request->children[index].io.released_ticks != UINT64_MAX)
                at_storage |= BIT(index);
        request->age = at_storage ? MIN(request->age + 1, UINT8_MAX) : 0;
        overdue |= request->age > MIRROR_WATCH_ROUNDS ? at_storage : 0;
    }
    mirror_drop_overdue(lane->mirror, overdue);
    mirror_abandon_dropped(lane->mirror);
    if (!TAILQ_EMPTY(&lane->active))
        timer_set(timer, reactor_self->now + lane->mirror->watch_ticks);
}

void mirror_touch_active(struct mirror *mirror)
{
    const struct mirror_request *request;

    TAILQ_FOREACH (request, &lane_of(mirror)->active, link)
        if (changes_data(request))
            store_relaxed(&mirror->touched[region_of(mirror, request->use.start)], true);
}

static void issue(struct mirror_request *request, unsigned legs)
{
    struct mirror *mirror = request->mirror;
    struct mirror_lane *lane = lane_of(mirror);
    struct bdev_io *parent = request->parent;

    request->out = request->awaited = legs;
    TAILQ_INSERT_TAIL(&lane->active, request, link);
    if (unlikely(!timer_is_set(&lane->watchdog)))
        timer_set(&lane->watchdog, reactor_self->now + mirror->watch_ticks);
    foreach_leg (index, legs) {
        struct mirror_child *child = &request->children[index];
        struct bdev_io *io = &child->io;

        child->leg = load_acquire(&mirror->legs[index]);
        child->request = request;
        bdev_child_init(io, parent, child_done);
        io->paid = false; /* each leg's limits count what that leg does */
        io->iov = &request->iov;
        io->iov_count = io->op <= BDEV_WRITE;
        if (io->op != BDEV_FLUSH)
            io->offset += mirror->common.data_offset;
        /* After a discard, each drive could read differently. */
        if (io->op == BDEV_DISCARD) {
            io->op = BDEV_WRITE_ZEROES;
            io->flags |= BDEV_MAY_UNMAP;
        }
        child->leg->in_flight[reactor_self->index].count++;
        bdev_submit_child(child->leg->bdev, io);
    }
}

static void write_when_marked(struct mirror_request *request)
{
    struct mirror *mirror = request->mirror;
    unsigned region = region_of(mirror, request->use.start);

    if (unlikely(load_acquire(&mirror->states[region]) != REGION_DIRTY)) {
        ask_ledger(request, region);
        return;
    }
    if (unlikely(!load_relaxed(&mirror->touched[region])))
        store_relaxed(&mirror->touched[region], true);
    issue(request, mirror_live(mirror));
}

static void after_mark(struct message *message)
{
    struct mirror_request *request = container_of(message, struct mirror_request, wait.message);

    if (!request->wait.status) {
        write_when_marked(request);
        return;
    }
    end_write(request);
    complete(request, request->wait.status);
}

/* A write on another reactor tells nobody of its end, so those that wait for it look again. */
static void retry_contending(struct timer *timer)
{
    struct mirror_lane *lane = container_of(timer, struct mirror_lane, retry);

    for (struct mirror_request *request = TAILQ_FIRST(&lane->contending), *next; request;
         request = next) {
        next = TAILQ_NEXT(request, link);
        if (take_turn(request)) {
            TAILQ_REMOVE(&lane->contending, request, link);
            write_when_marked(request);
        }
    }
    if (!TAILQ_EMPTY(&lane->contending))
        timer_set(timer, reactor_self->now + ticks_from_ns(RETRY_NS));
}

static void start_write(struct mirror_request *request)
{
    struct mirror *mirror = request->mirror;
    struct mirror_lane *lane = lane_of(mirror);
    struct bdev_io *io = request->parent;

    /* It gives its slot up, since the copy that holds the lock needs slots too. */
    if (unlikely(!range_use_begin(&mirror->lock, &request->use, io->offset, io->length))) {
        range_use_wait(&mirror->lock, io);
        release(request);
        return;
    }
    if (io->op == BDEV_WRITE)
        iov_gather(request->iov.iov_base, io->iov, io->iov_count, 0, io->length);
    if (likely(take_turn(request))) {
        write_when_marked(request);
        return;
    }
    TAILQ_INSERT_TAIL(&lane->contending, request, link);
    if (!timer_is_set(&lane->retry))
        timer_set(&lane->retry, reactor_self->now + ticks_from_ns(RETRY_NS));
}

static void start_read(struct mirror_request *request)
{
    struct mirror *mirror = request->mirror;
    struct parent_state *state = bdev_io_scratch(request->parent, struct parent_state);
    bool is_synced = !load_acquire(&mirror->unsynced[region_of(mirror, request->parent->offset)]);
    unsigned legs = mirror_in_sync(mirror) & ~state->tried, best = 0, least = UINT32_MAX;

    foreach_leg (index, is_synced ? legs : legs & -legs) {
        unsigned count = load_acquire(&mirror->legs[index])->in_flight[reactor_self->index].count;

        if (count < least) {
            least = count;
            best = BIT(index);
        }
    }
    state->tried |= best;
    if (likely(best))
        issue(request, best);
    else
        complete(request, state->status);
}

/* What was read from a leg that has been dropped since may be stale. */
static void start_inside(struct mirror_request *request)
{
    struct mirror *mirror = request->mirror;
    const struct bdev_io *io = request->parent;
    unsigned source = BIT(load_relaxed(&mirror->source));
    unsigned legs = io->op == BDEV_READ ? source : mirror_live(mirror) & ~source;

    if (io->op == BDEV_WRITE)
        iov_gather(request->iov.iov_base, io->iov, io->iov_count, 0, io->length);
    if (legs && mirror_in_sync(mirror) & source)
        issue(request, legs);
    else
        complete(request, -EIO);
}

static void start(struct bdev_pool *pool, struct bdev_io *io, void *slot)
{
    const struct parent_state *state = bdev_io_scratch(io, struct parent_state);
    struct mirror_request *request = slot;

    request->parent = io;
    request->mirror = state->mirror;
    request->pool = pool;
    request->is_inside = state->is_inside;
    request->is_aside = false;
    request->out = request->awaited = request->age = 0;
    request->status = 0;
    request->words_held = 0;
    request->iov = (struct iovec){(char *)slot + HEADER_BYTES, io->length};
    if (unlikely(request->is_inside))
        start_inside(request);
    else if (io->op == BDEV_READ)
        start_read(request);
    else if (io->op != BDEV_FLUSH)
        start_write(request);
    else if (mirror_needs_barrier(MIRROR_BARRIER_GUEST))
        issue(request, mirror_live(request->mirror));
    else
        acknowledge(request);
}

static void dispatch(struct bdev_io *io)
{
    struct mirror *mirror = bdev_io_scratch(io, struct parent_state)->mirror;
    struct bdev_pool *pool =
        io->op <= BDEV_WRITE && io->length > SMALL_BYTES ? &mirror->large : &mirror->small;
    void *slot = bdev_pool_take(pool, io);

    if (likely(slot))
        start(pool, io, slot);
}

void mirror_submit(struct bdev *bdev, struct bdev_io *io)
{
    *bdev_io_scratch(io, struct parent_state) = (struct parent_state){mirror_of(bdev)};
    dispatch(io);
}

void mirror_submit_inside(struct bdev *bdev, struct bdev_io *io)
{
    ASSERT(io->op > BDEV_WRITE || io->length <= MIRROR_TRANSFER_BYTES);
    *bdev_io_scratch(io, struct parent_state) =
        (struct parent_state){container_of(bdev, struct mirror, inside), true};
    dispatch(io);
}

static void after_unlock(struct range_lock *lock, struct bdev_io *io)
{
    dispatch(io);
}

static void init_pool(struct bdev_pool *pool, size_t data_bytes, unsigned count)
{
    /* Each leg that hangs can keep a whole pool's worth. */
    *pool = (struct bdev_pool){start, .spare_count = count * MIRROR_LEGS_MAX, .for_dma = true};
    bdev_pool_init(pool, HEADER_BYTES + data_bytes, count);
}

void mirror_requests_init(struct mirror *mirror)
{
    init_pool(&mirror->small, SMALL_BYTES, SMALL_SLOTS);
    init_pool(&mirror->large, MIRROR_TRANSFER_BYTES, LARGE_SLOTS);
    range_lock_init(&mirror->lock);
    mirror->lock.retry = after_unlock;
    mirror->turns = must_alloc(MIRROR_TURN_WORDS * sizeof(*mirror->turns));
    mirror->lanes = must_alloc(reactor_count * sizeof(*mirror->lanes));
    for (struct mirror_lane *lane = mirror->lanes; lane < mirror->lanes + reactor_count; lane++) {
        *lane =
            (struct mirror_lane){mirror, .watchdog.fire = watch, .retry.fire = retry_contending};
        TAILQ_INIT(&lane->active);
        TAILQ_INIT(&lane->contending);
    }
}

static void stop_timers(void *mirror)
{
    timer_cancel(&lane_of(mirror)->watchdog);
    timer_cancel(&lane_of(mirror)->retry);
}

void mirror_requests_free(struct mirror *mirror)
{
    for (unsigned i = 0; i < reactor_count; i++)
        reactor_call(reactors[i], stop_timers, mirror);
    bdev_pool_free(&mirror->small);
    bdev_pool_free(&mirror->large);
    range_lock_free(&mirror->lock);
    free(mirror->turns);
    free(mirror->lanes);
}
