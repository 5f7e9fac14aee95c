#include "vhost/session/cut_off.h"

#include "vhost/ring/life_cycle.h"
#include "vhost/ring/poller.h"
#include "vhost/session/state.h"

struct question {
    struct vhost_queue *queue;
    bool stuck;
};

static void ask(void *argument)
{
    struct question *question = argument;

    question->stuck = bdev_is_stuck(requests_of(question->queue));
}

static bool is_stuck(const struct vhost_session *session)
{
    struct question question = {0};

    for (unsigned i = 0; i < session->queue_count && !question.stuck; i++)
        if ((question.queue = session->queues[i].running))
            reactor_call(question.queue->reactor, ask, &question);
    return question.stuck;
}

static void begin(void *argument)
{
    struct vhost_queue *queue = argument;

    if (!queue->stopping)
        poller_stop_queue(queue);
    queue->cut_off = true;
}

static void cut(void *queue)
{
    bdev_cut_off(requests_of(queue));
}

static void cut_all(struct vhost_session *session)
{
    struct vhost_queue *queues[VHOST_QUEUES_MAX];
    unsigned count = 0;

    /* All are told before any is cut, so that an abort knows why its wait has ended. */
    for (unsigned i = 0; i < session->queue_count; i++) {
        struct vhost_queue *queue = session->queues[i].running;

        if (queue) {
            reactor_call(queue->reactor, begin, queue);
            queues[count++] = queue;
        }
    }
    /* Again and again: a request may have been held back on its way. */
    for (unsigned stopped = 0; stopped < count;) {
        for (unsigned i = stopped; i < count; i++)
            reactor_call(queues[i]->reactor, cut, queues[i]);
        while (stopped < count && vhost_queue_await_stop(queues[stopped], BDEV_STUCK_CHECK_NS))
            stopped++;
    }
}

bool cut_off_if_stuck(struct vhost_session *session, struct vhost_queue *stopping)
{
    while (!vhost_queue_await_stop(stopping, BDEV_STUCK_CHECK_NS))
        if (is_stuck(session)) {
            cut_all(session);
            return true;
        }
    return false;
}
