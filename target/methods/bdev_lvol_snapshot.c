/* Methods that take snapshots, and that go back to one. */
#include <stdlib.h>

#include "bdev/core/children.h"
#include "bdev/layers/split.h"
#include "target/luks/volume.h"
#include "target/methods/bdev_lvol.h"

/** @section Volumes (volumes.md) */

/* Sets `created` if the call is a repetition. The item points to `labels` afterwards. */
static bool parse_snapshot_item(json_t *params, struct lvol_snapshot *item, struct labels *labels,
                                struct error *error)
{
    struct newcomer given = {0};
    const char *name;

    *item = (struct lvol_snapshot){.labels = labels};
    if (!rpc_parse(params, error, REQUIRED("lvol_name", &name),
                   REQUIRED("snapshot_name", &item->name), OPTIONAL("thin_provision", &item->thins),
                   NEWCOMER_PARAMS(given)) ||
        !(item->lvol = find_volume(name, error)))
        return false;

    const struct lvol_record *volume = &item->lvol->record;
    *labels = labels_inherited(&volume->labels);
    return parse_newcomer(&given, item->uuid, labels, error) &&
           find_earlier(item->lvol->store, item->name, &given, &item->created, error) == 0 &&
           (!item->created ||
            check_alike(item->created, !uuid_compare(item->created->record.taken_of, volume->uuid),
                        "origin", error) == 0);
}

/**
 * Take a snapshot. `thin_provision` lets a thick volume turn thin.
 *
 * @param lvol_uuid: Its UUID. The call is then [safe to repeat](tenants.md#retries)
 * @param labels (object of strings): Labels beside the volume's, or in their place
 * @param exist_ok: Makes it safe to repeat without `lvol_uuid`
 * @returns str: the UUID
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_snapshot)
{
    struct lvol_snapshot item;
    struct labels labels;

    if (!parse_snapshot_item(params, &item, &labels, error))
        return NULL;
    if (item.created)
        return json_string(item.created->bdev.name);
    return lvol_snapshot_group(&item, 1, error) < 0 ? NULL : announce_bdev(&item.created->bdev);
}

/* If only some are there already, the rest cannot be of their instant, and a name is refused. */
static json_t *take_group(json_t *list, struct labels *labels, struct error *error)
{
    struct lvol_snapshot items[LVOL_GROUP_MAX];
    bool is_repeated = true;
    size_t count;
    json_t *item;

    json_array_foreach (list, count, item) {
        if (!json_is_object(item))
            return rpc_true_unless(fail(
                error, -EINVAL, "each of 'snapshots' must have a lvol_name and a snapshot_name"));
        if (!parse_snapshot_item(item, &items[count], &labels[count], error))
            return NULL;
        is_repeated &= items[count].created != NULL;
    }
    if (!is_repeated && lvol_snapshot_group(items, count, error) < 0)
        return NULL;

    json_t *uuids = json_array();
    for (size_t i = 0; i < count; i++) {
        struct bdev *bdev = &items[i].created->bdev;

        json_array_append_new(uuids, is_repeated ? json_string(bdev->name) : announce_bdev(bdev));
    }
    return uuids;
}

/**
 * Take snapshots of several volumes at one instant.
 *
 * @param snapshots (list): Objects with the parameters of `bdev_lvol_snapshot`
 * @returns list[str]: the UUIDs
 * @python by hand
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_snapshot_group)
{
    json_t *list;

    if (!rpc_parse(params, error, REQUIRED("snapshots", &list)))
        return NULL;
    if (!json_array_size(list) || json_array_size(list) > LVOL_GROUP_MAX)
        return rpc_true_unless(
            fail(error, -EINVAL, "'snapshots' must be a list of 1 to %d objects", LVOL_GROUP_MAX));

    struct labels *labels = must_alloc(json_array_size(list) * sizeof(*labels));
    json_t *uuids = take_group(list, labels, error);

    free(labels);
    return uuids;
}

/* A controller with no VM remembers nothing of its disk's contents. Any other user might. */
static int check_unused(const struct bdev *bdev, const char *volume, struct error *error)
{
    const struct bdev_user *user;
    const struct bdev_edge *edge = TAILQ_FIRST(&bdev->parents);
    bool is_layer = edge && (edge->parent->ops == &bdev_split_ops || edge->parent->is_cover);

    TAILQ_FOREACH (user, &bdev->users, link) {
        if (user->vms && user->vms->count(user->vms))
            return fail_for(
                error, -EBUSY, "vm_connected", "bdev", volume,
                "a VM is connected to %s, and its disk '%s' would change under it; stop "
                "the VM or detach the disk first",
                user->name, volume);
        if (!user->vms && !is_layer)
            return fail_for(error, -EBUSY, "in_use", "bdev", volume,
                            "volume '%s' is in use by %s; end that first", volume, user->name);
    }
    bdev_foreach_parent (edge, bdev)
        if (check_unused(edge->parent, volume, error) < 0)
            return error->code;
    return 0;
}

/* By its UUID or alias, or by its name alone. */
static struct lvol *find_snapshot(const struct lvol *lvol, const char *name, struct error *error)
{
    char alias[2 * NAME_BYTES];

    snprintf(alias, sizeof(alias), "%s/%s", lvol->store->catalog.name, name);
    return find_volume(bdev_find(alias, NULL) ? alias : name, error);
}

/** Drop all that was written to a volume since one of its snapshots. */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_rollback)
{
    const char *name, *snapshot_name;
    struct lvol *lvol, *snapshot;

    if (!rpc_parse(params, error, REQUIRED("name", &name),
                   REQUIRED("snapshot_name", &snapshot_name)) ||
        !(lvol = find_volume(name, error)) ||
        !(snapshot = find_snapshot(lvol, snapshot_name, error)) ||
        check_unused(&lvol->bdev, lvol->bdev.alias, error) < 0)
        return NULL;

    const struct bdev_user *job = TAILQ_FIRST(&lvol->bdev.passive_users);
    if (job)
        return rpc_true_unless(fail_for(error, -EBUSY, "in_use", "bdev", lvol->bdev.alias,
                                        "volume '%s' is in use by %s; end that first",
                                        lvol->bdev.alias, job->name));
    return rpc_true_unless(rollback_keeping_keys(lvol, snapshot, error));
}
