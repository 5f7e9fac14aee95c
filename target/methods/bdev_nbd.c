/* Methods for NBD bdevs. */
#include "bdev/backends/nbd.h"
#include "target/methods/kinds.h"

/** @section Bdevs on NBD servers (nbd-disks.md) */

/**
 * Connect to an export. With `size`, refuse any other.
 *
 * @param fence_ms: By default 5,000
 * @returns str: the name
 */
RPC_METHOD(bdev_nbd_create)
{
    struct nbd_options options = {.fence_ms = NBD_DEFAULT_FENCE_MS,
                                  .has_predecessor = restoring_state};
    const char *name, *uri, *uuid_text = NULL;
    struct bdev *bdev;
    uuid_t uuid;

    if (!rpc_parse(params, error, REQUIRED("name", &name), REQUIRED("uri", &uri),
                   OPTIONAL("block_size", &options.block_size), OPTIONAL("size", &options.size),
                   OPTIONAL("read_only", &options.read_only), OPTIONAL("uuid", &uuid_text),
                   OPTIONAL("fence_ms", &options.fence_ms)) ||
        !parse_uuid(uuid_text, uuid, error) || bdev_nbd_set_uri(&options, uri, error) < 0 ||
        (options.block_size && bdev_check_block_size(options.block_size, error) < 0))
        return NULL;
    if (options.fence_ms > NBD_FENCE_MS_MAX)
        return rpc_true_unless(fail(error, -EINVAL, "'fence_ms' is at most %d", NBD_FENCE_MS_MAX));

    bool wants_writes = json_is_false(json_object_get(params, "read_only"));
    if (bdev_check_name(name, error) < 0 || bdev_nbd_open(&options, &bdev, error) < 0)
        return NULL;
    if (wants_writes && bdev->read_only)
        error_format(error, -EROFS, "%.400s: the export is read-only", options.uri);
    else if (bdev_register(bdev, name, uuid, error) == 0)
        return announce_bdev(bdev);
    bdev->ops->destroy(bdev);
    return NULL;
}

/**
 * Disconnect. The data stays on the server.
 *
 * @param force: Even under a connected VM
 */
RPC_METHOD(bdev_nbd_delete)
{
    return delete_bdev_of_kind(params, &bdev_nbd_ops, error);
}

static json_t *describe(const struct bdev *bdev)
{
    const struct nbd_options *options = bdev_nbd_options(bdev);

    return json_pack("{ss sb si ss sI}", "uri", options->uri, "read_only", bdev->read_only,
                     "fence_ms", options->fence_ms, "state", bdev_nbd_state(bdev), "reconnections",
                     (json_int_t)load_relaxed(&bdev->renewals));
}

/* With all that the server decided, so that another export is refused after a restart too. */
static void save(const struct bdev *bdev, json_t *calls)
{
    const struct nbd_options *options = bdev_nbd_options(bdev);

    save_call(calls, "bdev_nbd_create",
              json_pack("{ss ss si sI sb si so}", "name", bdev->name, "uri", options->uri,
                        "block_size", bdev->block_size, "size", (json_int_t)options->size,
                        "read_only", bdev->read_only, "fence_ms", options->fence_ms, "uuid",
                        uuid_to_json(bdev->uuid)));
}

__attribute__((constructor)) static void register_kind(void)
{
    static struct bdev_kind kind = {&bdev_nbd_ops, describe, save, BDEV_RECORD("nbd")};

    bdev_kind_register(&kind);
}
