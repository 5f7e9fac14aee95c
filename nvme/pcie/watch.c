/*
 * The controller's thread, and recovery. A command is given back only when it has completed, or
 * when nvme_halt() has made sure that the drive cannot reach its buffers.
 */
#include "base/clock.h"
#include "base/log.h"
#include "nvme/core/event.h"
#include "nvme/core/status.h"
#include "nvme/pcie/admin.h"

#define PERIOD_MS_MAX 100

struct order {
    struct nvme_queue *queue;
    int refusal;
    bool suspect_all;
    struct nvme_overdue *overdue;
};

static void stop_here(void *argument)
{
    struct order *order = argument;

    nvme_queue_stop(order->queue, order->refusal);
}

static void recall_here(void *argument)
{
    struct order *order = argument;

    nvme_queue_recall(order->queue, order->suspect_all);
}

static void start_here(void *argument)
{
    nvme_queue_start(((struct order *)argument)->queue);
}

static void age_here(void *argument)
{
    struct order *order = argument;

    nvme_queue_age(order->queue, order->overdue);
}

static void on_each_queue(struct nvme_controller *controller, void (*function)(void *),
                          struct order order)
{
    for (unsigned i = 0; i < reactor_count; i++) {
        order.queue = controller->queues[i];
        reactor_call(reactors[i], function, &order);
    }
}

void nvme_start_queues(struct nvme_controller *controller)
{
    on_each_queue(controller, start_here, (struct order){0});
    store_release(&controller->state, NVME_LIVE);
}

static bool take_commands_back(struct nvme_controller *controller, bool suspect_all)
{
    bool was_stuck = controller->state == NVME_STUCK;

    if (!was_stuck)
        store_release(&controller->state, NVME_RESETTING);
    on_each_queue(controller, stop_here, (struct order){.refusal = -EAGAIN});
    if (nvme_halt(controller)) {
        on_each_queue(controller, recall_here, (struct order){.suspect_all = suspect_all});
        return true;
    }
    if (!was_stuck)
        log_error("drive %s can be neither stopped nor cut off; its requests wait until it can",
                  controller->device->address);
    store_release(&controller->state, NVME_STUCK);
    return false;
}

static void give_up(struct nvme_controller *controller, enum nvme_state state)
{
    on_each_queue(controller, stop_here, (struct order){.refusal = -ENODEV});
    store_release(&controller->state, state);
    if (controller->changed)
        controller->changed();
}

void nvme_fail(struct nvme_controller *controller, const struct error *cause)
{
    nvme_halt(controller);
    controller->failure = *cause;
    log_error("%s; its requests fail until bdev_nvme_reset_controller succeeds", cause->text);
    give_up(controller, NVME_FAILED);
}

/* A later flush would vouch for what was lost. With a reset the operator has `accepted` that. */
static int revive(struct nvme_controller *controller, bool accepted, struct error *error)
{
    struct nvme_cache_history before = controller->cache;
    int rc = accepted ? 0 : nvme_cache_check(controller, before, error);

    if (rc < 0 || (rc = nvme_bring_up(controller, error)) < 0 ||
        (rc = nvme_cache_count(controller, error)) < 0)
        return rc;
    return accepted ? 0 : nvme_cache_check(controller, before, error);
}

int nvme_recover(struct nvme_controller *controller, const char *cause, bool suspect_all,
                 struct error *error)
{
    const char *name = controller->device->address;
    bool had_failed = controller->state == NVME_FAILED;

    if (controller->state != NVME_STUCK) {
        log_warning("resetting drive %s: %s", name, cause);
        counter_add(&controller->resets, 1);
    }
    if (!take_commands_back(controller, suspect_all))
        return fail(error, -EIO, "drive %s does not stop", name);

    int rc = revive(controller, had_failed, error);
    if (rc < 0 && had_failed && nvme_halt(controller)) {
        nvme_reset_function(controller);
        rc = revive(controller, true, error);
    }
    if (rc < 0) {
        nvme_fail(controller, error);
        return rc;
    }
    store_relaxed(&controller->cache.in_doubt, false);
    nvme_start_queues(controller);
    log_info("drive %s is back", name);
    if (controller->changed)
        controller->changed();
    return 0;
}

/* Returns why a reset is needed, or NULL. */
static const char *chase_overdue(struct nvme_controller *controller, unsigned index,
                                 uint32_t elapsed_ms)
{
    struct nvme_overdue overdue = {elapsed_ms, load_relaxed(&nvme_timeouts.io_ms)};
    struct nvme_queue *queue = controller->queues[index];

    /* An idle reactor is left asleep. */
    if (!load_relaxed(&queue->in_flight))
        return NULL;
    reactor_call(reactors[index], age_here, &(struct order){queue, .overdue = &overdue});
    counter_add(&controller->timeouts, overdue.count);
    if (overdue.hopeless)
        return "a command has outlasted its abort";
    if (!overdue.count)
        return NULL;
    if (load_relaxed(&nvme_timeouts.skip_abort))
        return "a command has timed out";

    log_limited(LOG_LEVEL_WARNING, "drive %s: aborting %u commands that got no answer in %u ms",
                controller->device->address, overdue.count, overdue.timeout_ms);
    /* One deadline for all, so that slow aborts cannot put a reset off for long. */
    uint64_t start = clock_ns();
    for (unsigned i = 0; i < overdue.count; i++) {
        struct nvme_command command = {NVME_ABORT, .dword10 = overdue.ids[i] << 16 | queue->id};
        uint64_t spent_ms = (clock_ns() - start) / NS_PER_MS;

        counter_add(&controller->aborts, 1);
        if (spent_ms >= overdue.timeout_ms ||
            nvme_admin_within(controller, command, overdue.timeout_ms - spent_ms) < 0)
            return "an abort got no answer in time";
    }
    return NULL;
}

/* Returns why a reset is needed, or NULL. */
static const char *take_event(struct nvme_controller *controller)
{
    const char *name = controller->device->address;
    uint8_t page[NVME_PAGE] = {0};
    struct error error;

    nvme_queue_reap(controller->admin);
    struct nvme_reply event = controller->event;
    controller->event.ended = false;
    /* A drive that refuses the request would refuse the next one too. */
    if (!event.ended || event.status)
        return NULL;
    if (nvme_event_is_fatal(event.result))
        return "it reports a persistent internal error";

    unsigned log = nvme_event_log(event.result);
    nvme_admin_read_log(controller, log, page, nvme_event_log_bytes(log));
    nvme_admin_await_event(controller);
    if (log == NVME_LOG_HEALTH) {
        log_limited(LOG_LEVEL_WARNING, "drive %s warns about its health: critical_warning is %#x",
                    name, page[0]);
    } else if (log != NVME_LOG_CHANGED_NAMESPACES) {
        log_limited(LOG_LEVEL_WARNING, "drive %s reports event %#08x", name, event.result);
    } else if (nvme_scan_namespaces(controller, &error) < 0) {
        log_error("%s", error.text);
        return "its namespaces have changed, and cannot be read";
    }
    return NULL;
}

/* Returns why a reset is needed, or NULL. */
static const char *inspect(struct nvme_controller *controller, uint32_t elapsed_ms)
{
    const char *cause = take_event(controller);

    for (unsigned i = 0; !cause && i < reactor_count; i++)
        cause = chase_overdue(controller, i, elapsed_ms);
    return cause ?: controller->admin_lost ? "an admin command got no answer" : NULL;
}

/* Faults that any command in flight may have caused. */
static const char *find_fault(struct nvme_controller *controller, uint32_t status)
{
    if ((status & (NVME_CSTS_FATAL | NVME_CSTS_READY)) != NVME_CSTS_READY)
        store_relaxed(&controller->cache.in_doubt, true);
    if (status & NVME_CSTS_FATAL)
        return "it reports a fatal status";
    if (!(status & NVME_CSTS_READY))
        return "it has stopped by itself";
    for (unsigned i = 0; i < reactor_count; i++)
        if (load_relaxed(&controller->queues[i]->confused))
            return "it has completed a command that was not in flight";
    return NULL;
}

static void let_go(struct nvme_controller *controller, bool present)
{
    if (present && controller->state == NVME_LIVE) {
        on_each_queue(controller, stop_here, (struct order){.refusal = -EAGAIN});
        nvme_shut_down(controller);
    }
    if (!take_commands_back(controller, false))
        return;
    log_error("drive %s %s", controller->device->address,
              present ? "is wanted back by the kernel" : "has been removed");
    give_up(controller, NVME_REMOVED);
}

static void look(struct nvme_controller *controller, uint32_t elapsed_ms, bool recalled)
{
    uint32_t status = nvme_read(controller, NVME_CSTS);
    const char *cause;
    struct error error;

    if (recalled || status == NVME_ABSENT)
        let_go(controller, status != NVME_ABSENT);
    else if (controller->state == NVME_STUCK)
        nvme_recover(controller, NULL, false, &error);
    else if (controller->state != NVME_LIVE)
        return;
    else if ((cause = find_fault(controller, status)))
        nvme_recover(controller, cause, true, &error);
    else if ((cause = inspect(controller, elapsed_ms)))
        nvme_recover(controller, cause, false, &error);
}

void *nvme_watch(void *argument)
{
    struct nvme_controller *controller = argument;
    bool recalled = false;

    /* Time is counted in periods, so a pause of the whole process makes no command overdue. */
    while (load_relaxed(&controller->state) != NVME_REMOVED) {
        uint32_t period_ms = MIN(load_relaxed(&nvme_timeouts.io_ms) / 4 + 1, PERIOD_MS_MAX);

        if (event_wait_for(&controller->closing, period_ms * NS_PER_MS))
            break;
        pthread_mutex_lock(&controller->lock);
        recalled |= controller->device->ops->is_recalled(controller->device);
        look(controller, period_ms, recalled);
        pthread_mutex_unlock(&controller->lock);
    }
    return NULL;
}
