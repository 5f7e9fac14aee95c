#include "vhost/cut_off.h"

#include "base/log.h"

struct question {
    struct vhost_queue *queue;
    bool stuck;
};

static void ask(void *argument)
{
    struct question *question = argument;

    question->stuck = bdev_remote_is_stuck(requests_of(question->queue));
}

bool cut_off_is_due(struct vhost_queue *queue)
{
    struct question question = {queue};

    reactor_call(queue->reactor, ask, &question);
    return question.stuck;
}

static void withhold(void *argument)
{
    struct vhost_queue *queue = argument;

    queue->withholds = true;
}

void cut_off_begin(struct vhost_queue *queue)
{
    reactor_call(queue->reactor, withhold, queue);
}

static void cut(void *queue)
{
    bdev_remote_cut_off(requests_of(queue));
}

void cut_off_requests(struct vhost_queue *queue)
{
    reactor_call(queue->reactor, cut, queue);
}

void cut_off_finish(struct vhost_queue *queue)
{
    struct ring_setup setup = queue->setup.ring;
    struct error error;
    struct ring ring;

    if (!queue->withholds || queue->broken)
        return;
    /* The record lists what was taken and not answered, just as after a crash. */
    setup.record = setup.record ?: queue->ring.own_record;
    setup.reseed = false;
    if (ring_open(&ring, &setup, &error) < 0) {
        vhost_queue_break(queue, error.text);
        return;
    }
    if (ring.recovered_count)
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
        dirty_log_mark(queue->setup.log, queue->memory, ring.split.available->ring,
                       ring.size * sizeof(ring.split.available->ring[0]));
}
