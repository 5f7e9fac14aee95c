/* A controller's thread: it maintains the association until that ends, and then finds the next. */
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/log.h"
#include "nvme/core/event.h"
#include "nvme/core/timeouts.h"
#include "nvme/tcp/controller.h"
#include "nvme/tcp/internal.h"

#define PERIOD_MS_MAX 250
/* How long commands may take to end, on the connections that a faulty association has left. */
#define DRAIN_MS 250

void nvme_tcp_note_failure(struct nvme_tcp_controller *controller, const struct error *failure)
{
    pthread_mutex_lock(&controller->lock);
    bool is_news = !controller->status.failure.code ||
                   strcmp(controller->status.failure.text, failure->text) != 0;
    controller->status.failure = *failure;
    pthread_mutex_unlock(&controller->lock);
    if (is_news)
        log_input("subsystem %s: %s", controller->settings.terms.subsystem_nqn, failure->text);
}

bool nvme_tcp_reset_is_asked(struct nvme_tcp_controller *controller)
{
    pthread_mutex_lock(&controller->lock);
    bool is_asked = controller->resets_asked > controller->resets_served;
    pthread_mutex_unlock(&controller->lock);
    return is_asked;
}

void nvme_tcp_open_gate(struct nvme_tcp_controller *controller)
{
    if (controller->state == NVME_TCP_LIVE || clock_ticks() < controller->open_ticks)
        return;
    nvme_tcp_queues_admit(controller, 0);
    store_release(&controller->state, NVME_TCP_LIVE);
}

static int take_event(struct nvme_tcp_controller *controller, struct error *error)
{
    struct nvme_tcp_association *association = controller->association;
    struct nvme_identifier source = nvme_tcp_identifier(association);
    uint32_t result = association->event.outcome.result;
    uint8_t log = nvme_event_log(result), page[NVME_PAGE];
    struct nvme_survey survey;

    /* A controller that refuses the request would refuse the next one too. */
    if (association->event.awaited || association->event.outcome.status)
        return 0;
    if (nvme_event_is_fatal(result))
        return fail(error, -EIO, "target %s reports a persistent internal error", source.name);
    nvme_tcp_begin_steps(association);
    nvme_tcp_read_log(association, log, NVME_ALL_NAMESPACES, 0, page, nvme_event_log_bytes(log));
    nvme_tcp_await_event(association);
    if (log != NVME_LOG_CHANGED_NAMESPACES) {
        log_input("target %s reports event %#08x", source.name, result);
        return 0;
    }

    int rc = nvme_survey_namespaces(&source, &association->identity, true, &survey, error)
                 ?: nvme_tcp_follow_survey(controller, source.name, &survey, error);
    free(survey.geometries);
    return rc;
}

/* Fails if the association has to end. `hung_up` says that a connection has been closed. */
static int inspect(struct nvme_tcp_controller *controller, bool hung_up, struct error *error)
{
    struct nvme_tcp_association *association = controller->association;

    pthread_mutex_lock(&controller->admin_lock);
    int rc = take_event(controller, error);
    const char *cause = nvme_tcp_maintain(association);
    pthread_mutex_unlock(&controller->admin_lock);

    for (unsigned i = 0; i < reactor_count; i++)
        cause = load_acquire(&controller->queues[i]->failure) ?: cause;
    if (!cause && hung_up)
        cause = "the target closed the connection";
    if (!cause && load_relaxed(&controller->path_refuses))
        cause = "the target does not serve a namespace on this path";
    return cause ? fail(error, -ECONNRESET, "lost target %s: %s", association->path.title, cause)
                 : rc;
}

/* A reactor looks at its socket only while it awaits an answer. Returns whether one is closed. */
static bool await_news(struct nvme_tcp_controller *controller, uint32_t timeout_ms)
{
    const struct nvme_tcp_association *association = controller->association;
    struct pollfd watched[REACTORS_MAX + 2] = {{controller->wake_fd, POLLIN},
                                               {association->admin_fd, POLLIN}};
    bool hung_up = false;

    for (unsigned i = 0; i < reactor_count; i++)
        watched[2 + i] = (struct pollfd){association->links[i].fd, POLLRDHUP};
    poll(watched, 2 + reactor_count, timeout_ms);
    if (watched[0].revents)
        eventfd_read(controller->wake_fd, &(eventfd_t){0});
    for (unsigned i = 0; i < reactor_count; i++)
        hung_up |= watched[2 + i].revents != 0;
    return hung_up;
}

/* Where the association's path is in the list, or -1 if it has been dropped. */
static int path_index(struct nvme_tcp_controller *controller)
{
    pthread_mutex_lock(&controller->lock);
    int index = nvme_tcp_status_find(&controller->status, &controller->association->path);
    pthread_mutex_unlock(&controller->lock);
    return index;
}

/* Returns 0 when the association is to end though it works. */
static int maintain_until_end(struct nvme_tcp_controller *controller, struct error *error)
{
    uint64_t aged_ns = clock_ns();
    bool hung_up = false;
    int rc;

    while ((rc = inspect(controller, hung_up, error)) == 0 && path_index(controller) >= 0 &&
           !nvme_tcp_reset_is_asked(controller) && !load_relaxed(&controller->closing)) {
        uint32_t period_ms = MIN(
            MIN(load_relaxed(&nvme_timeouts.io_ms), controller->settings.terms.keep_alive_ms) / 8 +
                1,
            PERIOD_MS_MAX);

        nvme_tcp_open_gate(controller);
        /* Time is counted in periods, so a pause of the whole process makes no command overdue. */
        if (clock_ns() - aged_ns >= period_ms * NS_PER_MS) {
            aged_ns = clock_ns();
            nvme_tcp_queues_age(controller, period_ms);
        }
        /* An event that has come already would wake nobody. */
        pthread_mutex_lock(&controller->admin_lock);
        const struct nvme_tcp_reply *event = &controller->association->event;
        period_ms = event->awaited || event->outcome.status ? period_ms : 1;
        pthread_mutex_unlock(&controller->admin_lock);
        hung_up = await_news(controller, period_ms);
    }
    return rc;
}

/* Each write that ends now is one less in doubt. */
static void drain(struct nvme_tcp_controller *controller, uint32_t timeout_ms)
{
    uint64_t deadline = clock_ns() + timeout_ms * NS_PER_MS;

    store_release(&controller->state, NVME_TCP_RECONNECTING);
    nvme_tcp_queues_admit(controller, -EAGAIN);
    for (unsigned i = 0; i < reactor_count; i++)
        while (load_relaxed(&controller->queues[i]->in_flight) &&
               !load_relaxed(&controller->queues[i]->failure) && clock_ns() < deadline)
            poll(NULL, 0, 1);
}

void *nvme_tcp_watch(void *argument)
{
    struct nvme_tcp_controller *controller = argument;
    uint32_t timeout_ms = controller->settings.terms.keep_alive_ms;
    unsigned fruitless = 0; /* associations in a row */
    struct error error;

    while (controller->association) {
        uint64_t start = clock_ns();
        bool is_fault = maintain_until_end(controller, &error) < 0;
        bool is_refused = load_relaxed(&controller->path_refuses);

        if (load_relaxed(&controller->closing))
            break;
        if (is_fault)
            nvme_tcp_note_failure(controller, &error);
        controller->next_path = MAX(path_index(controller) + is_fault, 0);
        drain(controller, is_fault && !is_refused ? DRAIN_MS : timeout_ms / 2);

        /* A target that takes each connection only to drop it is as good as away. */
        bool has_served = nvme_tcp_queues_stop(controller) && !is_refused;
        if (has_served || !is_fault || !controller->lost_ns ||
            clock_ns() - start > timeout_ms * NS_PER_MS) {
            controller->lost_ns = clock_ns();
            fruitless = 0;
        }

        struct nvme_tcp_status status;
        nvme_tcp_controller_status(controller, &status);
        nvme_tcp_reconnect(controller, !fruitless || fruitless % status.path_count);
        fruitless++;
    }
    return NULL;
}
