#include "vhost/ring/roster.h"

#include "base/clock.h"

/* A look at a quiet queue takes a few nanoseconds, so reviews take 2% of a reactor or less. */
#define REVIEW_NS (20 * NS_PER_US)
#define REVIEW_NS_A_QUEUE 300
/* A queue that has had no request for this long is quiet. */
#define SWEEP_NS (2 * NS_PER_MS)

void roster_init(struct roster *roster)
{
    static struct vhost_queue *queues[REACTORS_MAX][ROSTER_QUEUES_MAX];

    *roster = (struct roster){.queues = queues[reactor_self->index],
                              .review_ticks = ticks_from_ns(REVIEW_NS),
                              .review_ticks_a_queue = ticks_from_ns(REVIEW_NS_A_QUEUE),
                              .sweep_ticks = ticks_from_ns(SWEEP_NS)};
}

static void move_to(struct roster *roster, struct vhost_queue *queue, unsigned place)
{
    struct vhost_queue *other = roster->queues[place];

    roster->queues[other->place = queue->place] = other;
    roster->queues[queue->place = place] = queue;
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

void roster_mark_busy(struct roster *roster, struct vhost_queue *queue)
{
    if (queue->place >= roster->busy_count)
        move_to(roster, queue, roster->busy_count++);
    queue->was_used = true;
    set_kicks(queue, false);
}

void roster_add(struct roster *roster, struct vhost_queue *queue)
{
    roster->queues[queue->place = roster->count++] = queue;
    queue->wants_kicks = true;
    roster_mark_busy(roster, queue);
}

void roster_remove(struct roster *roster, struct vhost_queue *queue)
{
    if (queue->place < roster->busy_count)
        move_to(roster, queue, --roster->busy_count);
    move_to(roster, queue, --roster->count);
    set_kicks(queue, true); /* whoever serves the ring next may not poll */
}

/* Whether a harvest would do something for the queue. */
static bool has_work(struct vhost_queue *queue)
{
    if (unlikely(queue->needs_attention)) {
        if (queue->parked)
            return queue->may_unpark;
        if (queue->broken || queue->awaits_guest)
            return false;
        if (queue->ring.recovered_count)
            return queue->free_count;
        if (queue->draining || !vhost_queue_wanted(queue))
            return false;
    }
    return queue->free_count && ring_call(has_work, &queue->ring);
}

static void sweep(struct roster *roster)
{
    for (unsigned i = roster->busy_count; i-- > 0;) {
        struct vhost_queue *queue = roster->queues[i];

        if (!queue->was_used)
            move_to(roster, queue, --roster->busy_count);
        queue->was_used = false;
    }
}

void roster_review(struct roster *roster, uint64_t now)
{
    if (now >= roster->next_sweep) {
        sweep(roster);
        roster->next_sweep = now + roster->sweep_ticks;
    }
    for (unsigned i = roster->busy_count; i < roster->count; i++)
        if (has_work(roster->queues[i]))
            roster_mark_busy(roster, roster->queues[i]);

    /* With no busy queue, there is nobody to spare. */
    uint64_t quiet_count = roster->count - roster->busy_count;
    roster->next_review = roster->busy_count ? now + MAX(roster->review_ticks,
                                                         quiet_count * roster->review_ticks_a_queue)
                                             : now;
}

bool roster_prepare_sleep(struct roster *roster)
{
    for (unsigned i = 0; i < roster->count; i++)
        set_kicks(roster->queues[i], true);
    full_barrier(); /* pairs with the driver's, between adding a request and deciding to kick */
    for (unsigned i = 0; i < roster->count; i++)
        if (has_work(roster->queues[i]) || !roster->queues[i]->kicks_watched)
            return false;
    return true;
}

void roster_resume(struct roster *roster)
{
    for (unsigned i = 0; i < roster->busy_count; i++)
        set_kicks(roster->queues[i], false);
    roster->next_review = 0;
}
