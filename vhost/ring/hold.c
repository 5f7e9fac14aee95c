#include "vhost/ring/hold.h"

#include <sys/eventfd.h>

#include "base/clock.h"
#include "bdev/core/qos.h"

#define CHECK_NS (50 * NS_PER_MS)

static void check(struct timer *timer)
{
    struct vhost_queue *queue = container_of(timer, struct vhost_queue, hold_timer);
    const struct queue_setup *setup = &queue->setup;
    uint64_t now = reactor_self->now, until = 0;

    if (queue->awaits_guest && ring_call(backlog, &queue->ring) != queue->first_backlog)
        store_relaxed(setup->guest_runs, true);
    queue->awaits_guest = setup->guest_runs && !load_relaxed(setup->guest_runs);
    queue->may_retry |= queue->lacks_address;

    if (queue->awaits_guest)
        until = UINT64_MAX;
    else if (setup->hold.qos_changes == load_relaxed(&qos_changes))
        until = setup->hold.until;
    if (now < until)
        timer_set(timer, MIN(until, now + ticks_from_ns(CHECK_NS)));
}

void hold_start(struct vhost_queue *queue)
{
    queue->hold_timer.fire = check;
    check(&queue->hold_timer);
    if (queue->awaits_guest)
        queue->first_backlog = ring_call(backlog, &queue->ring);
}

void hold_for_address(struct vhost_queue *queue, const struct iotlb_miss *miss, unsigned step)
{
    if (!miss) {
        if (!timer_is_set(&queue->hold_timer))
            timer_set(&queue->hold_timer, queue->setup.memory_grace_end);
        return;
    }
    queue->miss.wanted = *miss;
    queue->miss.step = step;
    store_relaxed(&queue->miss.pending, true);
    eventfd_write(queue->setup.miss_fd, 1);
}
