/* Methods for volume stores. */
#include <string.h>

#include "base/control.h"
#include "bdev/lvol/quota.h"
#include "target/methods/bdev_lvol.h"
#include "target/methods/examine.h"
#include "target/objects/guard.h"
#include "target/objects/store_record.h"

/** @section Volume stores (volumes.md) */

static const char *const clear_methods[] = {[LVOL_CLEAR_DEFAULT] = "unmap",
                                            [LVOL_CLEAR_NONE] = "none",
                                            [LVOL_CLEAR_UNMAP] = "unmap",
                                            [LVOL_CLEAR_ZEROES] = "write_zeroes"};

const char *clear_method_name(enum lvol_clear clear)
{
    return clear & 3 ? clear_methods[clear & 3] : NULL;
}

bool parse_clear_method(const char *text, enum lvol_clear *clear, struct error *error)
{
    *clear = LVOL_CLEAR_DEFAULT;
    for (int method = LVOL_CLEAR_NONE; text && method <= LVOL_CLEAR_ZEROES; method++)
        if (strcasecmp(text, clear_methods[method]) == 0)
            *clear = method;
    if (text && !*clear)
        error_format(error, -EINVAL, "clear_method must be none, unmap or write_zeroes");
    return !text || *clear;
}

static const char *const on_full_names[] = {
    [LVOL_ON_FULL_WAIT] = "wait", [LVOL_ON_FULL_ERROR] = "error"};

static bool parse_on_full(const char *text, enum lvol_on_full *on_full, struct error *error)
{
    for (*on_full = 0; *on_full < ARRAY_SIZE(on_full_names); ++*on_full)
        if (strcasecmp(text, on_full_names[*on_full]) == 0)
            return true;
    error_format(error, -EINVAL, "on_full must be wait or error");
    return false;
}

int claim_store(struct lvol_store *store, struct error *error)
{
    return bdev_claim(store->base, error) ?: control_claim("store", store->catalog.name, error);
}

struct lvol_store *find_store(const char *uuid_text, const char *name, struct error *error)
{
    struct lvol_store *store;
    uuid_t uuid;

    if (!uuid_text == !name) {
        error_format(error, -EINVAL, "give either the store's UUID or lvs_name");
        return NULL;
    }
    if (!parse_uuid(uuid_text, uuid, error))
        return NULL;
    TAILQ_FOREACH (store, &lvol_stores, link)
        if (name ? strcmp(store->catalog.name, name) == 0 : !uuid_compare(store->super.uuid, uuid))
            return claim_store(store, error) < 0 ? NULL : store;
    fail_for(error, -ENODEV, "not_found", "store", name ?: uuid_text,
             "there is no store '%.140s'; bdev_lvol_get_lvstores lists them, and bdev_examine "
             "opens a bdev's store or says why it cannot",
             name ?: uuid_text);
    return NULL;
}

struct lvol_store *parse_store_to_remove(json_t *params, struct error *error)
{
    const char *uuid = NULL, *name = NULL;
    struct lvol_store *store;
    bool force = false;

    if (!rpc_parse(params, error, OPTIONAL("uuid", &uuid), OPTIONAL("lvs_name", &name),
                   OPTIONAL("force", &force)) ||
        !(store = find_store(uuid, name, error)) ||
        lvol_store_check_unused(store, force, error) < 0)
        return NULL;
    return store;
}

/**
 * Create a store. `force` destroys what the bdev holds.
 *
 * @param cluster_sz: Bytes, by default 1 MiB
 * @param on_full: `wait` (the default) or `error`
 * @returns str: the UUID
 */
RPC_METHOD(bdev_lvol_create_lvstore)
{
    struct lvol_store_options options = {0};
    const char *base_name, *clear = NULL, *on_full = on_full_names[LVOL_ON_FULL_WAIT];
    struct lvol_store *store;
    struct bdev *base;

    if (!rpc_parse(params, error, REQUIRED("bdev_name", &base_name),
                   REQUIRED("lvs_name", &options.name),
                   OPTIONAL("cluster_sz", &options.cluster_bytes), OPTIONAL("clear_method", &clear),
                   OPTIONAL("force", &options.force), OPTIONAL("on_full", &on_full),
                   IGNORED("num_md_pages_per_cluster_ratio"), IGNORED("md_page_size")) ||
        !parse_clear_method(clear, &options.clear, error) ||
        !parse_on_full(on_full, &options.on_full, error) || !(base = bdev_find(base_name, error)))
        return NULL;

    const json_t *record = options.force ? NULL : find_store_record(base, options.name);
    if (record)
        return rpc_true_unless(refuse_for_record(
            record, -EEXIST, "set force to give it up and make a new one", error));
    if (lvol_store_create(base, &options, &store, error) < 0)
        return NULL;
    forget_stores(base, options.name, error);
    forget_unopened(base);
    return uuid_to_json(store->super.uuid);
}

/**
 * Destroy a store, with all its volumes.
 *
 * @param uuid, lvs_name: The store, by one of the two
 * @returns None: true. Without `force`, refused while a volume is in use
 * @python lvs_name
 */
RPC_METHOD(bdev_lvol_delete_lvstore)
{
    struct lvol_store *store = parse_store_to_remove(params, error);

    return store ? rpc_true_unless(lvol_store_delete(store, error)) : NULL;
}

/**
 * Grow a store to the present size of its bdev.
 *
 * @param uuid, lvs_name: The store, by one of the two
 * @returns None: true. Rescan the bdev first
 * @python lvs_name
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_grow_lvstore)
{
    const char *uuid = NULL, *name = NULL;
    struct lvol_store *store;

    if (!rpc_parse(params, error, OPTIONAL("uuid", &uuid), OPTIONAL("lvs_name", &name)) ||
        !(store = find_store(uuid, name, error)))
        return NULL;
    return rpc_true_unless(lvol_store_grow(store, error));
}

/**
 * Choose whether a write that finds no room should "wait", or end in an "error".
 *
 * @param uuid, lvs_name: The store, by one of the two
 * @returns None: true. It is kept in the store
 * @python lvs_name, on_full
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_set_on_full)
{
    const char *uuid = NULL, *name = NULL, *text;
    enum lvol_on_full on_full;
    struct lvol_store *store;

    if (!rpc_parse(params, error, REQUIRED("on_full", &text), OPTIONAL("uuid", &uuid),
                   OPTIONAL("lvs_name", &name)) ||
        !parse_on_full(text, &on_full, error) || !(store = find_store(uuid, name, error)))
        return NULL;
    return rpc_true_unless(lvol_store_set_on_full(store, on_full, error));
}

/** Rename a store, which changes its volumes' aliases. */
RPC_METHOD(bdev_lvol_rename_lvstore)
{
    const char *old_name, *new_name;
    struct lvol_store *store;

    if (!rpc_parse(params, error, REQUIRED("old_name", &old_name),
                   REQUIRED("new_name", &new_name)) ||
        !(store = find_store(NULL, old_name, error)) ||
        check_store_name_unrecorded(new_name, error) < 0)
        return NULL;
    return rpc_true_unless(lvol_store_rename(store, new_name, error));
}

static json_t *describe(const struct lvol_store *store)
{
    struct lvol_space space = lvol_store_space(store);
    const char *state = load_relaxed(&store->failed) ? "failed"
                        : store->salvaged            ? "salvaged"
                        : store->read_only           ? "read_only"
                                                     : "online";
    json_int_t provisioned = (json_int_t)lvol_provisioned_clusters(store), held = 0, damaged = 0;

    lvol_foreach (store, lvol) {
        held += load_relaxed(&lvol->held_writes);
        damaged += lvol->registered && load_relaxed(&lvol->doubt_floor);
    }
    return json_pack(
        "{so ss ss si si si si sI si sI sI ss ss ss sI sf sI si si sI}", "uuid",
        uuid_to_json(store->super.uuid), "name", store->catalog.name, "base_bdev",
        store->base->name, "total_data_clusters", space.total, "free_clusters", space.free,
        "block_size", store->super.block_size, "cluster_size", store->super.cluster_bytes,
        "max_growable_size", (json_int_t)LVOL_STORE_CLUSTERS_MAX * store->super.cluster_bytes,
        "reserved_clusters", space.reserved, "provisioned_clusters", provisioned, "no_space_errors",
        (json_int_t)load_relaxed(&store->no_space_errors), "clear_method",
        clear_methods[store->catalog.clear & 3], "state", state, "on_full",
        on_full_names[store->catalog.on_full != LVOL_ON_FULL_WAIT], "held_writes", held,
        "overcommit", (double)provisioned / MAX(space.total, 1), "damaged_volumes", damaged,
        "leaked_clusters", load_relaxed(&store->leaked_clusters), "format",
        1 + load_relaxed(&store->is_new_format), "max_overcommit_percent",
        (json_int_t)store->catalog.max_overcommit);
}

/**
 * Describe one open store, or all.
 *
 * @param uuid, lvs_name: The store, by at most one of the two
 * @returns list[Store]: a [list](volumes.md#methods-for-stores)
 * @python lvs_name
 */
RPC_METHOD(bdev_lvol_get_lvstores)
{
    const char *uuid = NULL, *name = NULL;
    struct lvol_store *store;

    if (!rpc_parse(params, error, OPTIONAL("uuid", &uuid), OPTIONAL("lvs_name", &name)))
        return NULL;
    if (uuid || name)
        return (store = find_store(uuid, name, error)) ? json_pack("[o]", describe(store)) : NULL;

    json_t *list = json_array();
    TAILQ_FOREACH (store, &lvol_stores, link)
        json_array_append_new(list, describe(store));
    return list;
}
