/* What a controller's thread has each reactor do with its queue. */
#include "base/clock.h"
#include "nvme/core/timeouts.h"
#include "nvme/tcp/internal.h"

struct order {
    struct nvme_tcp_controller *controller;
    int refusal;
    uint32_t elapsed_ms;
    bool any_success;
};

static void on_each_reactor(void (*function)(void *), struct order *order)
{
    for (unsigned i = 0; i < reactor_count; i++)
        reactor_call(reactors[i], function, order);
}

static struct nvme_tcp_queue *queue_here(const struct order *order)
{
    return order->controller->queues[reactor_self->index];
}

static void start_here(void *argument)
{
    const struct order *order = argument;
    struct nvme_tcp_queue *queue = queue_here(order);

    nvme_tcp_queue_start(queue, &order->controller->association->links[reactor_self->index]);
    queue->limit = queue->successes = 0;
    if (reactor_watch(reactor_self, queue->link.fd) < 0)
        nvme_tcp_queue_fail(queue, "its reactor cannot watch another socket");
}

void nvme_tcp_queues_start(struct nvme_tcp_controller *controller)
{
    on_each_reactor(start_here, &(struct order){controller});
}

static void admit_here(void *argument)
{
    const struct order *order = argument;
    struct nvme_tcp_queue *queue = queue_here(order);

    queue->limit = order->refusal || queue->failure ? 0 : queue->link.depth;
    queue->refusal = order->refusal ?: -EAGAIN;
}

void nvme_tcp_queues_admit(struct nvme_tcp_controller *controller, int refusal)
{
    on_each_reactor(admit_here, &(struct order){controller, refusal});
}

static void age_here(void *argument)
{
    const struct order *order = argument;

    nvme_tcp_queue_age(queue_here(order), order->elapsed_ms, load_relaxed(&nvme_timeouts.io_ms));
}

void nvme_tcp_queues_age(struct nvme_tcp_controller *controller, uint32_t elapsed_ms)
{
    for (unsigned i = 0; i < reactor_count; i++)
        if (load_relaxed(&controller->queues[i]->in_flight))
            reactor_call(reactors[i], age_here,
                         &(struct order){controller, .elapsed_ms = elapsed_ms});
}

static void silence_here(void *order)
{
    nvme_tcp_queue_fail(queue_here(order), "its association has ended");
    reactor_unwatch(reactor_self, queue_here(order)->link.fd);
}

static void recall_here(void *argument)
{
    struct order *order = argument;

    order->any_success |= queue_here(order)->successes != 0;
    nvme_tcp_queue_recall(queue_here(order));
}

bool nvme_tcp_queues_stop(struct nvme_tcp_controller *controller)
{
    uint64_t settle_ticks = ticks_from_ns(controller->association->settle_ms * NS_PER_MS);
    struct order order = {controller};

    on_each_reactor(silence_here, &order);
    pthread_mutex_lock(&controller->admin_lock);
    nvme_tcp_dissociate(controller->association);
    controller->association = NULL;
    pthread_mutex_unlock(&controller->admin_lock);
    store_relaxed(&controller->settled_ticks, clock_ticks() + settle_ticks);
    on_each_reactor(recall_here, &order);
    return order.any_success;
}
