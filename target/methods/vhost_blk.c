/* Methods for blk controllers. */
#include <string.h>

#include "target/methods/kinds.h"
#include "vhost/blk/blk.h"

/** @section Controllers (rpc.md#controllers) */

#define TRANSPORT "vhost_user_blk"

/**
 * Serve the bdev `dev_name` on a socket named `ctrlr`.
 *
 * @param cpumask, packed_ring, migratable, without_iommu, shared, connect_to, owner, group, mode:
 *     See [the options](rpc.md#controllers)
 * @param readonly, write_through: See [vhost-user-blk](blk.md)
 * @param transport: Only `vhost_user_blk`
 */
RPC_METHOD(vhost_create_blk_controller)
{
    struct vhost_blk_options options = {0};
    const char *bdev_name, *transport = TRANSPORT;
    struct bdev *bdev;

    if (!rpc_parse(
            params, error, CONTROLLER_PARAMS(options.common), REQUIRED("dev_name", &bdev_name),
            OPTIONAL("transport", &transport), OPTIONAL("readonly", &options.read_only),
            OPTIONAL("write_through", &options.write_through), IGNORED("packed_ring_recovery")) ||
        !(bdev = bdev_find(bdev_name, error)))
        return NULL;
    if (strcmp(transport, TRANSPORT) != 0)
        return rpc_true_unless(fail(error, -EINVAL, "the only 'transport' is " TRANSPORT));
    return rpc_true_unless(vhost_blk_create(&options, bdev, error));
}

int reattach_blk(const char *name, const char *bdev_name, struct error *error)
{
    struct vhost_controller *controller = vhost_controller_find(name, error);
    struct bdev *bdev = controller ? bdev_find(bdev_name, error) : NULL;

    if (!bdev)
        return error->code;
    if (controller->ops != &vhost_blk_ops || blk_of(controller)->bdev)
        return fail(error, -EEXIST, "there is already a controller '%s'", controller->name);
    return vhost_blk_reattach(blk_of(controller), bdev, error);
}

static json_t *describe(const struct vhost_controller *controller)
{
    const struct vhost_blk *blk = blk_of(controller);

    return json_pack("{s{sb ss? ss sb sb}}", "block", "readonly", blk->read_only, "bdev",
                     blk->bdev ? blk->bdev->name : NULL, "transport", TRANSPORT, "write_through",
                     blk->write_through, "migratable", controller->migratable);
}

static void save(const struct vhost_controller *controller, json_t *calls)
{
    const struct vhost_blk *blk = blk_of(controller);

    if (!blk->bdev)
        return;

    json_t *params = controller_params(controller);
    json_object_set_new(params, "dev_name", json_string(blk->bdev->name));
    json_object_set_new(params, "readonly", json_boolean(blk->read_only));
    if (blk->write_through)
        json_object_set_new(params, "write_through", json_true());
    save_call(calls, "vhost_create_blk_controller", params);
}

__attribute__((constructor)) static void register_kind(void)
{
    static struct controller_kind kind = {&vhost_blk_ops, "vhost_blk", describe, save};

    controller_kind_register(&kind);
}
