/*
 * A request is waiting for its queue, or is in flight, or is resting before another try. Only the
 * first kind is cut off at once. The others are marked, and end when they would be sent again. A
 * write rests until the target can no longer carry it out, so none lands after it has ended, not
 * even when its VM has gone on at another host.
 */
#include "bdev/backends/nvme/tcp_channel.h"

#include <stdlib.h>

#include "base/clock.h"
#include "bdev/core/cancel.h"

#define RETRY_DELAY_NS (100 * NS_PER_MS)
/* Room in a full socket wakes nobody. */
#define NAP_NS (100 * NS_PER_US)

struct nvme_tcp_channel {
    struct poller poller;
    struct nvme_tcp_queue *queue;
    struct nvme_tcp_controller *controller;
    struct bdev_backlog backlog;
    struct bdev_io_list resting;
    uint64_t due_ticks; /* the earliest among those */
    struct bdev_holder holder;
} CACHE_ALIGNED;

/* In the request's scratch. */
struct attempt {
    struct nvme_bdev *nvme;
    uint32_t failures;
    int verdict; /* unless it is 0, there is no further try, and this is the status */
    uint64_t due_ticks;
    struct iovec zeros;
};

static struct attempt *attempt_of(struct bdev_io *io)
{
    return bdev_io_scratch(io, struct attempt);
}

/* False if it has to wait. Otherwise it is in flight, or has ended. */
static ALWAYS_INLINE bool try_to_send(struct nvme_tcp_channel *channel, struct bdev_io *io)
{
    struct attempt *attempt = attempt_of(io);
    struct nvme_bdev *nvme = attempt->nvme;
    struct nvme_request request = namespace_request(&nvme->disk, io, &attempt->zeros);

    if (unlikely(nvme->disk.needless_ops & BIT(io->op))) {
        bdev_complete(io, 0);
        return true;
    }

    int rc = unlikely(load_relaxed(&nvme->ns->gone))
                 ? -ENODEV
                 : nvme_tcp_queue_submit(channel->queue, &request, io->length, io);
    if (unlikely(rc < 0 && rc != -EAGAIN))
        namespace_fail(&nvme->disk, io, rc);
    return rc != -EAGAIN;
}

static void rest(struct nvme_tcp_channel *channel, struct bdev_io *io)
{
    channel->due_ticks = MIN(channel->due_ticks, attempt_of(io)->due_ticks);
    bdev_io_list_push(&channel->resting, io);
}

/* During the fence a write may be the retry of a dead daemon's, and so is in doubt from the start.
 */
static __attribute__((noinline)) void hold(struct nvme_tcp_channel *channel, struct bdev_io *io)
{
    attempt_of(io)->due_ticks = load_relaxed(&channel->controller->open_ticks);
    if (io->op != BDEV_READ && io->op != BDEV_FLUSH &&
        attempt_of(io)->due_ticks > reactor_self->now)
        rest(channel, io);
    else
        bdev_backlog_push(&channel->backlog, io);
}

void nvme_tcp_channel_submit(struct bdev *bdev, struct bdev_io *io)
{
    struct nvme_bdev *nvme = nvme_bdev_of(bdev);
    struct nvme_tcp_channel *channel = &nvme->tcp_channels[reactor_self->index];

    *attempt_of(io) = (struct attempt){nvme};
    if (unlikely(channel->backlog.waiting.first) || !try_to_send(channel, io))
        hold(channel, io);
}

static bool takes_requests(const struct nvme_tcp_queue *queue)
{
    return queue->in_flight < queue->limit || queue->refusal != -EAGAIN;
}

static unsigned send_backlog(struct nvme_tcp_channel *channel)
{
    unsigned count = 0;

    for (; channel->backlog.waiting.first && takes_requests(channel->queue); count++)
        ASSERT(try_to_send(channel, bdev_backlog_pop(&channel->backlog)));
    return count;
}

static COLD void wake_rested(struct nvme_tcp_channel *channel)
{
    struct bdev_io_list all = channel->resting;

    channel->resting = (struct bdev_io_list){0};
    channel->due_ticks = UINT64_MAX;
    for (struct bdev_io *io; (io = bdev_io_list_pop(&all));) {
        const struct attempt *attempt = attempt_of(io);

        if (attempt->due_ticks > reactor_self->now)
            rest(channel, io);
        else if (attempt->verdict == -ECANCELED)
            bdev_complete_cancelled(io);
        else if (attempt->verdict)
            namespace_fail(&attempt->nvme->disk, io, attempt->verdict);
        else
            bdev_backlog_push(&channel->backlog, io);
    }
}

static COLD void command_failed(struct bdev_io *io, struct nvme_tcp_outcome outcome)
{
    struct attempt *attempt = attempt_of(io);
    struct nvme_tcp_channel *channel = &attempt->nvme->tcp_channels[reactor_self->index];
    int status = outcome.status;

    attempt->due_ticks = 0;
    if (status == -ETIMEDOUT)
        __atomic_fetch_add(&channel->controller->timeouts, 1, __ATOMIC_RELAXED);
    if (status > 0 &&
        (NVME_STATUS_IS_PATH(status) || NVME_STATUS_CODE(status) == NVME_STATUS_QUEUE_DELETED)) {
        nvme_tcp_controller_leave_path(channel->controller);
    } else if (status != -ECANCELED &&
               !namespace_gives_up_zeroes(&attempt->nvme->disk, io, &attempt->zeros, status)) {
        if (status_is_transient(status) && attempt->failures++ < load_relaxed(&bdev_nvme_retries))
            attempt->due_ticks = reactor_self->now + ticks_from_ns(RETRY_DELAY_NS);
        else
            attempt->verdict = attempt->verdict ?: status;
    }
    if (outcome.in_doubt)
        attempt->due_ticks = load_relaxed(&channel->controller->settled_ticks);
    rest(channel, io);
}

void nvme_tcp_channel_done(void *io, struct nvme_tcp_outcome outcome)
{
    if (likely(outcome.status == 0))
        bdev_complete(io, 0);
    else
        command_failed(io, outcome);
}

static unsigned channel_poll(struct poller *poller)
{
    struct nvme_tcp_channel *channel = container_of(poller, struct nvme_tcp_channel, poller);
    struct nvme_tcp_queue *queue = channel->queue;

    if (unlikely(channel->due_ticks <= reactor_self->now))
        wake_rested(channel);

    unsigned work = send_backlog(channel);
    if (!queue->in_flight || unlikely(queue->failure))
        return work;
    work += nvme_tcp_queue_send(queue);
    work += nvme_tcp_queue_receive(queue);
    if (unlikely(queue->failure))
        nvme_tcp_controller_wake(channel->controller);
    return work;
}

/* An answer wakes the reactor, and so does the message that starts its queue. */
static uint64_t channel_prepare_sleep(struct poller *poller)
{
    struct nvme_tcp_channel *channel = container_of(poller, struct nvme_tcp_channel, poller);
    const struct nvme_tcp_queue *queue = channel->queue;
    uint64_t ticks = channel->resting.first
                         ? channel->due_ticks - MIN(channel->due_ticks, reactor_self->now)
                         : SLEEP_FOREVER;

    if (channel->backlog.waiting.first && takes_requests(queue))
        return 0;
    return queue->first_queued && !queue->failure ? MIN(ticks, ticks_from_ns(NAP_NS)) : ticks;
}

static bool look_at(struct bdev_io *io, struct bdev_span requests, bool cut)
{
    if (!io || !bdev_span_has(requests, io))
        return false;
    if (cut)
        attempt_of(io)->verdict = -ECANCELED;
    return bdev_io_is_overdue(io);
}

/* Returns whether one of the requests that are not waiting is overdue. It may mark them all. */
static bool look_at_all(struct bdev_holder *holder, struct bdev_span requests, bool cut)
{
    struct nvme_tcp_channel *channel = container_of(holder, struct nvme_tcp_channel, holder);
    bool any = false;

    for (struct bdev_io *io = channel->resting.first; io; io = io->next)
        any |= look_at(io, requests, cut);
    for (unsigned i = 0; channel->queue->in_flight && i < NVME_TCP_DEPTH_MAX; i++)
        any |= look_at(channel->queue->slots[i].context, requests, cut);
    return any;
}

static bool is_stuck(struct bdev_holder *holder, struct bdev_span requests)
{
    return look_at_all(holder, requests, false);
}

static void cut_off(struct bdev_holder *holder, struct bdev_span requests)
{
    look_at_all(holder, requests, true);
}

static void enlist(void *argument)
{
    struct nvme_tcp_channel *channel = argument;

    bdev_holder_add(&channel->holder);
    reactor_add_poller(reactor_self, POLL_DEVICE, &channel->poller);
}

static void delist(void *argument)
{
    struct nvme_tcp_channel *channel = argument;

    ASSERT(!channel->queue->in_flight && !channel->resting.first &&
           !channel->backlog.waiting.first);
    reactor_remove_poller(reactor_self, &channel->poller);
    bdev_holder_remove(&channel->holder);
}

struct nvme_tcp_channel *nvme_tcp_channels_start(struct nvme_tcp_controller *controller)
{
    struct nvme_tcp_channel *channels = must_alloc(reactor_count * sizeof(*channels));

    for (unsigned i = 0; i < reactor_count; i++) {
        channels[i] = (struct nvme_tcp_channel){.poller = {channel_poll, channel_prepare_sleep},
                                                .queue = controller->queues[i],
                                                .controller = controller,
                                                .backlog.cancel = bdev_complete_cancelled,
                                                .due_ticks = UINT64_MAX,
                                                .holder = {is_stuck, cut_off}};
        reactor_call(reactors[i], enlist, &channels[i]);
    }
    return channels;
}

void nvme_tcp_channels_stop(struct nvme_tcp_channel *channels)
{
    for (unsigned i = 0; i < reactor_count; i++)
        reactor_call(reactors[i], delist, &channels[i]);
    free(channels);
}
