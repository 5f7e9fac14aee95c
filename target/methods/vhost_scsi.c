/* Methods for SCSI controllers. */
#include "target/luks/volume.h"
#include "target/methods/vhost_create.h"
#include "target/methods/vhost_serial.h"
#include "target/objects/guard.h"
#include "target/spdk/identity.h"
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
 * @param socket (absolute path): Listen here, and not in the folder of sockets
 * @param labels (object of strings): See [labels](orchestration.md#labels)
 * @param exist_ok: Succeed if it is there already [as asked](orchestration.md#repeating-a-call)
 */
RPC_METHOD(vhost_create_scsi_controller)
{
    struct vhost_controller_options options = {0};
    struct controller_request request = {&options};
    struct vhost_controller *existing;
    bool delay = false;

    if (!rpc_parse(params, error, CONTROLLER_PARAMS(options), OPTIONAL("delay", &delay),
                   OPTIONAL("labels", &request.labels), OPTIONAL("exist_ok", &request.exist_ok)))
        return NULL;

    int rc = controller_check_request(request, &vhost_scsi_ops, &existing, error);
    /* One that was created with a delay may have been started since. */
    if (rc > 0 && existing->delayed && !delay)
        rc = controller_refuse_repeat(existing, "delay", error);
    return rpc_true_unless(rc ?: vhost_scsi_create(&options, delay, error));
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

static const struct scsi_lun *find_lun_of(const struct scsi_port *port, const struct bdev *bdev)
{
    for (unsigned i = 0; i < SCSI_TARGETS; i++)
        for (const struct scsi_lun *lun = scsi_next_lun(port->targets[i], 0); lun;
             lun = scsi_next_lun(port->targets[i], lun->number + 1))
            if (lun->bdev == bdev)
                return lun;
    return NULL;
}

static json_t *repeat_add(const struct scsi_lun *lun, int target, unsigned number,
                          struct scsi_lun_options options, const char *serial, struct error *error)
{
    const struct scsi_lun_options *own = &lun->options;
    char own_serial[SCSI_SERIAL_BYTES_MAX + 1];

    scsi_lun_serial(lun, own_serial);
    if ((target < 0 || target == lun->target) && number == lun->number &&
        own->as_spdk == options.as_spdk && own->shared == options.shared &&
        own->write_through == options.write_through &&
        own->read_only == (options.read_only || lun->bdev->read_only) &&
        (!serial || strcmp(serial, own_serial) == 0))
        return json_integer(lun->target);
    return rpc_true_unless(
        fail_for(error, -EEXIST, "exists", "controller", lun->port->name,
                 "controller '%s' already has bdev '%s', as target %u, LUN %u, and not as asked",
                 lun->port->name, bdev_shown(lun->bdev)->name, lun->target, lun->number));
}

/**
 * Serve a bdev as a LUN. -1 takes the first free one.
 *
 * @param serial, keep_serial: Up to 36 bytes; see [serials](orchestration.md#serials)
 * @param identity: `ringway` or `spdk`; see [disk names](from-spdk.md#disk-names)
 * @param exist_ok: Succeed if it is there already [as asked](orchestration.md#repeating-a-call)
 * @returns int: the target's number
 */
RPC_METHOD(vhost_scsi_controller_add_target)
{
    struct serial_options serial = {0};
    const struct scsi_lun *existing;
    bool exist_ok = false;
    struct scsi_lun_options options = {0};
    const char *name, *bdev_name, *identity = NULL;
    struct vhost_scsi *scsi;
    struct bdev *bdev;
    int32_t target;
    uint32_t lun = 0;

    if (!rpc_parse(params, error, REQUIRED("ctrlr", &name), REQUIRED("scsi_target_num", &target),
                   REQUIRED("bdev_name", &bdev_name), OPTIONAL("lun", &lun),
                   OPTIONAL("shared", &options.shared), OPTIONAL("readonly", &options.read_only),
                   OPTIONAL("write_through", &options.write_through),
                   OPTIONAL("serial", &serial.given), OPTIONAL("keep_serial", &serial.keep),
                   OPTIONAL("identity", &identity), OPTIONAL("exist_ok", &exist_ok)) ||
        !find_scsi(name, error) || !(bdev = find_bdev_to_serve(bdev_name, name, error)) ||
        !(scsi = find_scsi(name, error)) ||
        spdk_identity_choose(bdev_shown(bdev), identity, restoring_state, &options.as_spdk, error) <
            0)
        return NULL;
    if (exist_ok && (existing = find_lun_of(&scsi->port, bdev))) {
        options.as_spdk = identity ? options.as_spdk : existing->options.as_spdk;
        return repeat_add(existing, target, lun, options, serial.given, error);
    }
    if (serial_choose_lun(bdev_shown(bdev), serial, options.serial, sizeof(options.serial), error) <
            0 ||
        (target < 0 && (target = first_free_target(&scsi->port, error)) < 0) ||
        scsi_port_attach(&scsi->port, target, lun, bdev, options, error) < 0)
        return NULL;
    return json_integer(target);
}

/* One that is saved and missing would come back, so it does not count as removed. */
static int check_gone(const char *name, unsigned target, uint64_t only, struct error *error)
{
    const struct record *record;

    TAILQ_FOREACH (record, &awaited[ROLE_LUN], awaited_link)
        if (record->status == RECORD_MISSING && strcmp(record_name(record), name) == 0 &&
            json_integer_value(json_object_get(record->spec, "scsi_target_num")) == target &&
            (only == UINT64_MAX ||
             (uint64_t)json_integer_value(json_object_get(record->spec, "lun")) == only))
            return fail_for(error, -EBUSY, "reserved", "controller", name,
                            "target %u of controller '%.140s' waits for its missing bdev; see "
                            "state_get_missing, and give it up with state_forget",
                            target, name);
    return 0;
}

/**
 * Remove a target, or one of its LUNs, once its commands have ended.
 *
 * @param missing_ok: Succeed if there is none, [not even a saved
 * one](orchestration.md#repeating-a-call)
 */
RPC_METHOD(vhost_scsi_controller_remove_target)
{
    struct vhost_scsi *scsi;
    const char *name;
    uint32_t number;
    uint64_t only = UINT64_MAX;
    bool missing_ok = false;

    if (!rpc_parse(params, error, REQUIRED("ctrlr", &name), REQUIRED("scsi_target_num", &number),
                   OPTIONAL("lun", &only), OPTIONAL("missing_ok", &missing_ok)))
        return NULL;
    if (!(scsi = find_scsi(name, error)))
        return missing_ok && error->code == -ENODEV
                   ? rpc_true_unless(check_gone(name, number, only, error))
                   : NULL;
    if (missing_ok && check_gone(scsi->port.name, number, only, error) < 0)
        return NULL;

    struct scsi_target *target = scsi_find_target(&scsi->port, MIN(number, SCSI_TARGETS));
    if (missing_ok &&
        (!target || (only != UINT64_MAX && !scsi_find_lun(target, MIN(only, SCSI_LUNS)))))
        return json_true();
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

static json_t *serial_of(const struct scsi_lun *lun)
{
    char serial[SCSI_SERIAL_BYTES_MAX + 1];

    scsi_lun_serial(lun, serial);
    return json_string(serial);
}

static const char *identity_of(const struct scsi_lun *lun)
{
    return lun->options.as_spdk ? "spdk" : "ringway";
}

static json_t *describe_luns(const struct scsi_target *target)
{
    json_t *list = json_array();

    for (const struct scsi_lun *lun = scsi_next_lun(target, 0); lun;
         lun = scsi_next_lun(target, lun->number + 1))
        json_array_append_new(
            list, json_pack("{si ss sb sb sb so ss}", "id", lun->number, "bdev_name",
                            bdev_shown(lun->bdev)->name, "shared", lun->options.shared, "readonly",
                            lun->options.read_only, "write_through", lun->options.write_through,
                            "serial", serial_of(lun), "identity", identity_of(lun)));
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
                               lun->target, "bdev_name", bdev_shown(lun->bdev)->name);

    if (lun->number)
        json_object_set_new(params, "lun", json_integer(lun->number));
    if (lun->options.shared)
        json_object_set_new(params, "shared", json_true());
    if (lun->options.read_only)
        json_object_set_new(params, "readonly", json_true());
    if (lun->options.write_through)
        json_object_set_new(params, "write_through", json_true());
    if (lun->options.serial[0])
        json_object_set_new(params, "serial", json_string(lun->options.serial));
    if (lun->options.as_spdk || spdk_identity_is_default(bdev_shown(lun->bdev)))
        json_object_set_new(params, "identity", json_string(identity_of(lun)));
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
