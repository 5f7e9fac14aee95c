#include "vhost/ring/life_cycle.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "vhost/ring/interrupt.h"
#include "vhost/ring/placement.h"
#include "vhost/ring/poller.h"

#define STOP_WARNING_NS (5 * NS_PER_S)

/* One piece has the queue, its stack of free requests, the requests, and the overflow area. */
static struct vhost_queue *queue_alloc(const struct queue_setup *setup)
{
    unsigned count = MIN(setup->ring.size, QUEUE_REQUESTS_MAX);
    size_t stride = queue_request_stride(setup);
    size_t head_bytes = align_up(sizeof(struct vhost_queue) + count * sizeof(void *), CACHE_LINE);
    size_t page_bytes =
        count * stride + OVERFLOW_CHUNKS * OVERFLOW_CHUNK_SEGMENTS * sizeof(struct iovec);
    struct vhost_queue *queue = staggered_alloc(head_bytes + page_bytes);

    if (!queue)
        return NULL;
    queue->pages = (char *)queue + head_bytes;
    queue->page_bytes = page_bytes;
    queue->overflow = (struct iovec *)((char *)queue->pages + count * stride);

    struct vhost_request **stack = (struct vhost_request **)(queue + 1);
    queue->free_end = stack + count;
    queue->request_count = queue->free_count = count;
    for (unsigned i = 0; i < count; i++) {
        stack[i] = (struct vhost_request *)((char *)queue->pages + i * stride);
        stack[i]->queue = queue;
    }
    return queue;
}

static void queue_free(struct vhost_queue *queue)
{
    staggered_free(queue, (char *)queue->pages + queue->page_bytes - (char *)queue);
}

static void set_moving(const struct queue_setup *setup, bool moving)
{
    if (setup->handler->set_moving)
        setup->handler->set_moving(setup->controller, moving);
}

/*
 * A reactor that wakes asks each descriptor that it watches whether it is ready. A file on FUSE, or
 * an epoll set with one in it, would leave the answer to the front end, and the reactor waiting.
 */
static bool is_eventfd(int fd)
{
    char path[32], kind[32] = "";

    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    return fd >= 0 && readlink(path, kind, sizeof(kind) - 1) > 0 &&
           strcmp(kind, "anon_inode:[eventfd]") == 0;
}

static struct vhost_queue *start(const struct queue_setup *setup, struct reactor *reactor,
                                 struct error *error)
{
    static struct guest_memory no_memory;
    struct vhost_queue *queue = queue_alloc(setup);

    if (!queue) {
        error_format(error, -ENOMEM, "no memory is left for its requests");
        return NULL;
    }
    queue->setup = *setup;
    queue->reactor = reactor;
    queue->execute = setup->handler->execute;
    queue->answer_comes_first = setup->handler->answer_comes_first;
    queue->is_logged = setup->log;
    queue->direct_memory = setup->iotlb ? &no_memory : setup->ring.memory;
    queue->controller = setup->controller;
    queue->features = setup->ring.features;
    queue->ended_tail = &queue->ended;
    queue->deferred_tail = &queue->deferred;
    queue->interrupt.settings = setup->coalescing;
    queue->interrupt.fd = setup->call_fd;
    if (ring_open(&queue->ring, &setup->ring, error) < 0) {
        queue_free(queue);
        return NULL;
    }
    if (placement_reserve(reactor, error) < 0) {
        ring_close(&queue->ring);
        queue_free(queue);
        return NULL;
    }
    if (queue->ring.recovered_count)
        log_limited(LOG_LEVEL_INFO, "controller '%s', queue %u: resubmitting %u requests",
                    setup->controller_name, setup->index, queue->ring.recovered_count);
    queue->kicks_watched =
        is_eventfd(setup->kick_fd) && reactor_watch(reactor, setup->kick_fd) == 0;
    reactor_call(reactor, poller_add_queue, queue);
    return queue;
}

struct vhost_queue *vhost_queue_start(const struct queue_setup *setup, struct reactor *reactor,
                                      struct error *error)
{
    struct vhost_queue *queue = start(setup, reactor, error);

    set_moving(setup, false);
    return queue;
}

struct call_change {
    struct vhost_queue *queue;
    int fd;
};

static void change_call_fd(void *argument)
{
    struct call_change *change = argument;

    change->queue->interrupt.fd = change->fd;
    interrupt_raise(change->queue);
}

void vhost_queue_set_call_fd(struct vhost_queue *queue, int fd)
{
    reactor_call(queue->reactor, change_call_fd, &(struct call_change){queue, fd});
}

void vhost_queue_poke(struct vhost_queue *queue)
{
    reactor_call(queue->reactor, poller_poke_queue, queue);
}

void vhost_queue_begin_stop(struct vhost_queue *queue)
{
    reactor_call(queue->reactor, poller_stop_queue, queue);
}

bool vhost_queue_try_stop(struct vhost_queue *queue, bool unthrottle, uint64_t timeout_ns)
{
    set_moving(&queue->setup, true);
    reactor_call(queue->reactor, unthrottle ? poller_stop_queue : poller_drain_queue, queue);
    if (!event_wait_for(&queue->stopped, timeout_ns))
        reactor_call(queue->reactor, poller_keep_queue, queue);

    bool stopped = event_is_signalled(&queue->stopped);
    if (!stopped || queue->broken)
        set_moving(&queue->setup, false);
    return stopped;
}

bool vhost_queue_await_stop(struct vhost_queue *queue, uint64_t timeout_ns)
{
    if (reactor_self)
        reactor_await(&queue->stopped);
    if (event_wait_for(&queue->stopped, timeout_ns))
        return true;
    if ((queue->stop_waited_ns += timeout_ns) >= STOP_WARNING_NS) {
        queue->stop_waited_ns = 0;
        log_warning("controller '%s', queue %u: still waiting for its storage to end I/O",
                    queue->setup.controller_name, queue->setup.index);
    }
    return false;
}

/* Once a queue has stopped. It moves the ring's position back, too. */
static void put_back_unanswered(struct vhost_queue *queue)
{
    struct ring_setup setup = queue->setup.ring;
    struct error error;
    struct ring ring;

    if (!(queue->cut_off || queue->puts_back) || queue->broken)
        return;
    /* The record lists what was taken and not answered, just as after a crash. */
    setup.record = setup.record ?: queue->ring.own_record;
    setup.reseed = false;
    if (ring_open(&ring, &setup, &error) < 0) {
        vhost_queue_break(queue, error.text);
        return;
    }
    if (ring.recovered_count && queue->cut_off)
        log_limited(LOG_LEVEL_WARNING,
                    "controller '%s', queue %u: its storage does not answer, so it stops with %u "
                    "requests put back into its ring",
                    queue->setup.controller_name, queue->setup.index, ring.recovered_count);
    ring_call(put_back, &ring);
    queue->ring.position = ring.position;
    ring_close(&ring);

    if (!queue->setup.log)
        return;
    vhost_queue_log_ring(queue);
    if (!ring.packed)
        vhost_queue_log_part(queue, ring.split.available, RING_DRIVER_AREA);
}

struct queue_remains vhost_queue_finish_stop(struct vhost_queue *queue)
{
    while (!vhost_queue_await_stop(queue, STOP_WARNING_NS))
        ;
    put_back_unanswered(queue);

    struct queue_remains remains = {queue->ring.position, queue->requests, queue->hold_after_stop,
                                    queue->broken};
    if (queue->kicks_watched)
        reactor_unwatch(queue->reactor, queue->setup.kick_fd);
    placement_release(queue->reactor);
    ring_close(&queue->ring);
    queue_free(queue);
    return remains;
}
