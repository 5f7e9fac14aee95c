/* What others ask of a controller. */
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "nvme/tcp/controller.h"
#include "nvme/tcp/internal.h"

const char *nvme_tcp_state_name(enum nvme_tcp_state state)
{
    static const char *const names[] = {"enabled", "fenced", "reconnecting", "failed", "removed"};

    return names[state];
}

static void destroy(struct nvme_tcp_controller *controller)
{
    if (controller->association)
        nvme_tcp_queues_stop(controller);
    for (unsigned i = 0; i < reactor_count; i++)
        nvme_tcp_queue_free(controller->queues[i]);
    nvme_namespaces_free(&controller->namespaces);
    close_fd(&controller->wake_fd);
    pthread_cond_destroy(&controller->round_ended);
    pthread_mutex_destroy(&controller->admin_lock);
    pthread_mutex_destroy(&controller->lock);
    free(controller);
}

static int connect_first(struct nvme_tcp_controller *controller,
                         const struct nvme_tcp_opening *opening, const struct nvme_tcp_path *path,
                         struct error *error)
{
    struct nvme_tcp_association *association;
    struct nvme_survey survey;
    int rc = nvme_tcp_probe_path(controller, path, opening->waiter, &association, &survey, error);

    if (rc < 0)
        return rc;
    controller->identity = association->identity;
    if ((rc = opening->check(opening->waiter.context, &association->identity, &survey, error)) <
            0 ||
        (rc = nvme_tcp_adopt(controller, association, &survey, error)) < 0)
        nvme_tcp_dissociate(association);
    free(survey.geometries);
    return rc;
}

static int start(struct nvme_tcp_controller *controller, const struct nvme_tcp_opening *opening,
                 struct error *error)
{
    const struct nvme_tcp_terms *terms = &opening->settings.terms;
    int rc = -ENODEV;

    if ((controller->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return fail(error, last_errno(), "cannot make a descriptor for an NVMe/TCP controller");
    for (unsigned i = 0; i < reactor_count; i++)
        if (!(controller->queues[i] = nvme_tcp_queue_new(terms->data_digest, opening->done)))
            return fail(error, -ENOMEM, "no memory is left for an NVMe/TCP controller");
    for (unsigned i = 0; rc < 0 && i < opening->path_count; i++)
        rc = connect_first(controller, opening, &opening->paths[i], error);
    if (rc < 0)
        return rc;
    if ((rc = -pthread_create(&controller->thread, NULL, nvme_tcp_watch, controller)) < 0)
        return fail(error, rc, "cannot start a thread for subsystem %s", terms->subsystem_nqn);
    pthread_setname_np(controller->thread, "nvme-tcp");
    return 0;
}

int nvme_tcp_controller_open(const struct nvme_tcp_opening *opening,
                             struct nvme_tcp_controller **opened, struct error *error)
{
    struct nvme_tcp_controller *controller = must_alloc(sizeof(*controller));

    ASSERT(opening->path_count >= 1 && opening->path_count <= NVME_TCP_PATHS_MAX);
    controller->settings = opening->settings;
    controller->changed = opening->changed;
    controller->state = NVME_TCP_RECONNECTING;
    controller->status.path_count = opening->path_count;
    memcpy(controller->status.paths, opening->paths, opening->path_count * sizeof(*opening->paths));
    pthread_mutex_init(&controller->lock, NULL);
    pthread_mutex_init(&controller->admin_lock, NULL);
    pthread_cond_init(&controller->round_ended, NULL);

    int rc = start(controller, opening, error);
    if (rc < 0)
        destroy(controller);
    else
        *opened = controller;
    return rc;
}

void nvme_tcp_controller_wake(struct nvme_tcp_controller *controller)
{
    eventfd_write(controller->wake_fd, 1);
}

void nvme_tcp_controller_leave_path(struct nvme_tcp_controller *controller)
{
    controller->queues[reactor_self->index]->limit = 0;
    store_relaxed(&controller->path_refuses, true);
    nvme_tcp_controller_wake(controller);
}

void nvme_tcp_controller_fail_fast(struct nvme_tcp_controller *controller)
{
    store_relaxed(&controller->fails_fast, true);
    nvme_tcp_controller_wake(controller);
}

void nvme_tcp_controller_close(struct nvme_tcp_controller *controller)
{
    store_relaxed(&controller->closing, true);
    nvme_tcp_controller_wake(controller);
    pthread_join(controller->thread, NULL);
    if (controller->association)
        nvme_tcp_shut_down(controller->association);
    destroy(controller);
}

void nvme_tcp_controller_status(struct nvme_tcp_controller *controller,
                                struct nvme_tcp_status *status)
{
    pthread_mutex_lock(&controller->lock);
    *status = controller->status;
    pthread_mutex_unlock(&controller->lock);
}

int nvme_tcp_status_find(const struct nvme_tcp_status *status, const struct nvme_tcp_path *path)
{
    for (unsigned i = 0; i < status->path_count; i++)
        if (nvme_tcp_path_equals(&status->paths[i], path))
            return i;
    return -1;
}

int nvme_tcp_controller_add_path(struct nvme_tcp_controller *controller,
                                 const struct nvme_tcp_path *path, struct nvme_tcp_waiter waiter,
                                 struct error *error)
{
    struct nvme_tcp_association *association;
    struct nvme_survey survey;
    int rc = nvme_tcp_probe_path(controller, path, waiter, &association, &survey, error);

    if (rc < 0)
        return rc;
    rc = nvme_tcp_compare(controller, association, &survey, error) ? error->code : 0;
    free(survey.geometries);
    nvme_tcp_shut_down(association);
    nvme_tcp_dissociate(association);
    if (rc < 0)
        return rc;
    pthread_mutex_lock(&controller->lock);
    ASSERT(controller->status.path_count < NVME_TCP_PATHS_MAX);
    controller->status.paths[controller->status.path_count++] = *path;
    pthread_mutex_unlock(&controller->lock);
    return 0;
}

void nvme_tcp_controller_drop_path(struct nvme_tcp_controller *controller, unsigned index)
{
    struct nvme_tcp_status *status = &controller->status;

    pthread_mutex_lock(&controller->lock);
    ASSERT(status->path_count > 1 && index < status->path_count);
    status->path_count--;
    memmove(&status->paths[index], &status->paths[index + 1],
            (status->path_count - index) * sizeof(*status->paths));
    pthread_mutex_unlock(&controller->lock);
    nvme_tcp_controller_wake(controller);
}

/* The wait needs no deadline: each step of a round has one. */
int nvme_tcp_controller_reset(struct nvme_tcp_controller *controller, struct error *error)
{
    pthread_mutex_lock(&controller->lock);
    uint64_t mine = ++controller->resets_asked;
    nvme_tcp_controller_wake(controller);
    while (controller->resets_served < mine)
        pthread_cond_wait(&controller->round_ended, &controller->lock);
    *error = controller->status.failure;
    pthread_mutex_unlock(&controller->lock);
    return error->code;
}

int nvme_tcp_controller_health(struct nvme_tcp_controller *controller, union nvme_health *health,
                               struct error *error)
{
    int rc;

    pthread_mutex_lock(&controller->admin_lock);
    struct nvme_tcp_association *association = controller->association;
    if (association) {
        nvme_tcp_begin_steps(association);
        rc = nvme_tcp_check(association,
                            nvme_tcp_read_log(association, NVME_LOG_HEALTH, NVME_ALL_NAMESPACES, 0,
                                              health, sizeof(*health)),
                            "reading the health log", error);
    } else {
        rc = fail(error, -ENOTCONN, "subsystem %s is not connected",
                  controller->settings.terms.subsystem_nqn);
    }
    pthread_mutex_unlock(&controller->admin_lock);
    return rc;
}
