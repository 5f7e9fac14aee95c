#include "vhost/session/controller.h"

#include <limits.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/control.h"
#include "base/cpumask.h"
#include "base/lcores.h"
#include "base/log.h"
#include "vhost/ring/life_cycle.h"
#include "vhost/ring/placement.h"
#include "vhost/ring/poller.h"
#include "vhost/session/admission.h"
#include "vhost/session/holder.h"
#include "vhost/session/session.h"
#include "vhost/transport/transport.h"

#define DELAY_BASE_MAX_US 1000000
#define IOPS_THRESHOLD_MIN 100 /* one request in each window of the rate */
#define IOPS_THRESHOLD_DEFAULT 60000

/* QEMU passes the first two on, whether or not they were offered. */
#define RING_FEATURES                                                                              \
    (BIT(VIRTIO_F_VERSION_1) | BIT(VIRTIO_F_ANY_LAYOUT) | BIT(VIRTIO_RING_F_INDIRECT_DESC) |       \
     BIT(VIRTIO_RING_F_EVENT_IDX) | FEATURE_PROTOCOL)

struct vhost_controller_list vhost_controllers = TAILQ_HEAD_INITIALIZER(vhost_controllers);
typeof(vhost_controller_observer) vhost_controller_observer;
static unsigned controller_count;
static void *names, *paths; /* for tsearch(), whose keys are those fields of the controllers */
static char socket_prefix[PATH_MAX + 1];

/* Paths are reported whole, since whoever reads them has another working folder. */
static int set_socket_dir(const char *socket_dir, struct error *error)
{
    char folder[PATH_MAX] = "";
    struct stat status;

    if (stat(socket_dir, &status) < 0)
        return fail(error, last_errno(), "cannot use the socket folder '%s'", socket_dir);
    if (!S_ISDIR(status.st_mode))
        return fail(error, -ENOTDIR, "cannot use the socket folder '%s'", socket_dir);
    if (socket_dir[0] == '/' || !realpath(socket_dir, folder))
        snprintf(folder, sizeof(folder), "%s", socket_dir);
    snprintf(socket_prefix, sizeof(socket_prefix), "%s%s", folder,
             folder[strlen(folder) - 1] == '/' ? "" : "/");
    return 0;
}

int vhost_start(const char *socket_dir, gid_t group, struct error *error)
{
    int rc;

    access_set_default_group(group);
    if ((rc = set_socket_dir(socket_dir, error)) < 0 || (rc = transport_start(error)) < 0)
        return rc;
    mapping_guard_install();
    pollers_start();
    return 0;
}

static int compare_text(const void *a, const void *b)
{
    return strcmp(a, b);
}

static void destroy(struct vhost_controller *controller, enum controller_event event)
{
    if (!controller->delayed)
        transport_close(controller);
    ASSERT(controller->session_count == 0);
    if (vhost_controller_observer)
        vhost_controller_observer(controller, event);
    free(controller->meters);
    TAILQ_REMOVE(&vhost_controllers, controller, link);
    tdelete(controller->name, &names, compare_text);
    tdelete(controller->path, &paths, compare_text);
    controller_count--;
    pthread_mutex_destroy(&controller->lock);
    controller->ops->destroy(controller);
}

void vhost_stop(void)
{
    struct vhost_controller *controller;

    /* Front ends see their sockets close only when their I/O has ended. */
    TAILQ_FOREACH (controller, &vhost_controllers, link) {
        admission_close(controller, true);
        vhost_controller_pause(controller);
        pthread_mutex_unlock(&controller->lock);
    }
    /* Only now, since a LUN's removal can wait for the commands of others who share its disk. */
    while ((controller = TAILQ_FIRST(&vhost_controllers)))
        destroy(controller, CONTROLLER_STOPPED);
    transport_stop();
    pollers_stop();
}

struct vhost_controller *vhost_controller_find(const char *name, struct error *error)
{
    char **node;

    if ((node = tfind(name, &names, compare_text)))
        return container_of(*node, struct vhost_controller, name);
    if ((node = tfind(name, &paths, compare_text)))
        return container_of(*node, struct vhost_controller, path);
    fail_for(error, -ENODEV, "not_found", "controller", name,
             "there is no controller '%.140s'; vhost_get_controllers lists them", name);
    return NULL;
}

void vhost_controller_cpus(const struct vhost_controller *controller, cpu_set_t *cpus)
{
    CPU_ZERO(cpus);
    for (unsigned i = 0; i < reactor_count; i++)
        if (controller->reactor_mask & BIT(i))
            CPU_SET(lcore_of_cpu(reactors[i]->cpu), cpus);
}

static int set_reactors(struct vhost_controller *controller, const char *cpumask,
                        struct error *error)
{
    char text[CPUMASK_TEXT_BYTES];
    cpu_set_t wanted, all;

    controller->reactor_mask = UINT64_MAX;
    controller->has_cpumask = cpumask;
    if (!cpumask)
        return 0;
    int rc = cpumask_parse(cpumask, &wanted, error);
    if (rc < 0)
        return rc;

    vhost_controller_cpus(controller, &all);
    controller->reactor_mask = 0;
    for (int lcore = 0; lcore < CPU_SETSIZE; lcore++) {
        if (!CPU_ISSET(lcore, &wanted))
            continue;

        const struct reactor *reactor = reactor_of_lcore(lcore);
        if (!reactor)
            return fail(error, -EINVAL,
                        "cpumask '%.80s' names a CPU outside the daemon's cpumask, %s", cpumask,
                        cpumask_format(&all, text));
        controller->reactor_mask |= BIT(reactor->index);
    }
    return 0;
}

static unsigned count_vms(const struct bdev_vms *vms)
{
    const struct vhost_controller *controller = container_of(vms, struct vhost_controller, vms);
    pid_t pids[CONTROLLER_SESSIONS_MAX];

    /* In this order, so that one that comes back in between is not missed. */
    return holders_absent(controller->name, pids) ?: admission_count_staying(controller);
}

void vhost_socket_path(const struct vhost_controller_options *options, char *path, size_t size)
{
    const char *given = options->connect_to ?: options->socket;

    snprintf(path, size, "%s%s", given ? "" : socket_prefix, given ?: options->name);
}

static int set_path(struct vhost_controller *controller,
                    const struct vhost_controller_options *options, struct error *error)
{
    const char *given = options->connect_to ?: options->socket;
    char path[sizeof(socket_prefix) + NAME_BYTES];

    if (options->connect_to && options->socket)
        return fail(error, -EINVAL, "give 'socket' or 'connect_to', not both");
    if (given && given[0] != '/')
        return fail(error, -EINVAL, "'%s' must be an absolute path, not '%.200s'",
                    options->socket ? "socket" : "connect_to", given);
    vhost_socket_path(options, path, sizeof(path));
    if (strlen(path) >= sizeof(controller->path))
        return fail(error, -EINVAL,
                    "socket path '%.400s' is too long: it has %zu bytes, and the limit is %zu",
                    path, strlen(given ?: path), sizeof(controller->path) - 1);
    memcpy(controller->path, path, strlen(path) + 1);
    controller->is_client = options->connect_to;
    controller->has_chosen_path = options->socket;

    const struct vhost_controller *other = vhost_controller_find(controller->path, error);
    return other ? fail(error, -EEXIST, "socket '%s' belongs to controller '%s'", controller->path,
                        other->name)
                 : 0;
}

int vhost_controller_refuse_name(const char *name, struct error *error)
{
    return fail_for(error, -EEXIST, "exists", "controller", name,
                    "there is already a controller '%s'; choose another name", name);
}

int vhost_controller_init(struct vhost_controller *controller,
                          const struct vhost_controller_options *options, struct error *error)
{
    const char *name = options->name;
    int rc = name_check("controller", name, error);

    if (rc < 0)
        return rc;
    if (vhost_controller_find(name, error))
        return vhost_controller_refuse_name(name, error);
    if (controller_count == transport_traits.controllers_max)
        return fail(error, -ENOSPC, "cannot add controller '%s': the limit is %u for one daemon",
                    name, transport_traits.controllers_max);

    snprintf(controller->name, sizeof(controller->name), "%s", name);
    if ((rc = set_path(controller, options, error)) < 0 ||
        (rc = holders_check_disk(controller, error)) < 0 ||
        (rc = access_change(&controller->access, options->access, error)) < 0)
        return rc;

    controller->vms.count = count_vms;
    controller->labels = options->labels;
    controller->shared = options->shared;
    controller->is_exclusive &= !options->shared;
    controller->migratable = options->migratable;
    controller->features |= RING_FEATURES | transport_traits.features |
                            (options->packed_ring ? BIT(VIRTIO_F_RING_PACKED) : 0) |
                            (options->migratable ? FEATURE_LOG_ALL : 0);
    controller->without_iommu = options->without_iommu;
    if (options->without_iommu)
        controller->features &= ~BIT(VIRTIO_F_ACCESS_PLATFORM);
    /* QEMU aborts when a back end refuses to log. It has blocked migration, if none was offered. */
    controller->tolerated_features |= FEATURE_LOG_ALL;
    controller->coalescing.iops_threshold = IOPS_THRESHOLD_DEFAULT;
    controller->config_version = 1;
    controller->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    TAILQ_INIT(&controller->sessions);
    TAILQ_INIT(&controller->admitted);
    return set_reactors(controller, options->cpumask, error);
}

int vhost_controller_publish(struct vhost_controller *controller, struct error *error)
{
    controller->meters = must_alloc(reactor_count * sizeof(*controller->meters));

    int rc = controller->delayed ? 0 : transport_open(controller, error);
    if (rc < 0) {
        free(controller->meters);
        return rc;
    }
    if (vhost_controller_observer)
        vhost_controller_observer(controller, CONTROLLER_CREATED);
    TAILQ_INSERT_TAIL(&vhost_controllers, controller, link);
    ASSERT(tsearch(controller->name, &names, compare_text) &&
           tsearch(controller->path, &paths, compare_text));
    controller_count++;
    return 0;
}

int vhost_controller_listen(struct vhost_controller *controller, struct error *error)
{
    int rc = controller->delayed ? transport_open(controller, error) : 0;

    controller->delayed = rc < 0;
    return rc;
}

int vhost_controller_delete(struct vhost_controller *controller, bool force, struct error *error)
{
    pid_t pids[CONTROLLER_SESSIONS_MAX];

    if (!force && holders_absent(controller->name, pids))
        return fail_for(
            error, -EBUSY, "vm_connected", "controller", controller->name,
            "a VM (process %d) has yet to reconnect to controller '%s'; end it, or give "
            "'force'",
            pids[0], controller->name);

    if (force)
        admission_hang_up(controller);

    bool busy = admission_count_staying(controller);
    if (!busy && controller->ops->check_delete &&
        controller->ops->check_delete(controller, error) < 0)
        return error->code;
    if (busy || !admission_close(controller, false))
        return fail_for(error, -EBUSY, "vm_connected", "controller", controller->name,
                        "a VM is connected to controller '%s'; detach its disk first",
                        controller->name);
    {
        CONTROL_UNLOCKED("the state folder");
        holders_forget(controller->name);
    }
    destroy(controller, CONTROLLER_DELETED);
    return 0;
}

int vhost_controller_set_access(struct vhost_controller *controller, struct access_options options,
                                struct error *error)
{
    struct access access = controller->access;
    int rc = access_change(&access, options, error);

    if (rc == 0 && !controller->delayed && !controller->is_client &&
        (rc = access_apply(&access, controller->path, error)) < 0)
        access_apply(&controller->access, controller->path, &(struct error){0});
    if (rc == 0)
        admission_set_access(controller, &access);
    return rc;
}

int vhost_controller_set_coalescing(struct vhost_controller *controller, struct coalescing settings,
                                    struct error *error)
{
    if (settings.delay_base_us > DELAY_BASE_MAX_US)
        return fail(error, -EINVAL, "delay_base_us must be at most %d", DELAY_BASE_MAX_US);
    if (settings.delay_base_us && settings.iops_threshold < IOPS_THRESHOLD_MIN)
        return fail(error, -EINVAL, "iops_threshold must be at least %d", IOPS_THRESHOLD_MIN);
    store_relaxed(&controller->coalescing.iops_threshold, settings.iops_threshold);
    store_relaxed(&controller->coalescing.delay_base_us, settings.delay_base_us);
    return 0;
}

void vhost_controller_pause(struct vhost_controller *controller)
{
    struct vhost_session *session;

    CONTROL_UNLOCKED("a VM's I/O to end");
    pthread_mutex_lock(&controller->lock);
    TAILQ_FOREACH (session, &controller->sessions, link)
        session_stop_queues(session);
}

void vhost_controller_resume(struct vhost_controller *controller)
{
    struct vhost_session *session;

    TAILQ_FOREACH (session, &controller->sessions, link)
        session_start_queues(session);
    pthread_mutex_unlock(&controller->lock);
}

void vhost_controller_poke(struct vhost_controller *controller, unsigned index)
{
    struct vhost_session *session;

    CONTROL_UNLOCKED("a VM's I/O to end");
    pthread_mutex_lock(&controller->lock);
    TAILQ_FOREACH (session, &controller->sessions, link)
        if (index < session->queue_count && session->queues[index].running)
            vhost_queue_poke(session->queues[index].running);
    pthread_mutex_unlock(&controller->lock);
}

void vhost_controller_announce_config(struct vhost_controller *controller)
{
    __atomic_fetch_add(&controller->config_version, 1, __ATOMIC_RELEASE);
    transport_announce(controller);
}
