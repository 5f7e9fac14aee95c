/* Finds a controller a new association, on a path that leads to the same storage. */
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/log.h"
#include "nvme/tcp/fence.h"
#include "nvme/tcp/internal.h"

#define PAUSE_MS 50
/* A target that is starting shows its namespaces one by one. So many time-outs are left to it. */
#define PARTIAL_TIMEOUT_FACTOR 4
/* Those that have gone stay listed, so a target could otherwise fill our memory. */
#define NAMESPACE_CHANGES_MAX 16384

int nvme_tcp_probe_path(const struct nvme_tcp_controller *controller,
                        const struct nvme_tcp_path *path, struct nvme_tcp_waiter waiter,
                        struct nvme_tcp_association **association, struct nvme_survey *survey,
                        struct error *error)
{
    int rc = nvme_tcp_associate(path, &controller->settings.terms, waiter, association, error);

    if (rc < 0)
        return rc;

    struct nvme_identifier source = nvme_tcp_identifier(*association);
    if ((rc = nvme_survey_namespaces(&source, &(*association)->identity, true, survey, error)) <
        0) {
        free(survey->geometries);
        nvme_tcp_dissociate(*association);
    }
    return rc;
}

static bool has_lower_limits(const struct nvme_identity *first, const struct nvme_identity *now)
{
    return now->max_transfer_bytes < MIN(first->max_transfer_bytes, NVME_TCP_TRANSFER_BYTES_MAX) ||
           now->max_zeroes_bytes < MIN(first->max_zeroes_bytes, NVME_TCP_TRANSFER_BYTES_MAX) ||
           now->max_discard_blocks < first->max_discard_blocks;
}

int nvme_tcp_compare(const struct nvme_tcp_controller *controller,
                     const struct nvme_tcp_association *association,
                     const struct nvme_survey *survey, struct error *error)
{
    bool same_serial = strcmp(controller->identity.serial, association->identity.serial) == 0;
    const struct nvme_namespace *ns, *lacking = NULL;
    const char *title = association->path.title;
    bool any_kept = false;

    nvme_foreach_namespace (ns, controller) {
        struct nvme_geometry known = nvme_namespace_geometry(ns);

        if (load_acquire(&ns->gone))
            continue;

        const struct nvme_geometry *now = nvme_survey_find(survey, known.nsid);
        bool is_named = known.eui64 || !is_all_zeros(known.uuid, sizeof(known.uuid));
        if (now && nvme_geometry_continues(&known, now) && (is_named || same_serial))
            any_kept = true;
        else if (now && !is_named && !same_serial)
            return fail(error, -ENODEV,
                        "target %s has another serial number, and namespace %u no identifier",
                        title, known.nsid);
        else
            lacking = ns;
    }
    if (has_lower_limits(&controller->identity, &association->identity))
        return fail(error, -ENOTSUP,
                    "target %s takes smaller commands than when it was attached; attach it anew",
                    title);
    if (!lacking)
        return 0;
    error_format(error, -ENODEV, "target %s %s namespace %u", title,
                 nvme_survey_find(survey, lacking->geometry.nsid)
                     ? "has other storage, or another format, as"
                     : "does not have",
                 lacking->geometry.nsid);
    return any_kept ? 1 : -ENODEV;
}

int nvme_tcp_follow_survey(struct nvme_tcp_controller *controller, const char *title,
                           const struct nvme_survey *survey, struct error *error)
{
    if (controller->namespaces.changes > NAMESPACE_CHANGES_MAX)
        return fail(error, -E2BIG,
                    "the namespaces of target %s have changed more than %d times; attach it anew",
                    title, NAMESPACE_CHANGES_MAX);
    if (nvme_namespaces_update(&controller->namespaces, survey, title))
        controller->changed();
    return 0;
}

/* While there is no association. Returns whether to stop trying. */
static bool keep_deadlines(void *argument)
{
    struct nvme_tcp_controller *controller = argument;
    const struct nvme_tcp_retry_policy *retry = &controller->settings.retry;
    uint64_t away_s = (clock_ns() - controller->lost_ns) / NS_PER_S;
    bool removes = retry->remove_s && away_s >= retry->remove_s;
    bool fails = removes || load_relaxed(&controller->fails_fast) ||
                 (retry->fail_s && away_s >= retry->fail_s);

    if (fails && controller->state == NVME_TCP_RECONNECTING) {
        log_limited(LOG_LEVEL_WARNING, "subsystem %s is away, and its requests wait no longer",
                    controller->settings.terms.subsystem_nqn);
        store_release(&controller->state, NVME_TCP_FAILING);
        nvme_tcp_queues_admit(controller, -ENOTCONN);
    }
    if (removes)
        store_release(&controller->state, NVME_TCP_REMOVED);
    return removes || load_relaxed(&controller->closing);
}

int nvme_tcp_adopt(struct nvme_tcp_controller *controller, struct nvme_tcp_association *association,
                   const struct nvme_survey *survey, struct error *error)
{
    struct nvme_command events = {NVME_SET_FEATURES, .dword10 = NVME_FEATURE_EVENTS,
                                  .dword11 = association->identity.events & NVME_EVENTS_NAMESPACES};
    uint64_t open_ns;
    int rc;

    /* A controller may well have no events. */
    if ((rc = nvme_tcp_check(association, MIN(nvme_tcp_admin(association, events, NULL, 0), 0),
                             "Set Features", error)) < 0 ||
        (rc = nvme_tcp_connect_queues(association, reactor_count, error)) < 0 ||
        (rc = nvme_tcp_fence_cover(association->settle_ms, &open_ns, error)) < 0 ||
        (rc = nvme_tcp_follow_survey(controller, association->path.title, survey, error)) < 0)
        return rc;
    nvme_tcp_await_event(association);
    association->waiter = (struct nvme_tcp_waiter){0};

    pthread_mutex_lock(&controller->lock);
    controller->status.active = association->path;
    controller->status.controller_id = association->controller_id;
    controller->status.settle_ms = association->settle_ms;
    controller->status.depth = association->links[0].depth;
    controller->status.capsule_bytes = association->links[0].capsule_bytes;
    controller->status.failure.code = 0;
    pthread_mutex_unlock(&controller->lock);

    pthread_mutex_lock(&controller->admin_lock);
    controller->association = association;
    pthread_mutex_unlock(&controller->admin_lock);
    store_relaxed(&controller->path_refuses, false);
    controller->partial_since_ns = 0;
    nvme_tcp_queues_start(controller);

    uint64_t now = clock_ns();
    if (now < open_ns) {
        store_relaxed(&controller->open_ticks, clock_ticks() + ticks_from_ns(open_ns - now));
        store_release(&controller->state, NVME_TCP_FENCED);
    }
    nvme_tcp_open_gate(controller);
    return 0;
}

static bool is_time_for_partial(struct nvme_tcp_controller *controller)
{
    controller->partial_since_ns = controller->partial_since_ns ?: clock_ns();
    return clock_ns() - controller->partial_since_ns >=
           PARTIAL_TIMEOUT_FACTOR * NS_PER_MS * controller->settings.terms.keep_alive_ms;
}

static int try_path(struct nvme_tcp_controller *controller, const struct nvme_tcp_path *path,
                    struct error *error)
{
    struct nvme_tcp_association *association;
    struct nvme_survey survey;
    int rc =
        nvme_tcp_probe_path(controller, path, (struct nvme_tcp_waiter){keep_deadlines, controller},
                            &association, &survey, error);

    if (rc < 0)
        return rc;
    rc = nvme_tcp_compare(controller, association, &survey, error);
    if (rc > 0)
        rc = is_time_for_partial(controller) ? 0 : -ENODEV;
    if (rc < 0 || (rc = nvme_tcp_adopt(controller, association, &survey, error)) < 0)
        nvme_tcp_dissociate(association);
    free(survey.geometries);
    return rc;
}

static void end_round(struct nvme_tcp_controller *controller, uint64_t resets)
{
    pthread_mutex_lock(&controller->lock);
    controller->resets_served = resets;
    pthread_cond_broadcast(&controller->round_ended);
    pthread_mutex_unlock(&controller->lock);
}

static void try_each_path(struct nvme_tcp_controller *controller)
{
    struct nvme_tcp_status status;
    struct error error;

    pthread_mutex_lock(&controller->lock);
    uint64_t resets = controller->resets_asked;
    status = controller->status;
    pthread_mutex_unlock(&controller->lock);

    for (unsigned i = 0; i < status.path_count && !keep_deadlines(controller); i++) {
        const struct nvme_tcp_path *path =
            &status.paths[controller->next_path++ % status.path_count];

        if (try_path(controller, path, &error) == 0) {
            counter_add(&controller->reconnections, 1);
            log_input("subsystem %s is connected again, at %s",
                      controller->settings.terms.subsystem_nqn, path->title);
            break;
        }
        if (error.code != -ECANCELED)
            nvme_tcp_note_failure(controller, &error);
    }
    end_round(controller, resets);
}

static void rest(struct nvme_tcp_controller *controller)
{
    uint64_t due = clock_ns() + controller->settings.retry.delay_s * NS_PER_S;

    while (clock_ns() < due && !keep_deadlines(controller) &&
           !nvme_tcp_reset_is_asked(controller)) {
        poll(&(struct pollfd){controller->wake_fd, POLLIN}, 1, PAUSE_MS);
        eventfd_read(controller->wake_fd, &(eventfd_t){0});
    }
}

void nvme_tcp_reconnect(struct nvme_tcp_controller *controller, bool at_once)
{
    for (; !controller->association && !keep_deadlines(controller); at_once = false) {
        if (!at_once)
            rest(controller);
        try_each_path(controller);
    }
    if (controller->state == NVME_TCP_REMOVED) {
        end_round(controller, UINT64_MAX);
        controller->changed();
    }
}
