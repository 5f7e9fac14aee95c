/* Methods for SCSI controllers. */
#include "target/methods/kinds.h"
#include "target/objects/guard.h"
#include "vhost/scsi/virtio/controller.h"

/** @section SCSI controllers (scsi.md) */

static struct vhost_scsi *find_scsi(const char *name, struct error *error)
{
    struct vhost_controller *controller = vhost_controller_find(name, error);

    if (controller && controller->ops == &vhost_scsi_ops)
        return scsi_of(controller);
    if (controller)
        error_format(error, -EINVAL, "controller '%s' is a %s controller, not a SCSI one",
                     controller->name, controller->ops->kind);
    return NULL;
}

/**
 * Create a controller with no targets. With `delay` it has no socket until it starts.
 *
 * @param cpumask, packed_ring, migratable, without_iommu, shared, connect_to, owner, group, mode:
 *     See [the options](rpc.md#controllers)
 */
RPC_METHOD(vhost_create_scsi_controller)
{
    struct vhost_controller_options options = {0};
    bool delay = false;

    if (!rpc_parse(params, error, CONTROLLER_PARAMS(options), OPTIONAL("delay", &delay)))
        return NULL;
    return rpc_true_unless(vhost_scsi_create(&options, delay, error));
}

/** Open the socket of a controller that was created with `delay`. */
RPC_METHOD(vhost_start_scsi_controller)
{
    struct vhost_scsi *scsi;
    const char *name;

    if (!rpc_parse(params, error, REQUIRED("ctrlr", &name)) || !(scsi = find_scsi(name, error)))
        return NULL;
    return rpc_true_unless(vhost_controller_listen(&scsi->controller, error));
}

static int first_free_target(const struct scsi_port *port, struct error *error)
{
    for (int i = 0; i < SCSI_TARGETS; i++)
        if (!scsi_find_target(port, i) && !missing_has_target(port->name, i))
            return i;
    return fail(error, -ENOSPC, "controller '%s' has its limit of %d targets", port->name,
                SCSI_TARGETS);
}

/**
 * Serve a bdev as a LUN. -1 takes the first free one.
 *
 * @returns int: the target's number
 */
RPC_METHOD(vhost_scsi_controller_add_target)
{
    struct scsi_lun_options options = {0};
    const char *name, *bdev_name;
    struct vhost_scsi *scsi;
    struct bdev *bdev;
    int32_t target;
    uint32_t lun = 0;

    if (!rpc_parse(params, error, REQUIRED("ctrlr", &name), REQUIRED("scsi_target_num", &target),
                   REQUIRED("bdev_name", &bdev_name), OPTIONAL("lun", &lun),
                   OPTIONAL("shared", &options.shared), OPTIONAL("readonly", &options.read_only),
                   OPTIONAL("write_through", &options.write_through)) ||
        !(scsi = find_scsi(name, error)) || !(bdev = bdev_find(bdev_name, error)) ||
        (target < 0 && (target = first_free_target(&scsi->port, error)) < 0) ||
        scsi_port_attach(&scsi->port, target, lun, bdev, options, error) < 0)
        return NULL;
    return json_integer(target);
}

/** Remove a target, or one of its LUNs, once its commands have ended. */
RPC_METHOD(vhost_scsi_controller_remove_target)
{
    struct vhost_scsi *scsi;
    const char *name;
    uint32_t number;
    uint64_t only = UINT64_MAX;

    if (!rpc_parse(params, error, REQUIRED("ctrlr", &name), REQUIRED("scsi_target_num", &number),
                   OPTIONAL("lun", &only)) ||
        !(scsi = find_scsi(name, error)))
        return NULL;

    struct scsi_target *target = scsi_find_target(&scsi->port, MIN(number, SCSI_TARGETS));
    if (!target)
        return rpc_true_unless(
            fail(error, -ENODEV, "controller '%s' has no target %u", scsi->port.name, number));
    if (only != UINT64_MAX && !scsi_find_lun(target, MIN(only, SCSI_LUNS)))
        return rpc_true_unless(fail(error, -ENODEV, "target %u of controller '%s' has no LUN %lu",
                                    number, scsi->port.name, only));
    for (unsigned i = 0; i < SCSI_LUNS; i++)
        if (target->luns[i] && (only == UINT64_MAX || only == i) &&
            scsi_check_unstuck(target->luns[i], error) < 0)
            return NULL;
    for (unsigned i = SCSI_LUNS; i-- > 0;)
        if (target->luns[i] && (only == UINT64_MAX || only == i))
            scsi_port_detach(target->luns[i]);
    return json_true();
}

static json_t *describe_luns(const struct scsi_target *target)
{
    json_t *list = json_array();

    for (const struct scsi_lun *lun = scsi_next_lun(target, 0); lun;
         lun = scsi_next_lun(target, lun->number + 1))
        json_array_append_new(list, json_pack("{si ss sb sb sb}", "id", lun->number, "bdev_name",
                                              lun->bdev->name, "shared", lun->options.shared,
                                              "readonly", lun->options.read_only, "write_through",
                                              lun->options.write_through));
    return list;
}

static json_t *describe(const struct vhost_controller *controller)
{
    json_t *list = json_array();

    for (int i = 0; i < SCSI_TARGETS; i++) {
        const struct scsi_target *target = scsi_find_target(&scsi_of(controller)->port, i);

        if (target)
            json_array_append_new(list, json_pack("{si si so so}", "scsi_dev_num", i, "id", i,
                                                  "target_name", json_sprintf("Target %d", i),
                                                  "luns", describe_luns(target)));
    }
    return json_pack("{so}", "scsi", list);
}

/* What SPDK does not know is left out unless it is used, so that SPDK can load the rest. */
static void save_lun(const struct scsi_lun *lun, json_t *calls)
{
    json_t *params = json_pack("{ss si ss}", "ctrlr", lun->port->name, "scsi_target_num",
                               lun->target, "bdev_name", lun->bdev->name);

    if (lun->number)
        json_object_set_new(params, "lun", json_integer(lun->number));
    if (lun->options.shared)
        json_object_set_new(params, "shared", json_true());
    if (lun->options.read_only)
        json_object_set_new(params, "readonly", json_true());
    if (lun->options.write_through)
        json_object_set_new(params, "write_through", json_true());
    save_call(calls, "vhost_scsi_controller_add_target", params);
}

/* The socket comes last, or a VM that reconnects would find its disks missing. */
static void save(const struct vhost_controller *controller, json_t *calls)
{
    const struct scsi_port *port = &scsi_of(controller)->port;
    json_t *params = controller_params(controller);

    json_object_set_new(params, "delay", json_true());
    save_call(calls, "vhost_create_scsi_controller", params);
    for (unsigned i = 0; i < SCSI_TARGETS; i++)
        for (const struct scsi_lun *lun = scsi_next_lun(port->targets[i], 0); lun;
             lun = scsi_next_lun(port->targets[i], lun->number + 1))
            save_lun(lun, calls);
    if (!controller->delayed)
        save_call(calls, "vhost_start_scsi_controller",
                  json_pack("{ss}", "ctrlr", controller->name));
}

__attribute__((constructor)) static void register_kind(void)
{
    static struct controller_kind kind = {&vhost_scsi_ops, "vhost_scsi", describe, save};

    controller_kind_register(&kind);
}
