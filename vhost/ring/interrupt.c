/*
 * A system call costs as much as a dozen requests, and waking a sleeper as much as a hundred. So
 * while the harvest is partway round the busy queues, their interrupts are gathered for one call.
 *
 * Coalescing has SPDK's meaning: above iops_threshold, a queue's interrupts are spaced by
 * delay_base_us * (rate - threshold) / threshold.
 */
#include "vhost/ring/interrupt.h"

#include "base/clock.h"
#include "base/signaller.h"

#define WINDOW_NS (10 * NS_PER_MS)
#define MAX_DELAY_NS (10 * NS_PER_MS) /* or delay_base_us, if that is more */

/* No further turn begins while an interrupt has been held for this long. */
#define GATHER_NS (20 * NS_PER_US)

static __thread struct signaller signaller;
static __thread struct {
    uint64_t ticks, due;
    unsigned queues_seen;
} gathering;

void interrupts_start(void)
{
    signaller_init(&signaller);
    gathering.ticks = ticks_from_ns(GATHER_NS);
}

void interrupts_stop(void)
{
    signaller_free(&signaller);
}

static void flush(void)
{
    signaller_flush(&signaller);
    gathering.queues_seen = 0;
    gathering.due = 0;
}

void interrupts_end_turn(unsigned queues_seen, unsigned busy_queues)
{
    if (!signaller.count)
        return;
    gathering.due = gathering.due ?: reactor_self->now + gathering.ticks;
    gathering.queues_seen += queues_seen;
    if (gathering.queues_seen >= busy_queues || reactor_self->now >= gathering.due)
        flush();
}

bool interrupts_are_held(void)
{
    return signaller.count;
}

static void add_interrupt(struct vhost_queue *queue)
{
    timer_cancel(&queue->interrupt.timer);
    queue->interrupt.not_before = reactor_self->now + queue->interrupt.delay;
    if (queue->interrupt.fd >= 0)
        signaller_add(&signaller, queue->interrupt.fd);
}

void interrupt_raise(struct vhost_queue *queue)
{
    add_interrupt(queue);
    flush();
}

static void update_delay(struct vhost_queue *queue, uint32_t base_us, unsigned count, uint64_t now)
{
    uint64_t elapsed_ns = ticks_to_ns(now - queue->interrupt.window_start);

    queue->interrupt.window_requests += count;
    if (elapsed_ns < WINDOW_NS)
        return;

    double rate = (double)queue->interrupt.window_requests * NS_PER_S / elapsed_ns;
    double excess = rate / MAX(load_relaxed(&queue->interrupt.settings->iops_threshold), 1) - 1;
    double base_ns = (double)base_us * NS_PER_US;
    double delay_ns = MIN(base_ns * MAX(excess, 0), MAX(base_ns, MAX_DELAY_NS));

    queue->interrupt.delay = ticks_from_ns(delay_ns);
    queue->interrupt.not_before = MIN(queue->interrupt.not_before, now + queue->interrupt.delay);
    queue->interrupt.window_start = now;
    queue->interrupt.window_requests = 0;
}

static void on_timer(struct timer *timer)
{
    interrupt_raise(container_of(timer, struct vhost_queue, interrupt.timer));
}

void interrupt_after_publish(struct vhost_queue *queue, unsigned count)
{
    uint32_t base_us = load_relaxed(&queue->interrupt.settings->delay_base_us);
    uint64_t now = reactor_self->now;

    if (unlikely(base_us))
        update_delay(queue, base_us, count, now);
    queue->was_interrupted = ring_call(wants_interrupt, &queue->ring);
    if (!queue->was_interrupted)
        return;
    if (base_us && now < queue->interrupt.not_before) {
        queue->interrupt.timer.fire = on_timer;
        timer_set(&queue->interrupt.timer, queue->interrupt.not_before);
    } else {
        add_interrupt(queue);
    }
}

void interrupt_flush(struct vhost_queue *queue)
{
    if (timer_is_set(&queue->interrupt.timer))
        add_interrupt(queue);
    flush();
}
