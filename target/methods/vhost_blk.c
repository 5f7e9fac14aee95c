/* Methods for blk controllers. */
#include <stdio.h>
#include <string.h>

#include "target/luks/volume.h"
#include "target/methods/vhost_create.h"
#include "target/methods/vhost_serial.h"
#include "target/rpc/reasons.h"

/** @section Controllers (rpc.md#controllers) */

#define TRANSPORT "vhost_user_blk"

static const char *find_difference(const struct vhost_blk *blk, const struct bdev *bdev,
                                   const struct vhost_blk_options *options, const char *serial)
{
    if (blk->bdev != bdev)
        return "dev_name";
    if (blk->read_only != (options->read_only || bdev->read_only))
        return "readonly";
    if (blk->write_through != options->write_through)
        return "write_through";
    if (serial && (strlen(serial) > sizeof(blk->serial) ||
                   strncmp(serial, blk->serial, sizeof(blk->serial)) != 0))
        return "serial";
    return NULL;
}

/**
 * Serve the bdev `dev_name` on a socket named `ctrlr`.
 *
 * @param cpumask, packed_ring, migratable, without_iommu, shared, connect_to, owner, group, mode:
 *     See [the options](rpc.md#controllers)
 * @param socket (absolute path): Listen here, and not in the folder of sockets
 * @param labels (object of strings): See [labels](orchestration.md#labels)
 * @param exist_ok: Succeed if it is there already [as asked](orchestration.md#repeating-a-call)
 * @param readonly, write_through: See [vhost-user-blk](blk.md)
 * @param serial, keep_serial: Up to 20 bytes; see [serials](orchestration.md#serials)
 * @param transport: Only `vhost_user_blk`
 */
RPC_METHOD(vhost_create_blk_controller)
{
    struct vhost_blk_options options = {0};
    struct controller_request request = {&options.common};
    struct serial_options serial = {0};
    const char *bdev_name, *transport = TRANSPORT;
    struct vhost_controller *existing;
    struct bdev *bdev;

    if (!rpc_parse(
            params, error, CONTROLLER_PARAMS(options.common), REQUIRED("dev_name", &bdev_name),
            OPTIONAL("transport", &transport), OPTIONAL("readonly", &options.read_only),
            OPTIONAL("write_through", &options.write_through), OPTIONAL("serial", &serial.given),
            OPTIONAL("keep_serial", &serial.keep), OPTIONAL("labels", &request.labels),
            OPTIONAL("exist_ok", &request.exist_ok), IGNORED("packed_ring_recovery")) ||
        !(bdev = find_bdev_to_serve(bdev_name, options.common.name, error)))
        return NULL;
    if (strcmp(transport, TRANSPORT) != 0)
        return rpc_true_unless(fail(error, -EINVAL, "the only 'transport' is " TRANSPORT));

    int rc = controller_check_request(request, &vhost_blk_ops, &existing, error);
    if (rc > 0) {
        const char *setting = find_difference(blk_of(existing), bdev, &options, serial.given);

        return rpc_true_unless(setting ? controller_refuse_repeat(existing, setting, error) : 0);
    }
    if (rc < 0 || serial_choose_blk(bdev_shown(bdev), serial, options.serial, error) < 0)
        return NULL;
    return rpc_true_unless(vhost_blk_create(&options, bdev, error));
}

int reattach_blk(const char *name, const char *bdev_name, struct error *error)
{
    struct bdev *bdev = find_bdev_to_serve(bdev_name, name, error);
    struct vhost_controller *controller = bdev ? vhost_controller_find(name, error) : NULL;

    if (!controller)
        return error->code;
    if (controller->ops != &vhost_blk_ops || blk_of(controller)->bdev)
        return fail(error, -EEXIST, "there is already a controller '%s'", controller->name);
    return vhost_blk_reattach(blk_of(controller), bdev, error);
}

static json_t *serial_of(const struct vhost_blk *blk)
{
    char text[sizeof(blk->serial) + 1];

    snprintf(text, sizeof(text), "%.*s", (int)sizeof(blk->serial), blk->serial);
    return text_to_json(text);
}

static json_t *describe(const struct vhost_controller *controller)
{
    const struct vhost_blk *blk = blk_of(controller);

    return json_pack("{s{sb ss? ss sb sb so}}", "block", "readonly", blk->read_only, "bdev",
                     blk->bdev ? bdev_shown(blk->bdev)->name : NULL, "transport", TRANSPORT,
                     "write_through", blk->write_through, "migratable", controller->migratable,
                     "serial", serial_of(blk));
}

static void save(const struct vhost_controller *controller, json_t *calls)
{
    const struct vhost_blk *blk = blk_of(controller);

    if (!blk->bdev)
        return;

    json_t *params = controller_params(controller);
    json_object_set_new(params, "dev_name", json_string(bdev_shown(blk->bdev)->name));
    json_object_set_new(params, "readonly", json_boolean(blk->read_only));
    if (blk->write_through)
        json_object_set_new(params, "write_through", json_true());
    /* The default is left out, so that SPDK can load the call. */
    if (strncmp(blk->serial, bdev_shown(blk->bdev)->name, sizeof(blk->serial)) != 0)
        json_object_set_new(params, "serial", serial_of(blk));
    save_call(calls, "vhost_create_blk_controller", params);
}

__attribute__((constructor)) static void register_kind(void)
{
    static struct controller_kind kind = {&vhost_blk_ops, "vhost_blk", describe, save};

    controller_kind_register(&kind);
}
