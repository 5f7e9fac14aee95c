/* Methods for NVMe passthrough bdevs. */
#include "bdev/backends/nvme.h"
#include "target/methods/kinds.h"

/** @section NVMe drives (nvme.md) */

/**
 * Create a passthrough bdev on a device such as /dev/ng0n1.
 *
 * @param filename (path)
 * @returns str: the name
 */
RPC_METHOD(bdev_uring_cmd_create)
{
    const char *uuid_text = NULL;
    uuid_t uuid;
    struct bdev_file_options options = {.uuid = uuid};
    struct bdev *bdev;
    bool poll = false;

    if (!rpc_parse(params, error, REQUIRED("name", &options.name),
                   REQUIRED("filename", &options.path), OPTIONAL("readonly", &options.read_only),
                   OPTIONAL("uuid", &uuid_text), OPTIONAL("poll", &poll),
                   OPTIONAL("identity", &options.identity)) ||
        !parse_uuid(uuid_text, uuid, error))
        return NULL;

    enum uring_cmd_polling polling = URING_CMD_POLL_IF_SAFE;
    if (json_is_boolean(json_object_get(params, "poll")))
        polling = poll ? URING_CMD_POLL : URING_CMD_NEVER_POLL;
    if (bdev_uring_cmd_create_with(&options, polling, &bdev, error) < 0)
        return NULL;
    return announce_bdev(bdev);
}

/** Grow a passthrough bdev to its namespace's present size. */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_uring_cmd_rescan)
{
    const char *name;

    if (!rpc_parse(params, error, REQUIRED("name", &name)))
        return NULL;

    struct bdev *bdev = find_bdev_of_kind(name, &bdev_uring_cmd_ops, error);
    return bdev ? rpc_true_unless(bdev_uring_cmd_rescan(bdev, error)) : NULL;
}

/**
 * Delete a passthrough bdev. The data stays.
 *
 * @param force: Even under a connected VM
 */
RPC_METHOD(bdev_uring_cmd_delete)
{
    return delete_bdev_of_kind(params, &bdev_uring_cmd_ops, error);
}

static json_t *describe(const struct bdev *bdev)
{
    const char *identity = bdev_uring_cmd_identity(bdev);

    return json_pack("{ss ss? sb sb}", "filename", bdev_uring_cmd_path(bdev), "identity",
                     *identity ? identity : NULL, "readonly", bdev->read_only, "polled",
                     bdev_uring_cmd_is_polled(bdev));
}

static void save(const struct bdev *bdev, json_t *calls)
{
    json_t *params =
        json_pack("{ss ss sb so}", "name", bdev->name, "filename", bdev_uring_cmd_path(bdev),
                  "readonly", bdev->read_only, "uuid", uuid_to_json(bdev->uuid));
    enum uring_cmd_polling polling = bdev_uring_cmd_polling(bdev);

    if (polling != URING_CMD_POLL_IF_SAFE)
        json_object_set_new(params, "poll", json_boolean(polling == URING_CMD_POLL));
    if (saving_state && *bdev_uring_cmd_identity(bdev))
        json_object_set_new(params, "identity", json_string(bdev_uring_cmd_identity(bdev)));
    save_call(calls, "bdev_uring_cmd_create", params);
}

__attribute__((constructor)) static void register_kind(void)
{
    static struct bdev_kind kind = {&bdev_uring_cmd_ops, describe, save, BDEV_RECORD("uring_cmd")};

    bdev_kind_register(&kind);
}
