/* Methods about bdevs of any kind. */
#include "base/clock.h"
#include "bdev/layers/luks.h"
#include "bdev/layers/split.h"
#include "target/luks/volume.h"
#include "target/methods/bdev_raid.h"
#include "target/methods/examine.h"
#include "target/methods/kinds.h"
#include "target/rpc/wait.h"

/** @section Bdevs (rpc.md#bdevs) */

static struct bdev_kind *kinds;

void bdev_kind_register(struct bdev_kind *kind)
{
    kind->next = kinds;
    kinds = kind;
    if (kind->record.name)
        kind_register(&kind->record);
}

static const struct bdev_kind *kind_of(const struct bdev *bdev)
{
    const struct bdev_kind *kind = kinds;

    while (kind && kind->ops != bdev->ops)
        kind = kind->next;
    ASSERT(kind);
    return kind;
}

bool parse_uuid(const char *text, uuid_t uuid, struct error *error)
{
    uuid_clear(uuid);
    if (!text || uuid_parse(text, uuid) == 0)
        return true;
    error_format(error, -EINVAL, "uuid '%.60s' is not 8-4-4-4-12 hexadecimal digits", text);
    return false;
}

json_t *uuid_to_json(const uuid_t uuid)
{
    char text[UUID_STR_LEN];

    uuid_unparse_lower(uuid, text);
    return json_string(text);
}

struct bdev *find_bdev_of_kind(const char *name, const struct bdev_ops *ops, struct error *error)
{
    struct bdev *bdev = bdev_find(name, error);

    if (!bdev || bdev->ops == ops)
        return bdev;
    error_format(error, -ENODEV, "bdev '%s' is of kind %s, not %s", bdev->name, bdev->ops->kind,
                 ops->kind);
    return NULL;
}

json_t *delete_bdev_of_kind(json_t *params, const struct bdev_ops *ops, struct error *error)
{
    struct bdev *bdev;
    const char *name;
    bool force = false;

    if (!rpc_parse(params, error, REQUIRED("name", &name), OPTIONAL("force", &force)) ||
        !(bdev = find_bdev_of_kind(name, ops, error)) || bdev_check_no_vm(bdev, force, error) < 0)
        return NULL;
    bdev_remove(bdev);
    return json_true();
}

json_t *announce_bdev(struct bdev *bdev)
{
    offer_to_raid(bdev);
    apply_pending_split(bdev);
    examine_new_bdev(bdev);
    return json_string(bdev->name);
}

void save_bdevs(json_t *calls)
{
    struct bdev *bdev;

    save_examine_options(calls);
    /* First: one that does not fit its base would fail if it came after it, instead of waiting. */
    save_pending_splits(calls);
    save_raid_options(calls);
    save_nvme_drives(calls);
    save_ceph_clusters(calls);
    bdev_foreach (bdev) {
        if (kind_of(bdev)->save)
            kind_of(bdev)->save(bdev, calls);
        save_examine(bdev, calls);
    }
    save_waiting_raids(calls);
    save_limits(calls);
}

void save_settings(json_t *calls)
{
    save_examine_options(calls);
    save_nvme_options(calls);
    save_balancer(calls);
    save_raid_options(calls);
}

void save_bdev_named(const char *name, json_t *calls)
{
    const struct bdev *bdev = bdev_find(name, NULL);

    if (bdev && strcmp(bdev->name, name) != 0)
        bdev = NULL;
    /* A part is saved with its base. */
    if (bdev && bdev->ops != &bdev_split_ops && kind_of(bdev)->save)
        kind_of(bdev)->save(bdev, calls);
    save_raid_named(name, calls);
    save_split_of(name, calls);
    if (bdev) {
        save_examine(bdev, calls);
        save_limit(bdev, calls);
    }
}

static json_t *describe(const struct bdev *bdev)
{
    const struct bdev_kind *kind = kind_of(bdev);
    json_t *specific = json_object(), *users = json_array();
    json_t *alias = bdev->alias[0] ? json_string(bdev->alias) : uuid_to_json(bdev->uuid);
    struct bdev_user *user;
    int writable = !bdev->read_only;

    if (kind->describe)
        json_object_set_new(specific, bdev->ops->kind, kind->describe(bdev));
    TAILQ_FOREACH (user, &(luks_cover_of(bdev) ?: bdev)->users, link)
        json_array_append_new(users, json_string(user->name));

    json_t *types = json_pack("{sb sb sb sb sb}", "read", 1, "write", writable, "unmap", writable,
                              "flush", 1, "write_zeroes", writable);
    json_t *description =
        json_pack("{ss s[o] ss si si sI so sb so sb so so}", "name", bdev->name, "aliases", alias,
                  "product_name", bdev->ops->product, "block_size", bdev->block_size,
                  "physical_block_size", bdev->physical_block_size, "num_blocks",
                  (json_int_t)(bdev_shown_size(bdev) / bdev->block_size), "uuid",
                  uuid_to_json(bdev->uuid), "claimed", !TAILQ_EMPTY(&bdev->users), "claimed_by",
                  users, "zoned", 0, "supported_io_types", types, "driver_specific", specific);
    describe_limits(bdev, description);
    return description;
}

/**
 * Describe all bdevs, or one, waiting up to `timeout` ms for it to appear.
 *
 * @param timeout: ms to wait for that bdev
 * @returns list[Bdev]: a [list](rpc.md#bdevs)
 * @python name
 */
RPC_METHOD(bdev_get_bdevs)
{
    const char *name = NULL;
    uint32_t timeout_ms = 0;
    struct bdev *bdev;

    if (!rpc_parse(params, error, OPTIONAL("name", &name), OPTIONAL("timeout", &timeout_ms)))
        return NULL;
    if (name) {
        uint64_t deadline = clock_ns() + timeout_ms * NS_PER_MS;

        while (!(bdev = bdev_find(name, error)))
            if (!rpc_wait_for_change(deadline))
                return NULL;
        return json_pack("[o]", describe(bdev));
    }

    json_t *list = json_array();
    bdev_foreach (bdev)
        if (!bdev->is_cover)
            json_array_append_new(list, describe(bdev));
    return list;
}

/** Return at once, since a bdev is ready when the call that creates it returns. */
RPC_METHOD_THAT(RPC_LOOKS, bdev_wait_for_examine)
{
    return rpc_parse(params, error) ? json_true() : NULL;
}
