#include "bdev/backends/nvme/channel.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/dma.h"

/* For memory that cannot be pinned, every request would wake the thread that pins. */
#define ASK_PERIOD_NS (10 * NS_PER_MS)

/* In the request's scratch. */
struct attempt {
    struct nvme_bdev *nvme;
    uint32_t failures;
    struct staged staged;
    struct iovec zeros;
};

static COLD void ask_to_pin(struct nvme_channel *channel, const struct nvme_request *request)
{
    const struct iovec *iov = request->iov;

    for (unsigned left = request->iov_count; left--; iov++)
        if (iov->iov_len && !dma_address(iov->iov_base, iov->iov_len)) {
            dma_ask_to_pin(iov->iov_base);
            channel->next_ask_ticks = reactor_self->now + ticks_from_ns(ASK_PERIOD_NS);
            return;
        }
}

/* For buffers that have no device address, or that the drive cannot take as they lie. */
static __attribute__((noinline)) int send_copy(struct nvme_channel *channel, struct bdev_io *io,
                                               struct nvme_request request)
{
    struct staged *staged = &bdev_io_scratch(io, struct attempt)->staged;
    struct iovec pages[STAGING_COMMAND_PAGES];

    if (channel->may_pin && reactor_self->now >= channel->next_ask_ticks)
        ask_to_pin(channel, &request);
    if (!staging_take(&channel->staging, io->length, staged, pages))
        return -EAGAIN;
    if (request.opcode == NVME_WRITE)
        staging_copy(&channel->staging, *staged, request.iov, request.iov_count, false);
    request.iov = pages;
    request.iov_count = staged->count;

    int rc = nvme_queue_submit(channel->queue, &request, io);
    if (unlikely(rc < 0))
        staging_give_back(&channel->staging, staged);
    else
        counter_add(&channel->copies, 1);
    return rc;
}

/* 0: sent. 1: there is nothing to send. -EAGAIN: it has to wait. Any other errno: it cannot go. */
static ALWAYS_INLINE int send_command(struct nvme_channel *channel, const struct nvme_bdev *nvme,
                                      struct bdev_io *io)
{
    struct nvme_request request =
        namespace_request(&nvme->disk, io, &bdev_io_scratch(io, struct attempt)->zeros);

    if (unlikely(load_relaxed(&nvme->ns->gone)))
        return -ENODEV;
    /* A drive that has failed must fail a flush, even if it has no cache. */
    if (unlikely(nvme->disk.needless_ops & BIT(io->op)) && channel->queue->refusal == -EAGAIN)
        return 1;

    int rc = nvme_queue_submit(channel->queue, &request, io);
    return rc == -EFAULT || rc == -EINVAL ? send_copy(channel, io, request) : rc;
}

static ALWAYS_INLINE void settle(struct nvme_bdev *nvme, struct bdev_io *io, int rc)
{
    if (unlikely(rc > 0))
        bdev_complete(io, 0);
    else if (unlikely(rc < 0))
        namespace_fail(&nvme->disk, io, rc);
}

void nvme_channel_submit(struct bdev *bdev, struct bdev_io *io)
{
    struct nvme_bdev *nvme = nvme_bdev_of(bdev);
    struct nvme_channel *channel = &nvme->channels[reactor_self->index];

    *bdev_io_scratch(io, struct attempt) = (struct attempt){nvme};
    int rc = unlikely(channel->backlog.ready.first) ? -EAGAIN : send_command(channel, nvme, io);
    if (unlikely(rc == -EAGAIN))
        bdev_io_list_push(&channel->backlog.ready, io);
    else
        settle(nvme, io, rc);
}

static __attribute__((noinline)) unsigned send_backlog(struct nvme_channel *channel)
{
    struct bdev_io *io;
    unsigned count = 0;

    for (; (io = channel->backlog.ready.first); count++) {
        struct nvme_bdev *nvme = bdev_io_scratch(io, struct attempt)->nvme;
        int rc = send_command(channel, nvme, io);

        if (rc == -EAGAIN)
            break;
        settle(nvme, bdev_io_list_pop(&channel->backlog.ready), rc);
    }
    return count;
}

static COLD void command_failed(struct bdev_io *io, int status)
{
    struct attempt *attempt = bdev_io_scratch(io, struct attempt);
    struct backlog *backlog = &attempt->nvme->channels[reactor_self->index].backlog;

    if (status == -ECANCELED ||
        namespace_gives_up_zeroes(&attempt->nvme->disk, io, &attempt->zeros, status))
        bdev_io_list_push(&backlog->ready, io);
    else if (status_is_transient(status) && attempt->failures++ < load_relaxed(&bdev_nvme_retries))
        backlog_retry_later(backlog, io);
    else
        namespace_fail(&attempt->nvme->disk, io, status);
}

static void command_done(void *context, int status, uint32_t result)
{
    struct bdev_io *io = context;
    struct attempt *attempt = bdev_io_scratch(io, struct attempt);

    if (attempt->staged.count) {
        struct staging *staging = &attempt->nvme->channels[reactor_self->index].staging;

        if (io->op == BDEV_READ && status == 0)
            staging_copy(staging, attempt->staged, io->iov, io->iov_count, true);
        staging_give_back(staging, &attempt->staged);
    }
    if (likely(status == 0))
        bdev_complete(io, 0);
    else
        command_failed(io, status);
}

static unsigned channel_poll(struct poller *poller)
{
    struct nvme_channel *channel = container_of(poller, struct nvme_channel, poller);
    unsigned work = 0;

    backlog_wake(&channel->backlog);
    if (unlikely(channel->backlog.ready.first))
        work = send_backlog(channel);
    if (!channel->queue->in_flight)
        return work;
    reactor_keep_polling();
    nvme_queue_ring(channel->queue);
    return work + nvme_queue_reap(channel->queue);
}

/* The drive raises no interrupts. The end of a reset comes as a message, which wakes us. */
static uint64_t channel_prepare_sleep(struct poller *poller)
{
    struct nvme_channel *channel = container_of(poller, struct nvme_channel, poller);

    return backlog_sleep_ticks(&channel->backlog, channel->queue->in_flight);
}

static void free_channels(struct nvme_channel *channels)
{
    for (unsigned i = 0; i < reactor_count; i++)
        staging_destroy(&channels[i].staging);
    free(channels);
}

struct nvme_channel *nvme_channels_start(struct nvme_controller *controller, bool may_pin)
{
    struct nvme_channel *channels = must_alloc(reactor_count * sizeof(*channels));

    for (unsigned i = 0; i < reactor_count; i++)
        if (!staging_init(&channels[i].staging)) {
            free_channels(channels);
            return NULL;
        }
    for (unsigned i = 0; i < reactor_count; i++) {
        channels[i].may_pin = may_pin;
        channels[i].poller = (struct poller){channel_poll, channel_prepare_sleep};
        channels[i].queue = controller->queues[i];
        channels[i].queue->done = command_done;
        reactor_add_poller(reactors[i], POLL_DEVICE, &channels[i].poller);
    }
    return channels;
}

void nvme_channels_stop(struct nvme_channel *channels)
{
    for (unsigned i = 0; i < reactor_count; i++) {
        reactor_remove_poller(reactors[i], &channels[i].poller);
        ASSERT(!channels[i].queue->in_flight);
    }
    free_channels(channels);
}
