/* Operations on volumes. Each is one commit of the catalog, undone in memory if that fails. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/lvol/external.h"
#include "bdev/lvol/quota.h"

int lvol_check_free_name(const struct lvol_store *store, const char *name, struct error *error)
{
    int rc = lvol_check_name("volume", name, error);

    if (rc < 0)
        return rc;
    lvol_foreach (store, lvol)
        if (!(lvol->record.flags & LVOL_HIDDEN) && strcmp(lvol->record.name, name) == 0)
            return fail(error, -EEXIST, "there is already a volume '%s/%s'; choose another name",
                        store->catalog.name, name);
    return 0;
}

static int check_size(const struct lvol_store *store, const struct lvol_record *record,
                      struct error *error)
{
    uint64_t limit = LVOL_VOLUME_CLUSTERS_MAX << store->layout.shift;
    uint32_t block_size = lvol_block_size(store, record);

    if (record->size == 0 || record->size > limit || record->size % block_size)
        return fail(error, -EINVAL,
                    "a volume in store '%s' has whole blocks of %u bytes, from one to %llu MiB",
                    store->catalog.name, block_size, limit / MIB);
    return 0;
}

int lvol_check_writable(const struct lvol *lvol, const char *advice, struct error *error)
{
    if (lvol->record.flags & LVOL_READ_ONLY)
        return fail(error, -EPERM, "volume '%s' is read-only; %s", lvol->bdev.alias, advice);
    return lvol_check_whole(lvol, error);
}

static void set_name(struct lvol_record *record, const char *name)
{
    memset(record->name, 0, sizeof(record->name));
    snprintf(record->name, sizeof(record->name), "%s", name);
}

struct lvol *lvol_add_layer(struct lvol_store *store, struct lvol_record record, const char *name,
                            struct error *error)
{
    uint64_t leaves = lvol_clusters_for(store, record.size) / LVOL_LEAF_ENTRIES;
    struct lvol *lvol = NULL;

    if (store->catalog.next_id == LVOL_LEAKED ||
        (name && store->catalog.record_count == lvol_layers_max(store))) {
        error_format(error, -ENOSPC, "store '%s' has reached its limit of %u volumes and snapshots",
                     store->catalog.name, lvol_layers_max(store));
        return NULL;
    }
    if (name)
        set_name(&record, name);
    if (uuid_is_null(record.uuid))
        uuid_generate_random(record.uuid);
    record.id = store->catalog.next_id++;
    if (!lvol_has_memory(leaves * sizeof(void *)) || !(lvol = lvol_layer_new(store, &record))) {
        error_format(
            error, -ENOMEM,
            "the daemon has too little memory left for another volume or snapshot in store "
            "'%s'; delete some, or raise its limit",
            store->catalog.name);
    } else if (name && !record.transit.state && lvol_register(lvol, error) < 0) {
        lvol_abandon_layer(lvol, NULL);
        lvol = NULL;
    }
    return lvol;
}

void lvol_abandon_layer(struct lvol *created, const struct lvol *lender)
{
    if (created->registered)
        bdev_remove(&created->bdev);
    lvol_layer_free(created, lender, NULL);
}

int lvol_commit_record(struct lvol *lvol, const struct lvol_record *record)
{
    struct lvol_record old = lvol->record;

    lvol->record = *record;

    int rc = lvol_commit(lvol->store);
    if (rc < 0)
        lvol->record = old;
    return rc;
}

int lvol_commit_new(struct lvol *lvol, struct lvol *parent)
{
    uint32_t parent_flags = parent ? parent->record.flags : 0;

    if (parent) {
        parent->record.flags |= LVOL_SNAPSHOT;
        lvol_map_borrow(&lvol->map, &parent->map);
    }
    lvol_set_parent(lvol, parent);
    lvol_layer_insert(lvol);

    int rc = lvol_commit(lvol->store);
    if (rc == 0)
        return 0;
    if (parent)
        parent->record.flags = parent_flags;
    lvol_layer_remove(lvol);
    lvol_abandon_layer(lvol, parent);
    return rc;
}

static int make_record(const struct lvol_store *store, const struct lvol_options *options,
                       struct lvol_record *record, struct error *error)
{
    uint32_t block_size = options->block_size;

    if (block_size &&
        (!is_power_of_two(block_size) || block_size < LVOL_SECTOR || block_size > LVOL_PAGE))
        return fail(error, -EINVAL, "a volume's block_size is 512, 1024, 2048 or 4096");
    *record = (struct lvol_record){.size = options->size,
                                   .flags = options->flags,
                                   .clear = options->clear,
                                   .created = options->created ?: lvol_now(),
                                   .transit = options->transit,
                                   .labels = options->labels};
    if (block_size)
        record->block_shift = __builtin_ctz(block_size);
    else if (options->parent)
        record->block_shift = options->parent->record.block_shift;
    record->encryption = options->parent && !options->encryption.header_bytes
                             ? options->parent->record.encryption
                             : options->encryption;
    uuid_copy(record->uuid, options->uuid);
    uuid_copy(record->taken_of, options->taken_of);
    uuid_copy(record->image_id, options->image_id);
    return check_size(store, record, error);
}

/* Whether a volume with this record may grow by that many clusters. */
static int check_growth(const struct lvol_store *store, const struct lvol_record *record,
                        uint32_t clusters, struct error *error)
{
    uint32_t reserved = record->flags & LVOL_THICK ? clusters : 0;

    return lvol_check_space(store, reserved, error)
               ?: lvol_check_quota(store, &record->labels, reserved, error)
               ?: lvol_check_overcommit(store, clusters, error);
}

int lvol_create(struct lvol_store *store, const struct lvol_options *options, struct lvol **created,
                struct error *error)
{
    struct lvol_record record;
    int rc;

    if ((rc = make_record(store, options, &record, error)) < 0 ||
        (rc = lvol_check_free_name(store, options->name, error)) < 0 ||
        (rc = lvol_begin(store, error)) < 0)
        return rc;
    if (!options->ends_read_only)
        rc = check_growth(store, &record, lvol_clusters_for(store, record.size), error);
    if (rc == 0 && !(*created = lvol_add_layer(store, record, options->name, error)))
        return lvol_end(store, error->code, error);
    return lvol_end(store, rc ?: lvol_commit_new(*created, options->parent), error);
}

int lvol_clone(struct lvol *snapshot, const struct lvol_options *options, struct lvol **created,
               struct error *error)
{
    struct lvol_options clone = {options->name, snapshot->record.size,
                                 .clear = snapshot->record.clear, .parent = snapshot,
                                 .labels = options->labels};

    uuid_copy(clone.uuid, options->uuid);
    if (!(snapshot->record.flags & LVOL_READ_ONLY))
        return fail(error, -EINVAL, "volume '%s' is writable; take a snapshot, and clone that",
                    snapshot->bdev.alias);
    return lvol_create(snapshot->store, &clone, created, error);
}

void lvol_freeze(struct lvol *lvol)
{
    lvol_foreach_entry (lvol, index, entry)
        lvol_map_set(&lvol->map, index, entry);
}

int lvol_await_frozen(struct lvol_store *store)
{
    lvol_quiesce(store);
    return lvol_flush(store, LVOL_FLUSH_FREEZE);
}

/* After a failure, the catalog on the drive may have the layer as a snapshot. */
void lvol_thaw(struct lvol *lvol)
{
    if (!load_relaxed(&lvol->store->failed))
        lvol_foreach_entry (lvol, index, entry)
            if (lvol_own_cluster(lvol, index))
                lvol_map_set(&lvol->map, index, lvol_own_entry(lvol, entry));
}

int lvol_make_room(struct lvol *lvol, uint64_t size, struct error *error)
{
    struct lvol_store *store = lvol->store;
    uint32_t clusters = lvol_clusters_for(store, size);
    uint32_t more = clusters - lvol_clusters_for(store, lvol->record.size);
    void *old;

    if (check_growth(store, &lvol->record, more, error) < 0)
        return error->code;
    if (!lvol_has_memory(clusters / LVOL_LEAF_ENTRIES * sizeof(void *)) ||
        lvol_map_grow(&lvol->map, clusters, &old) < 0)
        return -ENOMEM;
    if (old)
        lvol_barrier();
    free(old);
    return 0;
}

int lvol_resize(struct lvol *lvol, uint64_t size, struct error *error)
{
    struct lvol_store *store = lvol->store;
    struct lvol_record record = lvol->record;
    int rc;

    record.size = size;
    if ((rc = check_size(store, &record, error)) < 0 ||
        (!(record.flags & LVOL_IMPORTING) &&
         (rc = lvol_check_writable(lvol, "resize a clone of it", error)) < 0))
        return rc;
    if (size <= lvol->record.size)
        return bdev_grow(&lvol->bdev, size, error);
    if ((rc = lvol_check_not_source(lvol, "grow", error)) < 0 ||
        (rc = lvol_begin(store, error)) < 0)
        return rc;
    rc = lvol_make_room(lvol, size, error) ?: lvol_commit_record(lvol, &record);
    /* The users may drain their requests, which needs the writer and the worker. */
    return lvol_end(store, rc, error) ?: bdev_grow(&lvol->bdev, size, error);
}

int lvol_rename(struct lvol *lvol, const char *name, struct error *error)
{
    struct lvol_record record = lvol->record;
    int rc;

    if (strcmp(name, record.name) == 0)
        return 0;
    if ((rc = lvol_check_free_name(lvol->store, name, error)) < 0 ||
        (rc = lvol_begin(lvol->store, error)) < 0)
        return rc;
    set_name(&record, name);
    rc = lvol_commit_record(lvol, &record);
    lvol_set_alias(lvol);
    return lvol_end(lvol->store, rc, error);
}

int lvol_set_labels(struct lvol *lvol, const struct labels *labels, struct error *error)
{
    struct lvol_store *store = lvol->store;
    int rc;

    if (memcmp(labels, &lvol->record.labels, sizeof(*labels)) == 0)
        return 0;
    if ((rc = lvol_begin(store, error)) < 0)
        return rc;

    struct lvol_record record = lvol->record;
    record.labels = *labels;
    if ((rc = lvol_commit_record(lvol, &record)) == -EMLINK)
        rc = fail_for(error, -ENOSPC, "limit", "store", store->catalog.name,
                      "store '%s' has no room for more labels; delete volumes, snapshots or labels",
                      store->catalog.name);
    return lvol_end(store, rc, error);
}

static int commit_read_only(struct lvol *lvol, struct lvol_record record)
{
    record.flags |= LVOL_READ_ONLY;
    /* Its UUID may have been chosen, and so may be another image's too. */
    if (uuid_is_null(record.image_id) && !record.transit.state)
        uuid_generate_random(record.image_id);
    lvol_freeze(lvol);

    int rc = lvol_await_frozen(lvol->store) ?: lvol_commit_record(lvol, &record);
    if (rc == 0)
        store_relaxed(&lvol->bdev.read_only, true);
    else
        lvol_thaw(lvol);
    return rc;
}

int lvol_set_read_only(struct lvol *lvol, struct error *error)
{
    const struct bdev_user *user = TAILQ_FIRST(&lvol->bdev.users);

    if (lvol->record.flags & LVOL_READ_ONLY)
        return 0;
    if (user && user->claim != BDEV_CLAIM_READ)
        return fail(error, -EBUSY, "volume '%s' is being written by %s; delete that first",
                    lvol->bdev.alias, user->name);
    return lvol_begin(lvol->store, error)
               ?: lvol_end(lvol->store, commit_read_only(lvol, lvol->record), error);
}

int lvol_finish_import(struct lvol *lvol, struct error *error)
{
    struct lvol_record record = lvol->record;
    int rc = lvol_begin(lvol->store, error);

    if (rc < 0)
        return rc;
    record.flags &= ~LVOL_IMPORTING;
    if (uuid_is_null(record.image_id)) {
        rc = lvol_flush(lvol->store, LVOL_FLUSH_IMPORT) ?: lvol_commit_record(lvol, &record);
    } else {
        record.flags |= LVOL_SNAPSHOT;
        rc = commit_read_only(lvol, record);
    }
    if (rc == 0)
        bdev_close(&lvol->importer);
    return lvol_end(lvol->store, rc, error);
}

int lvol_delete(struct lvol *lvol, struct error *error)
{
    struct lvol_store *store = lvol->store;
    int rc;

    /* The users are drained without the lock, as they need the worker. */
    if ((rc = lvol_check_changeable(store, error)) < 0)
        return rc;
    if (lvol->registered)
        bdev_remove(&lvol->bdev);
    if ((rc = lvol_begin(store, error)) < 0)
        return rc;
    lvol->record.flags |= LVOL_HIDDEN;
    set_name(&lvol->record, "");
    lvol->record.labels = (struct labels){0};
    if (lvol->children && (rc = lvol_commit(store)) < 0)
        return lvol_end(store, rc, error);
    return lvol_end_and_merge(store, error);
}
