/* Methods that say whose a volume is, and how much of a store it may take. */
#include "bdev/lvol/quota.h"
#include "target/methods/bdev_lvol.h"
#include "target/usage/usage.h"

/** @section Labels and quotas (tenants.md) */

/**
 * Change some labels of a volume or a snapshot, and leave its others.
 *
 * @param labels (object): A string for each key, or null to remove that label
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_set_labels)
{
    struct lvol *lvol;
    const char *name;
    json_t *changes;

    if (!rpc_parse(params, error, REQUIRED("name", &name), REQUIRED("labels", &changes)) ||
        !(lvol = find_volume(name, error)))
        return NULL;

    struct labels labels = lvol->record.labels;
    if (!parse_labels(changes, &labels, error) || lvol_set_labels(lvol, &labels, error) < 0)
        return NULL;
    usage_relabel_users(&lvol->bdev);
    return json_true();
}

/**
 * Bound the space that the volumes and snapshots with a label take of a store.
 *
 * @param uuid, lvs_name: The store, by one of the two
 * @param label: KEY=VALUE. All quotas of a store have the same key
 * @param size_in_mib: 0 removes the quota, if there is one
 * @python lvs_name, label, size_in_mib
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_set_quota)
{
    const char *uuid = NULL, *name = NULL, *text;
    struct lvol_store *store;
    struct label label;
    uint64_t mib;

    if (!rpc_parse(params, error, REQUIRED("label", &text), REQUIRED("size_in_mib", &mib),
                   OPTIONAL("uuid", &uuid), OPTIONAL("lvs_name", &name)) ||
        label_parse(text, &label, error) < 0 || !(store = find_store(uuid, name, error)))
        return NULL;
    return rpc_true_unless(
        lvol_set_quota(store, &label, MIN(mib, BDEV_SIZE_MAX / MIB) * MIB, error));
}

static void add_to(json_t *object, const char *key, json_int_t amount)
{
    json_t *sum = json_object_get(object, key);

    json_integer_set(sum, json_integer_value(sum) + amount);
}

static void describe_quotas(const struct lvol_store *store, json_t *list)
{
    size_t first = json_array_size(list);
    const struct lvol_quota *quota;

    for (uint32_t i = 0; i < store->quota_count; i++) {
        quota = &store->quotas[i];
        json_array_append_new(
            list,
            json_pack("{ss ss++ sI sI si si si}", "lvs_name", store->catalog.name, "label",
                      quota->label.key, "=", quota->label.value, "size", (json_int_t)quota->bytes,
                      "used", (json_int_t)load_relaxed(&quota->used) << store->layout.shift,
                      "volumes", 0, "snapshots", 0, "held_writes", 0));
    }
    lvol_foreach (store, lvol)
        if (lvol->registered && (quota = lvol_quota_for(store, &lvol->record.labels))) {
            json_t *entry = json_array_get(list, first + (quota - store->quotas));

            add_to(entry, lvol->record.flags & LVOL_READ_ONLY ? "snapshots" : "volumes", 1);
            add_to(entry, "held_writes", load_relaxed(&lvol->held_writes));
        }
}

/**
 * Describe the quotas of one store, or of all.
 *
 * @param uuid, lvs_name: The store, by at most one of the two
 * @returns list[Quota]: for each, lvs_name, label, size and used (bytes), and the counts volumes,
 *     snapshots and held_writes
 * @python lvs_name
 */
RPC_METHOD(bdev_lvol_get_quotas)
{
    const char *uuid = NULL, *name = NULL;
    struct lvol_store *store, *only = NULL;

    if (!rpc_parse(params, error, OPTIONAL("uuid", &uuid), OPTIONAL("lvs_name", &name)) ||
        ((uuid || name) && !(only = find_store(uuid, name, error))))
        return NULL;

    json_t *list = json_array();
    TAILQ_FOREACH (store, &lvol_stores, link)
        if (!only || store == only)
            describe_quotas(store, list);
    return list;
}

/**
 * Cap the sizes of a store's writable volumes, together.
 *
 * @param uuid, lvs_name: The store, by one of the two
 * @param percent: Of the store's size. 0 removes the cap
 * @python lvs_name, percent
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_set_max_overcommit)
{
    const char *uuid = NULL, *name = NULL;
    struct lvol_store *store;
    uint32_t percent;

    if (!rpc_parse(params, error, REQUIRED("percent", &percent), OPTIONAL("uuid", &uuid),
                   OPTIONAL("lvs_name", &name)) ||
        !(store = find_store(uuid, name, error)))
        return NULL;
    return rpc_true_unless(lvol_set_max_overcommit(store, percent, error));
}
