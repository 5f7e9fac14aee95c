/* Methods for uring and aio bdevs. */
#include "bdev/backends/file.h"
#include "target/methods/kinds.h"
#include "target/startup.h"

/** @section Bdevs (rpc.md#bdevs) */

static json_t *create(json_t *params, typeof(bdev_uring_create) *create_bdev, struct error *error)
{
    const char *uuid_text = NULL;
    uuid_t uuid;
    struct bdev_file_options options = {.uuid = uuid};
    bool fallocate; /* asks for discard and write-zeroes, which are always there */
    /*
     * A bdev that is made again holds whatever its guest wrote. A saved call has the UUID, also
     * where a client replays it.
     */
    bool raw = restoring_state || startup_holds_config() ||
               json_is_string(json_object_get(params, "uuid"));
    struct bdev *bdev;

    if (!rpc_parse(params, error, REQUIRED("name", &options.name),
                   REQUIRED("filename", &options.path), OPTIONAL("block_size", &options.block_size),
                   OPTIONAL("readonly", &options.read_only), OPTIONAL("uuid", &uuid_text),
                   OPTIONAL("identity", &options.identity), OPTIONAL("shared", &options.shared),
                   OPTIONAL("fallocate", &fallocate), OPTIONAL("raw", &raw), ONLY_OFF("nowait")) ||
        !parse_uuid(uuid_text, uuid, error))
        return NULL;
    options.refuses_container = !raw;
    return create_bdev(&options, &bdev, error) < 0 ? NULL : announce_bdev(bdev);
}

static json_t *rescan(json_t *params, const struct bdev_ops *ops, struct error *error)
{
    struct bdev *bdev;
    const char *name;

    if (!rpc_parse(params, error, REQUIRED("name", &name)) ||
        !(bdev = find_bdev_of_kind(name, ops, error)))
        return NULL;
    return rpc_true_unless(bdev_file_rescan(bdev, error));
}

/**
 * Open a file or a block device through io_uring.
 *
 * @param filename (path)
 * @param block_size: [What the guest sees](rpc.md#files-and-block-devices)
 * @param identity, shared: For [migration and saved state](survival.md)
 * @param fallocate: No effect, since discard and write-zeroes always work
 * @param raw: Serve even a file that [looks like an image](rpc.md#files-and-block-devices)
 * @returns str: the name
 */
RPC_METHOD(bdev_uring_create)
{
    return create(params, bdev_uring_create, error);
}

/** Take up the growth of a uring bdev's file, and tell its guests. */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_uring_rescan)
{
    return rescan(params, &bdev_uring_ops, error);
}

/**
 * Close a uring bdev. Its file stays.
 *
 * @param force: Even under a connected VM
 */
RPC_METHOD(bdev_uring_delete)
{
    return delete_bdev_of_kind(params, &bdev_uring_ops, error);
}

/**
 * Open a file or a block device through libaio.
 *
 * @param filename (path)
 * @param block_size: [What the guest sees](rpc.md#files-and-block-devices)
 * @param identity, shared: For [migration and saved state](survival.md)
 * @param fallocate: No effect, since discard and write-zeroes always work
 * @param raw: Serve even a file that [looks like an image](rpc.md#files-and-block-devices)
 * @returns str: the name
 */
RPC_METHOD(bdev_aio_create)
{
    return create(params, bdev_aio_create, error);
}

/** Take up the growth of an aio bdev's file, and tell its guests. */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_aio_rescan)
{
    return rescan(params, &bdev_aio_ops, error);
}

/**
 * Close an aio bdev. Its file stays.
 *
 * @param force: Even under a connected VM
 */
RPC_METHOD(bdev_aio_delete)
{
    return delete_bdev_of_kind(params, &bdev_aio_ops, error);
}

static json_t *describe(const struct bdev *bdev)
{
    return json_pack("{ss ss? sb sb sb si sb}", "filename", bdev_file_path(bdev), "identity",
                     bdev_file_identity(bdev), "readonly", bdev->read_only, "shared", bdev->shared,
                     "direct", bdev_file_is_direct(bdev), "alignment", bdev_file_alignment(bdev),
                     "copies", bdev->limits.private_buffers);
}

static void save(const struct bdev *bdev, json_t *calls)
{
    json_t *params =
        json_pack("{ss ss si so}", "name", bdev->name, "filename", bdev_file_path(bdev),
                  "block_size", bdev->block_size, "uuid", uuid_to_json(bdev->uuid));

    if (bdev->read_only)
        json_object_set_new(params, "readonly", json_true());
    if (saving_state && bdev_file_identity(bdev))
        json_object_set_new(params, "identity", json_string(bdev_file_identity(bdev)));
    if (bdev->shared)
        json_object_set_new(params, "shared", json_true());
    save_call(calls, bdev->ops == &bdev_uring_ops ? "bdev_uring_create" : "bdev_aio_create",
              params);
}

__attribute__((constructor)) static void register_kinds(void)
{
    static struct bdev_kind kinds[] = {{&bdev_uring_ops, describe, save, BDEV_RECORD("uring")},
                                       {&bdev_aio_ops, describe, save, BDEV_RECORD("aio")}};

    bdev_kind_register(&kinds[0]);
    bdev_kind_register(&kinds[1]);
}
