/* Methods about which reactor serves which queue. */
#include "base/clock.h"
#include "base/lcores.h"
#include "target/methods/kinds.h"
#include "target/rpc/wait.h"
#include "vhost/session/balancer.h"

/** @section Limits and placement (density.md) */

#define PERIOD_MIN_MS 10
#define LOCKED_TIMEOUT_NS (500 * NS_PER_MS)
#define LOCKED_POLL_NS NS_PER_MS

static void append_queue(const struct queue_report *queue, void *list)
{
    json_array_append_new(list, json_pack("{ss si si si sI sb}", "ctrlr", queue->controller->name,
                                          "vid", queue->session_id, "queue", queue->index, "lcore",
                                          lcore_of_cpu(queue->reactor->cpu), "requests",
                                          (json_int_t)queue->requests, "pinned", queue->pinned));
}

/* One that stays locked is stopping its queues. A list of all leaves it out, if it `may_skip`. */
static json_t *list_queues(const char *name, bool may_skip, struct error *error)
{
    struct vhost_controller *only = NULL, *controller;

    if (name && !(only = vhost_controller_find(name, error)))
        return NULL;

    json_t *list = json_array();
    TAILQ_FOREACH (controller, &vhost_controllers, link)
        if ((!only || only == controller) &&
            balancer_list(controller, append_queue, list, error) < 0 && (only || !may_skip)) {
            json_decref(list);
            return NULL;
        }
    return list;
}

/**
 * List the running queues of all controllers, or of one.
 *
 * @returns list[Queue]: a list: ctrlr, vid, queue, lcore, requests, pinned
 * @python ctrlr
 */
RPC_METHOD(vhost_get_queues)
{
    uint64_t deadline = clock_ns() + LOCKED_TIMEOUT_NS;
    const char *name = NULL;
    json_t *list;

    if (!rpc_parse(params, error, OPTIONAL("ctrlr", &name)))
        return NULL;
    while (!(list = list_queues(name, false, error)) && error->code == -EBUSY)
        if (!rpc_wait_for_change(MIN(deadline, clock_ns() + LOCKED_POLL_NS)) &&
            (clock_ns() >= deadline || rpc_waits_have_ended()))
            return list_queues(name, true, error);
    return list;
}

/**
 * Move a running queue and pin it there. With no `lcore`, only unpin it.
 *
 * @returns None: true; -16 when its I/O does not end within 2 s
 * @python ctrlr, queue, lcore
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, vhost_move_queue)
{
    struct vhost_controller *controller;
    struct reactor *reactor;
    uint64_t cpu = UINT64_MAX;
    const char *name;
    uint32_t index;

    if (!rpc_parse(params, error, REQUIRED("ctrlr", &name), REQUIRED("queue", &index),
                   OPTIONAL("lcore", &cpu)) ||
        !(controller = vhost_controller_find(name, error)))
        return NULL;
    reactor = reactor_of_lcore(cpu);
    if (!reactor && cpu != UINT64_MAX)
        return rpc_true_unless(
            fail(error, -EINVAL,
                 "no reactor runs on 'lcore' %lu; framework_get_reactors lists them", cpu));
    return rpc_true_unless(balancer_move(controller, index, reactor, error));
}

/**
 * Set how often a queue may be moved off a busy reactor. 0 turns that off.
 *
 * @param period_ms: At least 10, or 0
 */
RPC_METHOD(vhost_set_balancer)
{
    uint32_t period_ms;

    if (!rpc_parse(params, error, REQUIRED("period_ms", &period_ms)))
        return NULL;
    if (period_ms && period_ms < PERIOD_MIN_MS)
        return rpc_true_unless(
            fail(error, -EINVAL, "'period_ms' must be at least %d, or 0 for off", PERIOD_MIN_MS));
    balancer_set_period(period_ms);
    return json_true();
}

static json_t *describe_balancer(void)
{
    return json_pack("{sI}", "period_ms", (json_int_t)balancer_period());
}

/**
 * Read the balancer's setting.
 *
 * @returns Balancer: period_ms
 */
RPC_METHOD(vhost_get_balancer)
{
    return rpc_parse(params, error) ? describe_balancer() : NULL;
}

void save_balancer(json_t *calls)
{
    if (balancer_period() != BALANCER_PERIOD_DEFAULT_MS)
        save_call(calls, "vhost_set_balancer", describe_balancer());
}
