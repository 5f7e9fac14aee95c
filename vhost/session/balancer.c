#include "vhost/session/balancer.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/control.h"
#include "base/log.h"
#include "vhost/ring/placement.h"
#include "vhost/session/controller.h"

#define LOCK_WAIT_NS NS_PER_S
#define ASKED_DRAIN_NS (2 * NS_PER_S)
/* The guest's new requests wait meanwhile. A queue that takes longer stays where it is. */
#define AUTOMATIC_DRAIN_NS (50 * NS_PER_MS)

struct candidate {
    struct vhost_controller *controller;
    int session_id;
    unsigned index;
};

struct survey {
    unsigned count, capacity;
    struct queue_load *loads;
    struct candidate *candidates;
};

static uint32_t period_ms = BALANCER_PERIOD_DEFAULT_MS;
static pthread_t thread;
static bool running;
static struct reactor_times last_times[REACTORS_MAX];

static int refuse_as_locked(const struct vhost_controller *controller, struct error *error)
{
    return fail(error, -EBUSY, "controller '%s' is waiting for its storage; try again",
                controller->name);
}

static int lock_soon(struct vhost_controller *controller, struct error *error)
{
    struct timespec deadline;

    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += LOCK_WAIT_NS / NS_PER_S;
    if (pthread_mutex_timedlock(&controller->lock, &deadline) == 0)
        return 0;
    return refuse_as_locked(controller, error);
}

static uint64_t requests_of(const struct session_queue *queue)
{
    return queue->earlier_requests + load_relaxed(&queue->running->requests);
}

int balancer_list(struct vhost_controller *controller,
                  void (*report)(const struct queue_report *queue, void *context), void *context,
                  struct error *error)
{
    struct vhost_session *session;

    if (pthread_mutex_trylock(&controller->lock) != 0)
        return refuse_as_locked(controller, error);
    TAILQ_FOREACH (session, &controller->sessions, link)
        for (unsigned i = 0; i < session->queue_count; i++) {
            const struct session_queue *queue = &session->queues[i];

            if (queue->running)
                report(&(struct queue_report){controller, session->id, i, queue->reactor,
                                              requests_of(queue), queue->pinned},
                       context);
        }
    pthread_mutex_unlock(&controller->lock);
    return 0;
}

static int move_in_sessions(struct vhost_controller *controller, unsigned index,
                            struct reactor *reactor, struct error *error)
{
    struct vhost_session *session;
    bool found = false;

    TAILQ_FOREACH (session, &controller->sessions, link) {
        if (index >= session->queue_count || !session->queues[index].running)
            continue;
        if (reactor && !session_move_queue(session, index, reactor, true, ASKED_DRAIN_NS))
            return fail(error, -EBUSY,
                        "queue %u of controller '%s' stays: its storage has not ended its I/O",
                        index, controller->name);
        session->queues[index].pinned = reactor;
        found = true;
    }
    return found ? 0
                 : fail(error, -ENODEV,
                        "controller '%s' is not running a queue %u; vhost_get_queues lists them",
                        controller->name, index);
}

int balancer_move(struct vhost_controller *controller, unsigned index, struct reactor *reactor,
                  struct error *error)
{
    if (reactor && !(controller->reactor_mask & BIT(reactor->index)))
        return fail(error, -EINVAL, "CPU %d is outside the cpumask of controller '%s'",
                    reactor->cpu, controller->name);

    CONTROL_UNLOCKED("a VM's I/O to end");
    int rc = lock_soon(controller, error);
    if (rc < 0)
        return rc;
    rc = move_in_sessions(controller, index, reactor, error);
    pthread_mutex_unlock(&controller->lock);
    return rc;
}

static void survey_session(struct survey *survey, struct vhost_session *session)
{
    uint64_t allowed = vhost_controller_reactors(session->controller);

    for (unsigned i = 0; i < session->queue_count && survey->count < survey->capacity; i++) {
        struct session_queue *queue = &session->queues[i];

        if (!queue->running)
            continue;
        uint64_t requests = requests_of(queue);
        survey->loads[survey->count] =
            (struct queue_load){queue->reactor->index, queue->pinned ? 0 : allowed,
                                requests - queue->surveyed_requests};
        survey->candidates[survey->count++] =
            (struct candidate){session->controller, session->id, i};
        queue->surveyed_requests = requests;
    }
}

/* The session may have changed since the survey, which is harmless. */
static void move_candidate(struct candidate candidate, struct reactor *reactor)
{
    struct vhost_controller *controller = candidate.controller;
    struct vhost_session *session;

    if (control_claim("controller", controller->name, &(struct error){0}) < 0)
        return;

    CONTROL_UNLOCKED("a VM's I/O to end");
    if (pthread_mutex_trylock(&controller->lock) != 0)
        return;
    TAILQ_FOREACH (session, &controller->sessions, link)
        if (session->id == candidate.session_id && session->queues[candidate.index].running &&
            session_move_queue(session, candidate.index, reactor, false, AUTOMATIC_DRAIN_NS))
            log_limited(LOG_LEVEL_INFO, "controller '%s', queue %u has moved to CPU %d",
                        controller->name, candidate.index, reactor->cpu);
    pthread_mutex_unlock(&controller->lock);
}

static void balance(void)
{
    struct vhost_controller *controller;
    struct vhost_session *session;
    struct survey survey = {0};
    double busy[REACTORS_MAX];
    struct queue_move move;

    for (unsigned i = 0; i < reactor_count; i++) {
        struct reactor_times times = reactor_times(reactors[i]);
        double worked = times.busy_ticks - last_times[i].busy_ticks;

        busy[i] = worked / MAX(worked + (int64_t)(times.idle_ticks - last_times[i].idle_ticks), 1);
        last_times[i] = times;
        survey.capacity += placement_queue_count(reactors[i]);
    }
    survey.loads = must_alloc(survey.capacity * sizeof(*survey.loads));
    survey.candidates = must_alloc(survey.capacity * sizeof(*survey.candidates));
    TAILQ_FOREACH (controller, &vhost_controllers, link)
        if (pthread_mutex_trylock(&controller->lock) == 0) {
            TAILQ_FOREACH (session, &controller->sessions, link)
                survey_session(&survey, session);
            pthread_mutex_unlock(&controller->lock);
        }
    if (placement_find_move(busy, reactor_count, survey.loads, survey.count, &move))
        move_candidate(survey.candidates[move.queue], reactors[move.reactor]);
    free(survey.loads);
    free(survey.candidates);
}

static void *balancer_main(void *unused)
{
    uint64_t last = clock_ns();

    control_lock();
    while (running) {
        uint64_t due = period_ms ? last + period_ms * NS_PER_MS : UINT64_MAX;

        if (clock_ns() < due) {
            control_wait_until(due);
        } else {
            struct control_task task;

            control_task_begin(&task, "the balancer");
            balance();
            control_task_end();
            last = clock_ns();
        }
    }
    control_unlock();
    return NULL;
}

void balancer_set_period(uint32_t new_period_ms)
{
    period_ms = new_period_ms;
}

uint32_t balancer_period(void)
{
    return period_ms;
}

void balancer_start(void)
{
    if (reactor_count < 2)
        return;
    running = true;
    if (pthread_create(&thread, NULL, balancer_main, NULL) == 0) {
        pthread_setname_np(thread, "balancer");
    } else {
        running = false;
        log_warning("cannot start the balancer's thread: queues stay where they are");
    }
}

void balancer_stop(void)
{
    control_lock();
    bool was_running = running;
    running = false;
    control_unlock();
    if (was_running)
        pthread_join(thread, NULL);
}
