#include "vhost/ring/queue.h"

#include "base/log.h"

COLD void vhost_queue_break(struct vhost_queue *queue, const char *reason)
{
    if (!queue->broken)
        log_input("controller '%s', queue %u is stopped until the guest resets it: %s",
                  queue->setup.controller_name, queue->setup.index, reason);
    queue->broken = queue->needs_attention = true;
}

bool vhost_queue_any_begun(const struct vhost_queue *queue,
                           bool (*test)(const struct vhost_request *request, void *context),
                           void *context)
{
    const char *first = queue->pages;
    size_t stride = queue_request_stride(&queue->setup);
    bool idle[QUEUE_REQUESTS_MAX] = {false};

    for (int i = 1; i <= queue->free_count; i++)
        idle[((const char *)queue->free_end[-i] - first) / stride] = true;
    for (const struct ring_item *item = queue->deferred; item; item = item->next)
        idle[((const char *)item - first) / stride] = true;
    for (unsigned i = 0; i < queue->request_count; i++)
        if (!idle[i] && test((const struct vhost_request *)(first + i * stride), context))
            return true;
    return false;
}

void vhost_queue_log_part(const struct vhost_queue *queue, const void *start, enum ring_part part)
{
    const char *at = start, *end = at + ring_part_bytes(queue->features, queue->ring.size, part);

    for (size_t bytes; at < end; at += bytes) {
        bytes = MIN((size_t)(end - at), RING_PAGE_BYTES - (uintptr_t)at % RING_PAGE_BYTES);
        dirty_log_mark(queue->setup.log, queue->setup.ring.memory, ring_at(&queue->ring, at),
                       bytes);
    }
}

void vhost_queue_log_ring(const struct vhost_queue *queue)
{
    const struct ring *ring = &queue->ring;

    if (ring->packed)
        vhost_queue_log_part(queue, ring->pack.descriptors, RING_DESCRIPTORS);
    vhost_queue_log_part(queue, ring->packed ? (void *)ring->pack.device_event : ring->split.used,
                         RING_DEVICE_AREA);
}
