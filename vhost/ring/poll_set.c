#include "vhost/ring/poll_set.h"

#include "base/clock.h"

/* A look at a quiet queue takes a few nanoseconds, so reviews take 2% of a reactor or less. */
#define REVIEW_NS (20 * NS_PER_US)
#define REVIEW_NS_A_QUEUE 300
/* A queue that has had no request for this long is quiet. */
#define SWEEP_NS (2 * NS_PER_MS)

void poll_set_init(struct poll_set *poll_set)
{
    static struct vhost_queue *queues[REACTORS_MAX][REACTOR_QUEUES_MAX];

    *poll_set = (struct poll_set){.queues = queues[reactor_self->index],
                                  .review_ticks = ticks_from_ns(REVIEW_NS),
                                  .review_ticks_a_queue = ticks_from_ns(REVIEW_NS_A_QUEUE),
                                  .sweep_ticks = ticks_from_ns(SWEEP_NS)};
}

static void move_to(struct poll_set *poll_set, struct vhost_queue *queue, unsigned place)
{
    struct vhost_queue *other = poll_set->queues[place];

    poll_set->queues[other->place = queue->place] = other;
    poll_set->queues[queue->place = place] = queue;
}

static void set_kicks(struct vhost_queue *queue, bool wanted)
{
    if (queue->wants_kicks == wanted)
        return;
    queue->wants_kicks = wanted;
    ring_call(set_kicks, &queue->ring, wanted);
    if (unlikely(queue->setup.log))
        vhost_queue_log_ring(queue);
}

void poll_set_mark_busy(struct poll_set *poll_set, struct vhost_queue *queue)
{
    if (queue->place >= poll_set->busy_count)
        move_to(poll_set, queue, poll_set->busy_count++);
    queue->was_used = true;
    set_kicks(queue, false);
}

void poll_set_add(struct poll_set *poll_set, struct vhost_queue *queue)
{
    poll_set->queues[queue->place = poll_set->count++] = queue;
    queue->wants_kicks = true;
    poll_set_mark_busy(poll_set, queue);
}

void poll_set_remove(struct poll_set *poll_set, struct vhost_queue *queue)
{
    if (queue->place < poll_set->busy_count)
        move_to(poll_set, queue, --poll_set->busy_count);
    move_to(poll_set, queue, --poll_set->count);
    set_kicks(queue, true); /* whoever serves the ring next may not poll */
}

/* Whether a harvest would do something for the queue. */
static bool has_work(struct vhost_queue *queue)
{
    if (unlikely(queue->needs_attention)) {
        if (queue->deferred)
            return queue->may_retry;
        if (queue->broken || queue->awaits_guest)
            return false;
        if (queue->ring.recovered_count)
            return queue->free_count;
        if (queue->draining || !vhost_queue_wanted(queue))
            return false;
    }
    return queue->free_count && ring_call(has_work, &queue->ring);
}

static void sweep(struct poll_set *poll_set)
{
    for (unsigned i = poll_set->busy_count; i-- > 0;) {
        struct vhost_queue *queue = poll_set->queues[i];

        if (!queue->was_used)
            move_to(poll_set, queue, --poll_set->busy_count);
        queue->was_used = false;
    }
}

void poll_set_review(struct poll_set *poll_set, uint64_t now)
{
    if (now >= poll_set->next_sweep) {
        sweep(poll_set);
        poll_set->next_sweep = now + poll_set->sweep_ticks;
    }
    for (unsigned i = poll_set->busy_count; i < poll_set->count; i++)
        if (has_work(poll_set->queues[i]))
            poll_set_mark_busy(poll_set, poll_set->queues[i]);

    /* With no busy queue, there is nobody to spare. */
    uint64_t quiet_count = poll_set->count - poll_set->busy_count;
    poll_set->next_review =
        poll_set->busy_count
            ? now + MAX(poll_set->review_ticks, quiet_count * poll_set->review_ticks_a_queue)
            : now;
}

bool poll_set_prepare_sleep(struct poll_set *poll_set)
{
    for (unsigned i = 0; i < poll_set->count; i++)
        set_kicks(poll_set->queues[i], true);
    full_barrier(); /* pairs with the driver's, between adding a request and deciding to kick */
    for (unsigned i = 0; i < poll_set->count; i++)
        if (has_work(poll_set->queues[i]) || !poll_set->queues[i]->kicks_watched)
            return false;
    return true;
}

void poll_set_resume(struct poll_set *poll_set)
{
    for (unsigned i = 0; i < poll_set->busy_count; i++)
        set_kicks(poll_set->queues[i], false);
    poll_set->next_review = 0;
}
