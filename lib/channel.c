/* A channel is a borrowed reactor (base/loan.h), with a pool of requests. */
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/loan.h"
#include "lib/internal.h"

/* As long as Linux gives a request to a drive. */
#define HANDOVER_TIMEOUT_NS (30 * NS_PER_S)
#define HANDOVER_POLL_US 200

struct slot {
    struct bdev_io io;
    struct iovec iov;
    struct ringway_disk *disk;
    struct ringway_channel *channel;
    void *cookie;
} CACHE_ALIGNED;

struct ringway_channel {
    struct reactor *reactor;
    unsigned depth, taken;

    /* The owner's alone. `vacant` is a stack, so that a shallow queue stays in the cache. */
    struct bdev_io *vacant;
    struct bdev_io_list queued;

    /* The reactor's. */
    struct bdev_io_list ended;

    struct slot slots[];
};

static bool is_lent[REACTORS_MAX]; /* with the control lock */

static struct slot *slot_of(struct bdev_io *io)
{
    return container_of(io, struct slot, io);
}

static size_t channel_bytes(unsigned depth)
{
    return sizeof(struct ringway_channel) + depth * sizeof(struct slot);
}

static void done(struct bdev_io *io)
{
    struct slot *slot = slot_of(io);

    slot->disk->reactors[reactor_self->index].in_flight--;
    bdev_io_list_push(&slot->channel->ended, io);
}

static int open_channel(unsigned depth, struct ringway_channel **opened, struct error *error)
{
    struct ringway_channel *channel;
    unsigned index = 0;

    if (library_check_running() < 0)
        return error->code;
    if (depth < 1 || depth > RINGWAY_DEPTH_MAX)
        return fail(error, -EINVAL, "a channel's depth must be from 1 to %d, not %u",
                    RINGWAY_DEPTH_MAX, depth);
    while (index < reactor_count && is_lent[index])
        index++;
    if (index == reactor_count)
        return fail(error, -EBUSY, "all %u channels that ringway_start() was asked for are open",
                    reactor_count);
    if (!(channel = pages_alloc(channel_bytes(depth))))
        return fail(error, -ENOMEM, "cannot allocate a channel of depth %u", depth);
    channel->reactor = reactors[index];
    channel->depth = depth;
    for (struct slot *slot = channel->slots; slot < channel->slots + depth; slot++) {
        slot->channel = channel;
        slot->io = (struct bdev_io){.iov = &slot->iov, .done = done, .next = channel->vacant};
        channel->vacant = &slot->io;
    }
    is_lent[index] = true;
    library_users++;
    reactor_loan_begin(channel->reactor);
    *opened = channel;
    return 0;
}

int ringway_channel_open(unsigned depth, struct ringway_channel **channel)
{
    struct library_call call;

    library_enter(&call);
    return library_leave(&call, open_channel(depth, channel, library_error()));
}

int ringway_submit(struct ringway_channel *channel, const struct ringway_request *request)
{
    static const uint8_t ops[] = {
        [RINGWAY_READ] = BDEV_READ,
        [RINGWAY_WRITE] = BDEV_WRITE,
        [RINGWAY_FLUSH] = BDEV_FLUSH,
        [RINGWAY_DISCARD] = BDEV_DISCARD,
        [RINGWAY_WRITE_ZEROES] = BDEV_WRITE_ZEROES,
    };
    enum ringway_op op = request->op;
    bool has_data = op == RINGWAY_READ || op == RINGWAY_WRITE;
    bool writes = op == RINGWAY_WRITE || op == RINGWAY_WRITE_ZEROES;
    struct bdev_io *io = channel->vacant;

    if (unlikely((unsigned)op >= ARRAY_SIZE(ops) || !request->disk ||
                 (has_data && !request->buffer)))
        return fail(library_error(), -EINVAL,
                    "a request needs a disk, a known operation, and a buffer to read or write");
    if (unlikely(!io))
        return fail(library_error(), -EAGAIN, "the channel has its %u requests", channel->depth);
    channel->vacant = io->next;
    channel->taken++;

    struct slot *slot = slot_of(io);
    slot->disk = request->disk;
    slot->cookie = request->cookie;
    slot->iov = (struct iovec){request->buffer, request->length};
    io->op = ops[op];
    io->flags = writes && request->durable ? BDEV_FUA : 0;
    io->iov_count = has_data;
    io->offset = op == RINGWAY_FLUSH ? 0 : request->offset;
    io->length = op == RINGWAY_FLUSH ? 0 : request->length;
    bdev_io_list_push(&channel->queued, io);
    return 0;
}

static void start_queued(struct ringway_channel *channel)
{
    reactor_update_now(channel->reactor);
    for (struct bdev_io *io; (io = bdev_io_list_pop(&channel->queued));) {
        struct ringway_disk *disk = slot_of(io)->disk;
        struct bdev *bdev = load_relaxed(&disk->bdev);

        disk->reactors[channel->reactor->index].in_flight++;
        if (likely(bdev)) {
            bdev_submit(bdev, io);
        } else {
            io->status = -ENODEV;
            done(io);
        }
    }
}

unsigned ringway_poll(struct ringway_channel *channel, struct ringway_completion *completions,
                      unsigned max)
{
    unsigned count = 0;

    reactor_loan_enter(channel->reactor);
    if (channel->queued.first)
        start_queued(channel);
    reactor_turn(channel->reactor);
    for (struct bdev_io *io; count < max && (io = bdev_io_list_pop(&channel->ended)); count++) {
        completions[count] = (struct ringway_completion){slot_of(io)->cookie, io->status};
        io->next = channel->vacant;
        channel->vacant = io;
    }
    reactor_loan_leave();
    channel->taken -= count;
    return count;
}

struct question {
    uint64_t ticks;
    bool has_older;
};

static void look_for_older(void *argument)
{
    struct question *question = argument;
    struct bdev_link *oldest = bdev_flight()->previous;

    question->has_older =
        oldest != bdev_flight() &&
        container_of(oldest, struct bdev_io, flight)->start_ticks <= question->ticks;
}

/*
 * The kernel cancels what a thread has given to an io_uring when that thread ends. Ours may have
 * started requests for others, such as a store's first writes.
 */
static void await_older_requests(struct reactor *reactor)
{
    struct question question = {clock_ticks()};
    uint64_t deadline = clock_ns() + HANDOVER_TIMEOUT_NS;

    while (reactor_call(reactor, look_for_older, &question),
           question.has_older && clock_ns() < deadline)
        usleep(HANDOVER_POLL_US);
}

void ringway_channel_close(struct ringway_channel *channel)
{
    struct ringway_completion dropped[32];
    struct library_call call;

    while (channel->taken)
        ringway_poll(channel, dropped, ARRAY_SIZE(dropped));
    reactor_loan_end(channel->reactor);
    await_older_requests(channel->reactor);

    library_enter(&call);
    is_lent[channel->reactor->index] = false;
    library_users--;
    library_leave(&call, 0);
    pages_free(channel, channel_bytes(channel->depth));
}
