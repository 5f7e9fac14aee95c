/* Methods for logical volumes. They are kept in their store, so there is nothing to save. */
#include "target/methods/bdev_lvol.h"

#include "bdev/lvol/transit.h"
#include "target/luks/volume.h"
#include "target/rpc/reasons.h"

/** @section Volumes (volumes.md) */

struct lvol *find_volume(const char *name, struct error *error)
{
    struct bdev *bdev = find_bdev_of_kind(name, &lvol_ops, error);

    return bdev && lvol_check_still(lvol_of(bdev), error) == 0 ? lvol_of(bdev) : NULL;
}

static struct lvol *parse_volume(json_t *params, struct error *error)
{
    const char *name;

    return rpc_parse(params, error, REQUIRED("name", &name)) ? find_volume(name, error) : NULL;
}

/* As in SPDK, a size is rounded up to whole clusters. */
static uint64_t size_from_mib(const struct lvol_store *store, uint64_t mib)
{
    return align_up(MIN(mib, BDEV_SIZE_MAX / MIB) * MIB, store->super.cluster_bytes);
}

static int check_created_alike(const struct lvol *earlier, const struct lvol_options *options,
                               struct error *error)
{
    const struct lvol_record *record = &earlier->record;
    uint32_t block_size = options->block_size ?: earlier->store->super.block_size;
    bool is_same_type = (record->flags & (LVOL_THICK | LVOL_READ_ONLY)) == options->flags;

    return check_alike(earlier, bdev_shown_size(&earlier->bdev) == options->size, "size", error)
               ?: check_alike(earlier, earlier->bdev.block_size == block_size, "block size", error)
               ?: check_alike(earlier, is_same_type, "type", error)
               ?: check_alike(earlier, !lvol_cloned_from(earlier), "origin", error);
}

/**
 * Create a volume.
 *
 * @param uuid, lvs_name: The store, by one of the two
 * @param lvol_uuid: Its UUID. The call is then [safe to repeat](tenants.md#retries)
 * @param labels (object of strings): Its [labels](tenants.md#labels)
 * @param exist_ok: Makes it safe to repeat without `lvol_uuid`
 * @returns str: the UUID
 * @python lvs_name, lvol_name, size_in_mib
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_create)
{
    const char *uuid = NULL, *store_name = NULL, *clear = NULL;
    struct lvol_options options = {0};
    struct newcomer given = {0};
    struct lvol_store *store;
    struct lvol *lvol;
    bool thin = false;
    uint64_t mib;

    if (!rpc_parse(params, error, REQUIRED("lvol_name", &options.name),
                   REQUIRED("size_in_mib", &mib), OPTIONAL("uuid", &uuid),
                   OPTIONAL("lvs_name", &store_name), OPTIONAL("thin_provision", &thin),
                   OPTIONAL("clear_method", &clear), OPTIONAL("block_size", &options.block_size),
                   NEWCOMER_PARAMS(given)) ||
        !parse_clear_method(clear, &options.clear, error) ||
        !parse_newcomer(&given, options.uuid, &options.labels, error) ||
        !(store = find_store(uuid, store_name, error)) ||
        find_earlier(store, options.name, &given, &lvol, error) < 0)
        return NULL;
    options.size = size_from_mib(store, mib);
    options.flags = thin ? 0 : LVOL_THICK;
    if (lvol)
        return check_created_alike(lvol, &options, error) < 0 ? NULL : json_string(lvol->bdev.name);
    return lvol_create(store, &options, &lvol, error) < 0 ? NULL : announce_bdev(&lvol->bdev);
}

/**
 * Make a writable clone of a snapshot.
 *
 * @param snapshot_name: Any read-only volume
 * @param lvol_uuid: Its UUID. The call is then [safe to repeat](tenants.md#retries)
 * @param labels (object of strings): Its labels. It has none of the snapshot's
 * @param exist_ok: Makes it safe to repeat without `lvol_uuid`
 * @returns str: the UUID
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_clone)
{
    struct lvol_options options = {0};
    struct newcomer given = {0};
    struct lvol *snapshot, *created;
    const char *snapshot_name;

    if (!rpc_parse(params, error, REQUIRED("snapshot_name", &snapshot_name),
                   REQUIRED("clone_name", &options.name), NEWCOMER_PARAMS(given)) ||
        !parse_newcomer(&given, options.uuid, &options.labels, error) ||
        !(snapshot = find_volume(snapshot_name, error)) ||
        find_earlier(snapshot->store, options.name, &given, &created, error) < 0)
        return NULL;
    if (!created)
        return lvol_clone(snapshot, &options, &created, error) < 0 ? NULL
                                                                   : announce_bdev(&created->bdev);
    return check_alike(created,
                       created->parent == snapshot || lvol_cloned_from(created) == snapshot,
                       "origin", error) < 0
               ? NULL
               : json_string(created->bdev.name);
}

/**
 * Grow a volume.
 *
 * @returns None: true. It only grows, and the guest is told
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_resize)
{
    struct lvol *lvol;
    const char *name;
    uint64_t mib;

    if (!rpc_parse(params, error, REQUIRED("name", &name), REQUIRED("size_in_mib", &mib)) ||
        !(lvol = find_volume(name, error)))
        return NULL;
    return rpc_true_unless(lvol_resize(
        lvol, size_from_mib(lvol->store, mib) + lvol->record.encryption.header_bytes, error));
}

/** Rename a volume. `new_name` is without the store's. */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_rename)
{
    const char *old_name, *new_name;
    struct lvol *lvol;

    if (!rpc_parse(params, error, REQUIRED("old_name", &old_name),
                   REQUIRED("new_name", &new_name)) ||
        !(lvol = find_volume(old_name, error)))
        return NULL;
    return rpc_true_unless(lvol_rename(lvol, new_name, error));
}

/**
 * Delete a volume or a snapshot. Its clones are not affected.
 *
 * @param missing_ok: Succeed if it has [surely gone](tenants.md#retries) already
 * @param lvs_name: With `missing_ok` and a UUID: the only store that it can have been in
 * @returns None: true. Without `force`, refused while a VM is connected. A controller that serves
 *     it loses its disk
 */
RPC_METHOD(bdev_lvol_delete)
{
    struct lvol *lvol;
    const char *name, *store_name = NULL;
    bool force = false, missing_ok = false;

    if (!rpc_parse(params, error, REQUIRED("name", &name), OPTIONAL("force", &force),
                   OPTIONAL("missing_ok", &missing_ok), OPTIONAL("lvs_name", &store_name)))
        return NULL;
    if (missing_ok && !bdev_find(name, NULL))
        return rpc_true_unless(check_surely_gone(name, store_name, error));
    if (!(lvol = find_volume(name, error)) || bdev_check_no_vm(&lvol->bdev, force, error) < 0)
        return NULL;
    return rpc_true_unless(lvol_delete(lvol, error));
}

/**
 * Make a volume read-only, for good.
 *
 * @returns None: true. It is refused while the volume has a writer
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_set_read_only)
{
    struct lvol *lvol = parse_volume(params, error);

    return lvol ? rpc_true_unless(lvol_set_read_only(lvol, error)) : NULL;
}

static int is(const struct lvol *lvol, enum lvol_flag flag)
{
    return (lvol->record.flags & flag) != 0;
}

/* The volume that a snapshot was taken of. Its name is null once it has gone. */
static json_t *describe_source(const struct lvol *lvol)
{
    char uuid[UUID_STR_LEN];

    if (uuid_is_null(lvol->record.taken_of))
        return json_null();
    uuid_unparse_lower(lvol->record.taken_of, uuid);

    const struct bdev *bdev = bdev_find(uuid, NULL);
    return json_pack("{ss ss?}", "uuid", uuid, "name",
                     bdev && bdev->ops == &lvol_ops ? lvol_of(bdev)->record.name : NULL);
}

/* A lazy image's source, or null. */
static json_t *describe_external(const struct lvol *lvol)
{
    static const char *const states[] = {"missing", "unreadable", "checking", "ok", "changed"};
    const struct lvol *layer = lvol_external_layer(lvol);

    if (!layer)
        return json_null();
    return json_pack("{so so ss}", "name",
                     text_to_json(lvol->joined ? bdev_title(lvol->joined) : layer->record.name),
                     "uuid", uuid_to_json(layer->record.source.uuid), "state",
                     states[lvol_source_state(lvol)]);
}

static bool is_damaged(const struct lvol *lvol)
{
    return load_relaxed(&lvol->doubt_floor) || lvol->store->guessing;
}

static bool is_degraded(const struct lvol *lvol)
{
    enum lvol_source_state state = lvol_source_state(lvol);

    return is_damaged(lvol) || (state != LVOL_SOURCE_GOOD && state != LVOL_SOURCE_CHECKING);
}

static json_t *describe_volume(const struct lvol *lvol, bool with_usage)
{
    const struct lvol_store *store = lvol->store;
    const struct lvol *origin = lvol_origin(lvol);

    return json_pack(
        "{ss ss ss sb sb sb sb sb si s{ss so} sI si sb sb ss? si so so si so? ss? so sb so so}",
        "alias", lvol->bdev.alias, "uuid", lvol->bdev.name, "name", lvol->record.name,
        "is_thin_provisioned", !is(lvol, LVOL_THICK), "is_snapshot", is(lvol, LVOL_SNAPSHOT),
        "is_clone", origin != NULL, "is_esnap_clone", !origin && lvol_external_layer(lvol),
        "is_degraded", is_degraded(lvol), "num_allocated_clusters", lvol_allocated_clusters(lvol),
        "lvs", "name", store->catalog.name, "uuid", uuid_to_json(store->super.uuid), "size",
        (json_int_t)bdev_shown_size(&lvol->bdev), "num_written_clusters",
        load_relaxed(&lvol->owned), "is_read_only", lvol->bdev.read_only, "is_importing",
        is(lvol, LVOL_IMPORTING), "base_snapshot", origin ? origin->record.name : NULL,
        "block_size", lvol->bdev.block_size, "created",
        lvol->record.created ? json_integer((json_int_t)lvol->record.created) : json_null(),
        "snapshot_of", describe_source(lvol), "held_writes", load_relaxed(&lvol->held_writes),
        "exclusive_clusters", with_usage ? json_integer(lvol_exclusive_clusters(lvol)) : NULL,
        "clear_method", clear_method_name(lvol->record.clear), "source", describe_external(lvol),
        "is_damaged", is_damaged(lvol), "labels", labels_to_json(&lvol->record.labels),
        "encryption", encryption_to_json(lvol));
}

/**
 * Describe the volumes of one store, or of all. `usage` fills in `exclusive_clusters`.
 *
 * @param lvs_uuid, lvs_name: The store, by at most one of the two
 * @returns list[Volume]: a [list](volumes.md#methods-for-volumes)
 * @python lvs_name
 */
RPC_METHOD(bdev_lvol_get_lvols)
{
    const char *uuid = NULL, *name = NULL;
    struct lvol_store *store, *only = NULL;
    bool with_usage = false;

    if (!rpc_parse(params, error, OPTIONAL("lvs_uuid", &uuid), OPTIONAL("lvs_name", &name),
                   OPTIONAL("usage", &with_usage)) ||
        ((uuid || name) && !(only = find_store(uuid, name, error))))
        return NULL;

    json_t *list = json_array();
    TAILQ_FOREACH (store, &lvol_stores, link)
        lvol_foreach (store, lvol)
            if (lvol->registered && (!only || store == only))
                json_array_append_new(list, describe_volume(lvol, with_usage));
    return list;
}

static json_t *describe(const struct bdev *bdev)
{
    const struct lvol *lvol = lvol_of(bdev), *origin = lvol_origin(lvol);
    const struct lvol_store *store = lvol->store;
    const struct lvol *external = origin ? NULL : lvol_external_layer(lvol);
    json_t *clones = lvol->children ? json_array() : NULL;

    if (clones)
        lvol_foreach (store, other)
            if (other->registered && lvol_origin(other) == lvol)
                json_array_append_new(clones, json_string(other->record.name));
    return json_pack("{so ss sb si sb sb ss* so* sb so* so*}", "lvol_store_uuid",
                     uuid_to_json(store->super.uuid), "base_bdev", store->base->name,
                     "thin_provision", !is(lvol, LVOL_THICK), "num_allocated_clusters",
                     lvol_allocated_clusters(lvol), "snapshot", is(lvol, LVOL_SNAPSHOT), "clone",
                     origin != NULL, "base_snapshot", origin ? origin->record.name : NULL, "clones",
                     clones, "esnap_clone", external != NULL, "external_snapshot_name",
                     external ? uuid_to_json(external->record.source.uuid) : NULL, "encryption",
                     lvol_is_encrypted(lvol) ? encryption_to_json(lvol) : NULL);
}

__attribute__((constructor)) static void register_kind(void)
{
    static struct bdev_kind kind = {&lvol_ops, describe};

    bdev_kind_register(&kind);
}
