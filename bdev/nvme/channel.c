#include "bdev/nvme/channel.h"

#include <stdlib.h>

#include "bdev/splitter.h"

/* In the request's scratch. */
struct attempt {
    struct nvme_bdev *nvme;
    uint32_t failures;
};

static COLD void turn_away(struct nvme_bdev *nvme, struct bdev_io *io, int rc)
{
    if (rc != -EFAULT || !splitter_bounce(&nvme->disk.bdev, io))
        namespace_fail(&nvme->disk, io, rc);
}

/* 0: sent. 1: there is nothing to send. -EAGAIN: it has to wait. Any other errno: it cannot go. */
static ALWAYS_INLINE int send(struct nvme_channel *channel, const struct nvme_bdev *nvme,
                              struct bdev_io *io)
{
    struct nvme_request request = namespace_request(&nvme->disk, io);

    if (unlikely(load_relaxed(&nvme->ns->gone)))
        return -ENODEV;
    /* A drive that has failed must fail a flush, even if it has no cache. */
    if (unlikely(nvme->disk.needless_ops & BIT(io->op)) && channel->queue->refusal == -EAGAIN)
        return 1;
    return nvme_queue_submit(channel->queue, &request, io);
}

static ALWAYS_INLINE void settle(struct nvme_bdev *nvme, struct bdev_io *io, int rc)
{
    if (unlikely(rc > 0))
        bdev_complete(io, 0);
    else if (unlikely(rc < 0))
        turn_away(nvme, io, rc);
}

void nvme_channel_submit(struct bdev *bdev, struct bdev_io *io)
{
    struct nvme_bdev *nvme = nvme_bdev_of(bdev);
    struct nvme_channel *channel = &nvme->channels[reactor_self->index];

    *bdev_io_scratch(io, struct attempt) = (struct attempt){nvme};
    int rc = unlikely(channel->backlog.ready.first) ? -EAGAIN : send(channel, nvme, io);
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
        int rc = send(channel, nvme, io);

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

    if (status == -ECANCELED)
        bdev_io_list_push(&backlog->ready, io);
    else if (status_is_transient(status) && attempt->failures++ < load_relaxed(&bdev_nvme_retries))
        backlog_retry_later(backlog, io);
    else
        namespace_fail(&attempt->nvme->disk, io, status);
}

static void command_done(void *io, int status, uint32_t result)
{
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
    nvme_queue_ring(channel->queue);
    return work + nvme_queue_reap(channel->queue);
}

/* The drive raises no interrupts. The end of a reset comes as a message, which wakes us. */
static uint64_t channel_prepare_sleep(struct poller *poller)
{
    struct nvme_channel *channel = container_of(poller, struct nvme_channel, poller);

    return backlog_sleep_ticks(&channel->backlog, channel->queue->in_flight);
}

struct nvme_channel *nvme_channels_start(struct nvme_controller *controller)
{
    struct nvme_channel *channels = must_alloc(reactor_count * sizeof(*channels));

    for (unsigned i = 0; i < reactor_count; i++) {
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
    free(channels);
}
