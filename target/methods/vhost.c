/* Methods about controllers of any kind. */
#include <string.h>

#include "base/cpumask.h"
#include "target/methods/vhost_create.h"
#include "target/objects/save.h"
#include "target/usage/usage.h"
#include "vhost/session/admission.h"
#include "vhost/session/holder.h"

/** @section Controllers (rpc.md#controllers) */

static struct controller_kind *kinds;

void controller_kind_register(struct controller_kind *kind)
{
    kind->next = kinds;
    kinds = kind;
}

static const struct controller_kind *kind_of(const struct vhost_controller *controller)
{
    const struct controller_kind *kind = kinds;

    while (kind && kind->ops != controller->ops)
        kind = kind->next;
    ASSERT(kind);
    return kind;
}

static json_t *cpumask_of(const struct vhost_controller *controller)
{
    char text[CPUMASK_TEXT_BYTES];
    cpu_set_t cpus;

    vhost_controller_cpus(controller, &cpus);
    return json_string(cpumask_format(&cpus, text));
}

static const char *given(const char *text)
{
    return text[0] ? text : NULL;
}

static json_t *describe_access(const struct vhost_controller *controller, const char *format)
{
    const struct access *access = &controller->access;

    return json_pack(format, "owner", given(access->owner), "group", given(access->group), "mode",
                     given(access->mode));
}

json_t *controller_params(const struct vhost_controller *controller)
{
    json_t *params = json_pack("{ss}", "ctrlr", controller->name);

    if (controller->has_cpumask)
        json_object_set_new(params, "cpumask", cpumask_of(controller));
    if (controller->features & BIT(VIRTIO_F_RING_PACKED))
        json_object_set_new(params, "packed_ring", json_true());
    if (controller->without_iommu)
        json_object_set_new(params, "without_iommu", json_true());
    if (controller->shared)
        json_object_set_new(params, "shared", json_true());
    if (controller->migratable)
        json_object_set_new(params, "migratable", json_true());
    if (controller->is_client)
        json_object_set_new(params, "connect_to", json_string(controller->path));
    if (controller->has_chosen_path)
        json_object_set_new(params, "socket", json_string(controller->path));
    if (controller->labels.text[0])
        json_object_set_new(params, "labels", labels_to_json(&controller->labels));
    json_object_update_new(params, describe_access(controller, "{ss* ss* ss*}"));
    return params;
}

static void save(const struct vhost_controller *controller, json_t *calls)
{
    const struct coalescing *coalescing = &controller->coalescing;
    size_t before = json_array_size(calls);

    kind_of(controller)->save(controller, calls);
    if (json_array_size(calls) > before && coalescing->delay_base_us)
        save_call(calls, "vhost_controller_set_coalescing",
                  json_pack("{ss sI sI}", "ctrlr", controller->name, "delay_base_us",
                            (json_int_t)coalescing->delay_base_us, "iops_threshold",
                            (json_int_t)coalescing->iops_threshold));
}

void save_controller_named(const char *name, json_t *calls)
{
    const struct vhost_controller *controller = vhost_controller_find(name, &(struct error){0});

    if (controller && strcmp(controller->name, name) == 0)
        save(controller, calls);
}

void save_controllers(const char *subsystem, json_t *calls)
{
    struct vhost_controller *controller;

    if (strcmp(subsystem, "vhost_blk") == 0)
        save_balancer(calls);
    TAILQ_FOREACH (controller, &vhost_controllers, link)
        if (strcmp(kind_of(controller)->subsystem, subsystem) == 0)
            save(controller, calls);
}

static json_t *describe_sessions(const struct vhost_controller *controller)
{
    struct session_summary sessions[CONTROLLER_SESSIONS_MAX];
    unsigned count = admission_list(controller, sessions);
    json_t *list = json_array();

    for (const struct session_summary *each = sessions; each < sessions + count; each++)
        json_array_append_new(
            list, json_pack("{si sb si sb sb sb si so? sb sI}", "vid", each->id, "started",
                            each->running_queues > 0, "running_queues", each->running_queues,
                            "set_up", each->set_up, "waiting", each->awaits_disk, "negotiated",
                            each->negotiated, "pid", each->peer.pid, "uid",
                            each->peer.uid == NO_USER ? NULL : json_integer(each->peer.uid),
                            "has_read_config", each->has_read_config, "features",
                            (json_int_t)each->features));
    return list;
}

static json_t *describe_absent(const struct vhost_controller *controller)
{
    pid_t pids[CONTROLLER_SESSIONS_MAX];
    unsigned count = holders_absent(controller->name, pids);
    json_t *list = json_array();

    for (unsigned i = 0; i < count; i++)
        json_array_append_new(list, json_pack("{si}", "pid", pids[i]));
    return list;
}

static json_t *describe(const struct vhost_controller *controller)
{
    /* The folder's name need not be UTF-8, and then the socket is reported as null. */
    return json_pack("{ss so sI sI so? sb so sb sb sb so so so so}", "ctrlr", controller->name,
                     "cpumask", cpumask_of(controller), "delay_base_us",
                     (json_int_t)controller->coalescing.delay_base_us, "iops_threshold",
                     (json_int_t)controller->coalescing.iops_threshold, "socket",
                     json_string(controller->path), "client", controller->is_client, "access",
                     describe_access(controller, "{ss? ss? ss?}"), "packed_ring",
                     !!(controller->features & BIT(VIRTIO_F_RING_PACKED)), "migratable",
                     !!(controller->features & FEATURE_LOG_ALL), "shared", controller->shared,
                     "labels", labels_to_json(&controller->labels), "absent_holders",
                     describe_absent(controller), "sessions", describe_sessions(controller),
                     "backend_specific", kind_of(controller)->describe(controller));
}

/**
 * Describe all controllers, or one.
 *
 * @returns list[Controller]: a [list](rpc.md#controllers)
 * @python name
 */
RPC_METHOD(vhost_get_controllers)
{
    struct vhost_controller *controller;
    const char *name = NULL;

    if (!rpc_parse(params, error, OPTIONAL("name", &name)))
        return NULL;
    if (name)
        return (controller = vhost_controller_find(name, error))
                   ? json_pack("[o]", describe(controller))
                   : NULL;

    json_t *list = json_array();
    TAILQ_FOREACH (controller, &vhost_controllers, link)
        json_array_append_new(list, describe(controller));
    return list;
}

/**
 * Remove a controller. It fails with -16 while a VM is connected or has yet to reconnect.
 *
 * @param force: Hang up on those VMs
 * @param missing_ok: Succeed if there is none, [not even a saved
 * one](orchestration.md#repeating-a-call)
 */
RPC_METHOD(vhost_delete_controller)
{
    struct vhost_controller *controller;
    const char *name;
    bool force = false, missing_ok = false;

    if (!rpc_parse(params, error, REQUIRED("ctrlr", &name), OPTIONAL("force", &force),
                   OPTIONAL("missing_ok", &missing_ok)))
        return NULL;
    if (!(controller = vhost_controller_find(name, error)))
        return missing_ok ? json_true() : NULL;
    return rpc_true_unless(vhost_controller_delete(controller, force, error));
}

/* A blk controller is saved with its disk, so a change without that would be lost at a restart. */
static struct vhost_controller *find_to_change(const char *name, struct error *error)
{
    struct vhost_controller *controller = vhost_controller_find(name, error);
    const struct record *record =
        controller ? record_with_role(SUBJECT_CONTROLLER, controller->name, ROLE_BLK) : NULL;

    if (!record || record->status != RECORD_MISSING || !state_folder())
        return controller;
    fail_for(error, -EBUSY, "reserved", "controller", controller->name,
             "controller '%s' cannot be changed while its bdev '%.140s' is missing; see "
             "state_get_missing, and wait for it or give it up with state_forget",
             controller->name, record_bdev(record));
    return NULL;
}

/**
 * Change who may connect. An option that is left out stays as it is.
 *
 * @param owner, group: A name, or a number as a string
 * @param mode: In octal
 * @returns None: true. For those who connect from now on; `""` restores a default
 */
RPC_METHOD(vhost_controller_set_access)
{
    struct vhost_controller *controller;
    struct access_options options = {0};
    const char *name;

    if (!rpc_parse(params, error, REQUIRED("ctrlr", &name), ACCESS_PARAMS(options)) ||
        !(controller = find_to_change(name, error)))
        return NULL;
    return rpc_true_unless(vhost_controller_set_access(controller, options, error));
}

/**
 * Add, change or remove labels. One that is left out stays as it is.
 *
 * @param labels (object): Each key's new value, or null to remove it
 */
RPC_METHOD(vhost_controller_set_labels)
{
    struct vhost_controller *controller;
    const char *name;
    json_t *labels;

    if (!rpc_parse(params, error, REQUIRED("ctrlr", &name), REQUIRED("labels", &labels)) ||
        !(controller = find_to_change(name, error)))
        return NULL;

    struct labels merged = controller->labels;
    if (!parse_labels(labels, &merged, error))
        return NULL;
    controller->labels = merged;
    usage_relabel(controller);
    return json_true();
}

/** Delay interrupts on queues busier than `iops_threshold`. A delay of 0 turns it off. */
RPC_METHOD(vhost_controller_set_coalescing)
{
    struct vhost_controller *controller;
    struct coalescing settings;
    const char *name;

    if (!rpc_parse(params, error, REQUIRED("ctrlr", &name),
                   REQUIRED("delay_base_us", &settings.delay_base_us),
                   REQUIRED("iops_threshold", &settings.iops_threshold)) ||
        !(controller = find_to_change(name, error)))
        return NULL;
    return rpc_true_unless(vhost_controller_set_coalescing(controller, settings, error));
}
