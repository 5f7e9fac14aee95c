/*
 * No write holds up the copy, and no lock is needed between them. The copy publishes `reached`
 * before it reads a window, and `copied` when the window is on the target. A write looks at both
 * after the source has completed it:
 *
 *     0                   copied      reached                size
 *     |--- write it too ----|-- wait ---|--- the copy will read it ---|
 *
 * The window may have read older data, so the write follows it onto the target.
 */
#include "bdev/jobs/replica.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/control.h"
#include "base/dma.h"
#include "base/iov.h"
#include "base/log.h"
#include "bdev/core/cancel.h"
#include "bdev/core/drain.h"

#define SLOTS 64
#define SLOT_BYTES (64 * KIB)
#define TICKETS 1024
#define WATCH_NS (100 * NS_PER_MS)
#define DRAIN_NS (5 * NS_PER_S)

struct replica_pair {
    struct bdev_filter filter;
    struct replica *replica;
    struct bdev *source, *target;
    uint64_t copied, reached;
    uint64_t window_ticks; /* when the copy began its window; 0 between two */
    bool takes_flushes;    /* until the copy has ended, a flush of the target would be wasted */
    struct replica_pair *next;
};

/* One request to a target. Once its parent has been let go of, it is an orphan. */
struct slot {
    struct bdev_io io;
    struct iovec iov;
    struct channel *channel;
    struct bdev_io *parent;
};

/* What a request needs when it comes back from the source, by which time its offset is lost. */
struct ticket {
    struct replica_pair *pair;
    uint64_t offset;
    struct bdev_frame *frame; /* the request's, which names this ticket; NULL while it is free */
    struct ticket *next_free;
};

/* One reactor's share of a replica. */
struct channel {
    struct replica *replica;
    struct bdev_backlog early;   /* held before the source: it is halted, or has no ticket */
    struct bdev_backlog late;    /* held after the source: it is halted */
    struct bdev_io_list waiting; /* for a slot, or for the copy's window */
    bool awaits_window;
    struct timer watch;
    struct ticket *tickets, *free_tickets;
    struct slot *slots, *free[SLOTS];
    unsigned slot_count, free_count;
    char *buffers;
} CACHE_ALIGNED;

struct replica {
    enum replica_mode mode;
    /* The first failure. `code` is stored last. */
    struct {
        bool is_taken;
        int code;
        const char *why; /* or else a request has failed: */
        enum bdev_op op;
    } failure;
    struct replica_pair *pairs;
    struct channel channels[];
};

/* In the scratch of a request that the replica holds. */
struct progress {
    struct replica_pair *pair;
    uint64_t start, next, end; /* the request's offset, and what the target is yet to be sent */
    unsigned holds;            /* one for each slot, and one while it is waiting */
};

static struct progress *progress_of(struct bdev_io *io)
{
    return bdev_io_scratch(io, struct progress);
}

static struct channel *channel_here(struct replica *replica)
{
    return &replica->channels[reactor_self->index];
}

enum replica_mode replica_mode(const struct replica *replica)
{
    return __atomic_load_n(&replica->mode, __ATOMIC_SEQ_CST);
}

static bool is_mirroring(const struct replica *replica)
{
    enum replica_mode mode = replica_mode(replica);

    return mode == REPLICA_FOLLOWING || mode == REPLICA_BOUND;
}

static bool change_mode(struct replica *replica, enum replica_mode from, enum replica_mode to)
{
    return __atomic_compare_exchange_n(&replica->mode, &from, to, false, __ATOMIC_SEQ_CST,
                                       __ATOMIC_SEQ_CST);
}

/* Any thread. Each reactor follows at its next request, or when its watch fires. */
static void break_down(struct replica *replica, int code, const char *why, const struct slot *slot)
{
    if (!__atomic_exchange_n(&replica->failure.is_taken, true, __ATOMIC_RELAXED)) {
        replica->failure.why = why;
        replica->failure.op = slot ? slot->io.op : 0;
        store_release(&replica->failure.code, code);
    }
    if (!change_mode(replica, REPLICA_FOLLOWING, REPLICA_RELEASED))
        change_mode(replica, REPLICA_BOUND, REPLICA_HALTED);
}

/* For a request that the source has, and the target may lack. */
static void end_unmirrored(struct channel *channel, struct bdev_io *io)
{
    enum replica_mode mode = replica_mode(channel->replica);

    if (mode == REPLICA_HALTED)
        bdev_backlog_push(&channel->late, io);
    else
        bdev_complete(io, mode == REPLICA_RELEASED ? 0 : -EIO);
}

static void let_go(struct channel *channel, struct bdev_io *io)
{
    if (--progress_of(io)->holds == 0)
        end_unmirrored(channel, io);
}

static void on_target_done(struct bdev_io *io);

static void send_piece(struct channel *channel, struct bdev_io *io, uint64_t length)
{
    struct slot *slot = channel->free[--channel->free_count];
    struct progress *progress = progress_of(io);

    slot->parent = io;
    slot->iov.iov_len = length;
    slot->io = (struct bdev_io){.op = io->op,
                                .flags = io->flags | BDEV_INTERNAL,
                                .iov = &slot->iov,
                                .iov_count = io->op == BDEV_WRITE,
                                .offset = progress->next,
                                .length = length,
                                .done = on_target_done};
    if (io->op == BDEV_WRITE)
        iov_gather(slot->iov.iov_base, io->iov, io->iov_count, progress->next - progress->start,
                   length);
    progress->next += length;
    progress->holds++;
    bdev_submit(progress->pair->target, &slot->io);
}

/* Returns whether all of it has been sent. */
static bool send_request(struct channel *channel, struct bdev_io *io)
{
    struct progress *progress = progress_of(io);

    for (;;) {
        /* In this order, `copied` is no older than a `reached` that has gone back. */
        progress->end = MIN(progress->end, load_acquire(&progress->pair->reached));

        uint64_t end = MIN(progress->end, load_acquire(&progress->pair->copied));
        if (io->op != BDEV_FLUSH && progress->next >= progress->end)
            return true;
        if (!channel->free_count)
            return false;
        if (io->op == BDEV_FLUSH) {
            send_piece(channel, io, 0);
            return true;
        }
        if (end > progress->next) {
            send_piece(channel, io,
                       MIN(end - progress->next, io->op == BDEV_WRITE ? SLOT_BYTES : UINT64_MAX));
        } else if (channel->awaits_window) {
            return false;
        } else {
            /* Paired with the barrier in end_window(): look once more after asking to be told. */
            store_relaxed(&channel->awaits_window, true);
            full_barrier();
        }
    }
}

static bdev_return_fn on_source_done;

/* Passes requests on to their sources, in their order, as far as the mode and the tickets allow. */
static void admit(struct channel *channel)
{
    enum replica_mode mode = replica_mode(channel->replica);

    while (channel->early.waiting.first && mode != REPLICA_HALTED) {
        struct ticket *ticket = channel->free_tickets;
        bool needs_ticket = mode == REPLICA_FOLLOWING || mode == REPLICA_BOUND;

        if (needs_ticket && !ticket)
            return;

        struct bdev_io *io = bdev_backlog_pop(&channel->early);
        struct replica_pair *pair = progress_of(io)->pair;
        if (needs_ticket) {
            channel->free_tickets = ticket->next_free;
            *ticket = (struct ticket){pair, io->offset, &io->frames[io->depth]};
            bdev_on_return(io, on_source_done, ticket);
        }
        if (mode == REPLICA_REFUSING)
            bdev_complete(io, -EIO);
        else
            bdev_pass(pair->source, io);
    }
}

static void on_request(struct bdev_filter *filter, struct bdev_io *io)
{
    struct replica_pair *pair = container_of(filter, struct replica_pair, filter);
    struct channel *channel = channel_here(pair->replica);

    if (io->op == BDEV_READ && is_mirroring(pair->replica)) {
        bdev_pass(pair->source, io);
        return;
    }
    progress_of(io)->pair = pair;
    bdev_backlog_push(&channel->early, io);
    admit(channel);
}

/* Does with all that the channel holds what the mode asks for. */
static void serve(struct channel *channel)
{
    struct bdev_io_list waiting = channel->waiting;
    struct bdev_io *io;

    channel->waiting = (struct bdev_io_list){0};
    if (is_mirroring(channel->replica)) {
        while ((io = bdev_io_list_pop(&waiting)))
            if (!send_request(channel, io))
                bdev_io_list_push(&channel->waiting, io);
            else if (--progress_of(io)->holds == 0)
                bdev_complete(io, 0);
        return;
    }
    while ((io = bdev_io_list_pop(&waiting)))
        let_go(channel, io);
    for (struct slot *slot = channel->slots; slot < channel->slots + channel->slot_count; slot++)
        if ((io = slot->parent)) {
            slot->parent = NULL;
            let_go(channel, io);
        }
    if (replica_mode(channel->replica) == REPLICA_HALTED)
        return;
    while (channel->late.waiting.first)
        end_unmirrored(channel, bdev_backlog_pop(&channel->late));
    admit(channel);
}

static void on_target_done(struct bdev_io *io)
{
    struct slot *slot = container_of(io, struct slot, io);
    struct channel *channel = slot->channel;
    struct bdev_io *parent = slot->parent;

    if (io->status < 0) {
        break_down(channel->replica, io->status, NULL, slot);
        serve(channel);
    } else if (parent && --progress_of(parent)->holds == 0) {
        bdev_complete(parent, 0);
    }
    slot->parent = NULL;
    channel->free[channel->free_count++] = slot;
    if (channel->waiting.first)
        serve(channel);
}

static bool is_overdue(uint64_t start_ticks)
{
    return start_ticks &&
           reactor_self->now > start_ticks + ticks_from_ns(REPLICA_TIMEOUT_MS * NS_PER_MS);
}

static bool awaits_target(const struct channel *channel)
{
    for (unsigned i = 0; i < channel->slot_count; i++)
        if (channel->slots[i].parent)
            return true;
    return channel->waiting.first;
}

/* A request that only queues behind others is slow, not stuck. */
static void watch(struct timer *timer)
{
    struct channel *channel = container_of(timer, struct channel, watch);
    bool is_stuck = false;

    for (struct slot *slot = channel->slots; slot < channel->slots + channel->slot_count; slot++)
        is_stuck |= slot->parent && is_overdue(slot->io.start_ticks);
    for (struct bdev_io *io = channel->waiting.first; io; io = io->next)
        is_stuck |= is_overdue(load_relaxed(&progress_of(io)->pair->window_ticks));
    if (is_stuck) {
        log_limited(LOG_LEVEL_ERROR,
                    "a move is given up: its destination has not answered in %d ms",
                    REPLICA_TIMEOUT_MS);
        break_down(channel->replica, -ETIMEDOUT, "the destination has not answered in time", NULL);
    }
    serve(channel);
    /* Not by the mode, which another reactor may have changed since serve() looked at it. */
    if (awaits_target(channel))
        timer_set(timer, reactor_self->now + ticks_from_ns(WATCH_NS));
}

static bool on_source_done(struct bdev_io *io, void *context)
{
    struct ticket *ticket = context;
    struct replica_pair *pair = ticket->pair;
    struct channel *channel = channel_here(pair->replica);
    uint64_t offset = ticket->offset;

    *ticket = (struct ticket){.next_free = channel->free_tickets};
    channel->free_tickets = ticket;
    admit(channel);
    if (io->status < 0)
        return true;
    if (!is_mirroring(pair->replica)) {
        end_unmirrored(channel, io);
        return false;
    }
    /* Paired with the barrier in begin_window(): the window sees this write, or we the window. */
    full_barrier();

    uint64_t end = MIN(offset + io->length, load_relaxed(&pair->reached));
    if (io->op == BDEV_FLUSH ? !load_relaxed(&pair->takes_flushes) : end <= offset)
        return true;
    *progress_of(io) = (struct progress){pair, offset, offset, end, .holds = 1};
    bdev_io_list_push(&channel->waiting, io);
    serve(channel);
    if (!timer_is_set(&channel->watch))
        timer_set(&channel->watch, reactor_self->now + ticks_from_ns(WATCH_NS));
    return false;
}

static void serve_anew(void *argument)
{
    struct channel *channel = argument;

    store_relaxed(&channel->awaits_window, false);
    serve(channel);
}

static void serve_all(struct replica *replica)
{
    for (unsigned i = 0; i < reactor_count; i++)
        reactor_call(reactors[i], serve_anew, &replica->channels[i]);
}

struct mirrored_copy {
    struct copy copy;
    struct replica_pair *pair;
};

static int begin_window(struct copy *copy, uint64_t offset, uint64_t length)
{
    struct replica_pair *pair = container_of(copy, struct mirrored_copy, copy)->pair;

    if (!is_mirroring(pair->replica))
        return -EIO;
    store_relaxed(&pair->window_ticks, reactor_read_clock(reactors[0]));
    store_relaxed(&pair->reached, offset + length);
    full_barrier();
    return 0;
}

static void end_window(struct copy *copy, uint64_t offset, uint64_t copied)
{
    struct replica_pair *pair = container_of(copy, struct mirrored_copy, copy)->pair;
    struct channel *channels = pair->replica->channels;

    store_relaxed(&pair->window_ticks, 0);
    store_release(&pair->copied, offset + copied);
    /* A window may end short. The next reads the rest anew, so no write need wait for that. */
    store_release(&pair->reached, offset + copied);
    full_barrier();
    for (unsigned i = 0; i < reactor_count; i++)
        if (load_relaxed(&channels[i].awaits_window))
            reactor_call(reactors[i], serve_anew, &channels[i]);
}

int replica_copy(struct replica_pair *pair, const struct copy *copy, struct error *error)
{
    struct mirrored_copy own = {*copy, pair};
    struct copy flush = {copy->job, copy->source, copy->target};

    own.copy.lock = begin_window;
    own.copy.unlock = end_window;
    own.copy.skips_flush = true;

    int rc = copy_run(&own.copy, error);
    if (rc == 0) {
        /* A guest's flush that does not see this has ended before the one below begins. */
        store_relaxed(&pair->takes_flushes, true);
        full_barrier();
        rc = copy_run(&flush, error);
    }
    if (replica_check(pair->replica, error) < 0)
        return error->code;
    if (rc < 0)
        replica_break(pair->replica, "the copy has ended early");
    return rc;
}

int replica_check(struct replica *replica, struct error *error)
{
    const typeof(replica->failure) *failure = &replica->failure;

    if (is_mirroring(replica))
        return 0;
    if (!load_acquire(&failure->code))
        return fail(error, -EIO, "writes are no longer mirrored");
    if (failure->why)
        return fail(error, failure->code, "%s", failure->why);
    return fail(error, failure->code, "a %s to the destination has failed: %s",
                bdev_op_name(failure->op), strerror(-failure->code));
}

int replica_bind(struct replica *replica, struct error *error)
{
    change_mode(replica, REPLICA_FOLLOWING, REPLICA_BOUND);
    return replica_check(replica, error);
}

void replica_break(struct replica *replica, const char *why)
{
    break_down(replica, -EIO, why, NULL);
    serve_all(replica);
}

static void end_as(struct replica *replica, enum replica_mode mode)
{
    __atomic_store_n(&replica->mode, mode, __ATOMIC_SEQ_CST);
    serve_all(replica);
}

void replica_release(struct replica *replica)
{
    end_as(replica, REPLICA_RELEASED);
}

void replica_refuse(struct replica *replica)
{
    end_as(replica, REPLICA_REFUSING);
}

struct replica *replica_new_halted(void)
{
    struct replica *replica = must_alloc(sizeof(*replica) + reactor_count * sizeof(struct channel));

    replica->mode = REPLICA_HALTED;
    for (unsigned i = 0; i < reactor_count; i++)
        replica->channels[i] =
            (struct channel){replica, .early.cancel = bdev_complete_cancelled,
                             .late.cancel = bdev_complete_cancelled, .watch.fire = watch};
    return replica;
}

static bool equip(struct channel *channel)
{
    if (!(channel->buffers = dma_alloc(SLOTS * SLOT_BYTES)))
        return false;
    channel->slots = must_alloc(SLOTS * sizeof(*channel->slots));
    channel->slot_count = SLOTS;
    for (unsigned i = 0; i < SLOTS; i++) {
        channel->slots[i] =
            (struct slot){.iov.iov_base = channel->buffers + i * SLOT_BYTES, .channel = channel};
        channel->free[channel->free_count++] = &channel->slots[i];
    }
    channel->free_tickets = channel->tickets = must_alloc(TICKETS * sizeof(*channel->tickets));
    for (unsigned i = 1; i < TICKETS; i++)
        channel->tickets[i - 1].next_free = &channel->tickets[i];
    return true;
}

struct replica *replica_new(struct error *error)
{
    struct replica *replica = replica_new_halted();

    replica->mode = REPLICA_FOLLOWING;
    for (unsigned i = 0; i < reactor_count; i++)
        if (!equip(&replica->channels[i])) {
            replica_free(replica);
            error_format(error, -ENOMEM, "no memory is left for the buffers of a move");
            return NULL;
        }
    return replica;
}

int replica_add(struct replica *replica, struct bdev *source, struct bdev *target,
                struct replica_pair **added, struct error *error)
{
    int rc = bdev_drain(source, DRAIN_NS, error);

    if (rc < 0)
        return rc;

    struct replica_pair *pair = must_alloc(sizeof(*pair));
    *pair = (struct replica_pair){{on_request}, replica, source, target, .next = replica->pairs};
    *added = replica->pairs = pair;
    bdev_set_filter(source, &pair->filter);
    bdev_resume(source);
    return 0;
}

struct census {
    struct channel *channel;
    bool is_busy;
};

static void look_for_requests(void *argument)
{
    struct census *census = argument;
    struct channel *channel = census->channel;

    census->is_busy = channel->free_count < channel->slot_count;
}

void replica_await_quiet(struct replica *replica)
{
    CONTROL_UNLOCKED("the requests to the copy");

    for (unsigned i = 0; i < reactor_count; i++)
        for (struct census census = {&replica->channels[i]};;) {
            reactor_call(reactors[i], look_for_requests, &census);
            if (!census.is_busy)
                break;
            if (reactor_self)
                reactor_turn(reactor_self);
            else
                usleep(1000);
        }
}

static bool pass_upward(struct bdev_io *io, void *context)
{
    return true;
}

static bool fail_upward(struct bdev_io *io, void *context)
{
    io->status = io->status ?: -EIO;
    return true;
}

/* A request may be at the source for good, as a write that waits for space is. It ends without us.
 */
static void retire(void *argument)
{
    struct channel *channel = argument;
    bool is_released = replica_mode(channel->replica) == REPLICA_RELEASED;

    timer_cancel(&channel->watch);
    for (unsigned i = 0; channel->tickets && i < TICKETS; i++)
        if (channel->tickets[i].frame)
            *channel->tickets[i].frame =
                (struct bdev_frame){is_released ? pass_upward : fail_upward};
}

void replica_free(struct replica *replica)
{
    for (unsigned i = 0; i < reactor_count; i++)
        reactor_call(reactors[i], retire, &replica->channels[i]);
    for (struct replica_pair *pair = replica->pairs, *next; pair; pair = next) {
        next = pair->next;
        bdev_clear_filter(pair->source);
        free(pair);
    }
    for (struct channel *each = replica->channels; each < replica->channels + reactor_count;
         each++) {
        if (each->buffers)
            dma_free(each->buffers, SLOTS * SLOT_BYTES);
        free(each->slots);
        free(each->tickets);
    }
    free(replica);
}
