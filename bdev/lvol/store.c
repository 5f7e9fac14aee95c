/* The life cycle of a store. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/control.h"
#include "base/dma.h"
#include "bdev/lvol/external.h"
#include "bdev/lvol/transit.h"
#include "bdev/lvol/writer.h"

#define DEFAULT_TABLE_BYTES MIB
/* A backup GPT and some RAID superblocks are at a drive's end. */
#define TAIL_BYTES (2 * MIB)

struct lvol_store_list lvol_stores = TAILQ_HEAD_INITIALIZER(lvol_stores);

static void on_base_removed(struct bdev_user *user)
{
    lvol_store_close(container_of(user, struct lvol_store, user));
}

struct lvol_store *lvol_store_on(const struct bdev *base)
{
    struct bdev_user *user = TAILQ_FIRST(&base->users);

    return user && user->removed == on_base_removed ? container_of(user, struct lvol_store, user)
                                                    : NULL;
}

struct lvol_store *lvol_store_named(const char *name)
{
    struct lvol_store *store;

    TAILQ_FOREACH (store, &lvol_stores, link)
        if (strcmp(store->catalog.name, name) == 0)
            break;
    return store;
}

struct lvol_store *lvol_store_with_uuid(const uuid_t uuid)
{
    struct lvol_store *store;

    TAILQ_FOREACH (store, &lvol_stores, link)
        if (uuid_compare(store->super.uuid, uuid) == 0)
            break;
    return store;
}

bool lvol_store_was_used(const struct lvol_store *store)
{
    lvol_foreach (store, lvol)
        if (lvol->bdev.was_opened && !lvol->importer.bdev)
            return true;
    return load_relaxed(&store->changed);
}

int lvol_store_check_name(const char *name, struct error *error)
{
    const struct lvol_store *other = lvol_store_named(name);

    if (other)
        return fail_for(error, -EEXIST, "exists", "store", name,
                        "there is already a store '%s', on bdev '%s'", name, other->base->name);
    return lvol_check_name("store", name, error) ?: control_claim("store", name, error);
}

int lvol_store_new(struct bdev *base, struct lvol_store **created, struct error *error)
{
    struct lvol_store *store = must_alloc(sizeof(*store));
    struct bdev trial = {0};
    int rc;

    store->base = base;
    store->read_only = base->read_only;
    store->wake_fd = store->bad_super = store->stale_copy = -1;
    snprintf(store->user_name, sizeof(store->user_name), "a store that is being opened");
    store->user = (struct bdev_user){.name = store->user_name, .removed = on_base_removed};
    pthread_mutex_init(&store->mutex, NULL);
    pthread_cond_init(&store->turn_changed, NULL);
    if (base->shared)
        rc =
            fail(error, -EINVAL,
                 "bdev '%s' is shared with another daemon, and so cannot hold a store", base->name);
    else if (base->remote && !base->leaves_no_orphans)
        rc = fail(error, -EINVAL,
                  "bdev '%s' is on Ceph or on an NBD server, and so cannot hold a store",
                  base->name);
    else if (!(store->buffer = dma_alloc(LVOL_BUFFER_BYTES + LVOL_PAGE)))
        rc = fail(error, -ENOMEM, "no memory is left for a store on bdev '%s'", base->name);
    else if ((rc = bdev_inherit(&trial, base, error)) == 0)
        rc = bdev_open(base, &store->user, error);
    if (rc < 0)
        lvol_store_close(store);
    else
        *created = store;
    return rc;
}

int lvol_store_alloc_state(struct lvol_store *store)
{
    if (!(store->layers = calloc(lvol_layers_max(store), sizeof(*store->layers))) ||
        lvol_writer_start(store) < 0 || lvol_lanes_start(store) < 0 ||
        lvol_space_extend(store, 0, store->catalog.cluster_count) < 0 ||
        lvol_slots_reserve(store, store->catalog.cluster_count) < 0)
        return -ENOMEM;
    lvol_areas_mark_used(store, 0);
    return 0;
}

static void name_user(struct lvol_store *store)
{
    snprintf(store->user_name, sizeof(store->user_name), "store '%s'", store->catalog.name);
}

int lvol_store_publish(struct lvol_store *store, struct error *error)
{
    int rc = lvol_worker_start(store, error);

    name_user(store);
    TAILQ_INSERT_TAIL(&lvol_stores, store, link);
    lvol_foreach (store, lvol)
        if (rc == 0 && !(lvol->record.flags & LVOL_HIDDEN))
            rc =
                (lvol->record.transit.state ? lvol_publish_in_transit : lvol_register)(lvol, error);
    lvol_link_sources(store);
    return rc;
}

static void stop_serving(struct lvol_store *store)
{
    store->is_closing = true;
    lvol_movers_stop(store);
    if (store->layers)
        lvol_foreach (store, lvol)
            if (lvol->registered)
                bdev_remove(&lvol->bdev);
    lvol_worker_stop(store);
    if (store->found_notes && store->link.tqe_prev)
        lvol_prepare_change(store);
    /* Nothing depends on this. The tables have copies and the log has none, so it is left empty. */
    if (store->repaired)
        lvol_pause(store);
    lvol_writer_stop(store);
    lvol_lanes_stop(store);
}

void lvol_store_close(struct lvol_store *store)
{
    stop_serving(store);
    if (store->link.tqe_prev)
        TAILQ_REMOVE(&lvol_stores, store, link);
    bdev_close(&store->user);
    for (uint32_t place = store->catalog.record_count; place-- > 0;)
        lvol_layer_free(store->layers[place], store->layers[place]->parent, NULL);
    lvol_link_sources(store);
    lvol_space_free(store);
    if (store->buffer)
        dma_free(store->buffer, LVOL_BUFFER_BYTES + LVOL_PAGE);
    pthread_cond_destroy(&store->turn_changed);
    pthread_mutex_destroy(&store->mutex);
    lvol_forget_replayed(store, false);
    free(store->layers);
    free(store->quotas);
    free(store);
}

/* After this the base holds no store, whatever else is on it. */
static int erase_supers(struct lvol_store *store)
{
    return lvol_write_metadata(store, 0, 2 * LVOL_PAGE, NULL)
               ?: lvol_flush(store, LVOL_FLUSH_ERASE);
}

static int erase_catalogs(struct lvol_store *store)
{
    return lvol_write_metadata(store, 2 * LVOL_PAGE, 2UL * store->super.catalog_bytes, NULL);
}

static int set_geometry(struct lvol_store *store, const struct lvol_store_options *options,
                        struct error *error)
{
    const struct bdev *base = store->base;

    store->super = (struct lvol_super){
        .version = LVOL_VERSION,
        .block_size = base->block_size,
        .cluster_bytes = options->cluster_bytes ?: LVOL_DEFAULT_CLUSTER_BYTES,
        .catalog_bytes = options->catalog_bytes ?: LVOL_DEFAULT_CATALOG_BYTES,
        .table_bytes = options->table_bytes ?: DEFAULT_TABLE_BYTES,
    };
    if (base->block_size > LVOL_PAGE)
        return fail(error, -EINVAL, "a store needs blocks of at most %lu bytes; bdev '%s' has %u",
                    LVOL_PAGE, base->name, base->block_size);
    if (!lvol_geometry_is_valid(&store->super))
        return fail(error, -EINVAL, "cluster_sz must be a power of two from 4 KiB to %llu MiB",
                    LVOL_CLUSTER_BYTES_MAX / MIB);
    store->layout = lvol_layout_of(&store->super);
    if (base->size >> store->layout.shift > LVOL_STORE_CLUSTERS_MAX)
        return fail(error, -EINVAL, "bdev '%s' would have over %llu clusters; raise cluster_sz",
                    base->name, LVOL_STORE_CLUSTERS_MAX);
    if (!lvol_clusters_in(&store->layout, base->size))
        return fail(error, -ENOSPC,
                    "bdev '%s' is too small: with this cluster_sz a store needs %lu bytes",
                    base->name,
                    lvol_offset_of(store, store->layout.header_clusters +
                                              store->layout.table_clusters + 1));
    return 0;
}

static int refuse_used_base(struct lvol_store *store, struct error *error)
{
    char what[LVOL_WHAT_BYTES];
    int rc = lvol_recognise(store, what, error);

    if (rc == 0 && !what[0] && lvol_has_remains(store))
        snprintf(what, sizeof(what), "the remains of a Ringway store");
    if (rc == 0 && what[0])
        return fail_for(error, -EEXIST,
                        strstr(what, "Ringway store") ? "holds_store" : "holds_data", "bdev",
                        store->base->name, "bdev '%s' holds %s; set force to destroy that",
                        store->base->name, what);
    return rc;
}

/* The superblocks go first and come last, so that a crash leaves a whole store or none. */
static int write_empty_store(struct lvol_store *store, bool wipe_tail)
{
    uint64_t size = store->base->size, tail = MIN(size, TAIL_BYTES);
    int rc;

    lvol_table_touch(store, LVOL_OWNERS, 0, lvol_table_sectors(store, LVOL_OWNERS));
    if ((rc = erase_supers(store)) < 0 ||
        (wipe_tail && (rc = lvol_write_metadata(store, size - tail, tail, NULL)) < 0) ||
        (rc = erase_catalogs(store)) < 0 || (rc = lvol_areas_provide(store, true)) < 0 ||
        (rc = lvol_write_super(store, 0)) < 0 || (rc = lvol_write_super(store, 1)) < 0)
        return rc;
    return lvol_flush(store, LVOL_FLUSH_SUPER);
}

static int format(struct lvol_store *store, const struct lvol_store_options *options,
                  struct error *error)
{
    struct lvol_catalog *catalog = &store->catalog;

    memcpy(store->super.magic, LVOL_SUPER_MAGIC, LVOL_MAGIC_BYTES);
    memcpy(catalog->magic, LVOL_CATALOG_MAGIC, LVOL_MAGIC_BYTES);
    uuid_generate_random(store->super.uuid);
    uuid_copy(catalog->uuid, store->super.uuid);
    lvol_seal(store, catalog->seal);
    snprintf(catalog->name, sizeof(catalog->name), "%s", options->name);
    catalog->cluster_count = lvol_clusters_in(&store->layout, store->base->size);
    catalog->next_id = 1;
    catalog->clear = options->clear;
    catalog->on_full = options->on_full;
    store->part_shift = catalog->part_shift = options->part_bytes
                                                  ? (unsigned)__builtin_ctz(options->part_bytes)
                                                  : lvol_default_part_shift(&store->layout);
    if (lvol_store_alloc_state(store) < 0)
        return fail(error, -ENOMEM, "no memory is left for a table of %u clusters",
                    catalog->cluster_count);
    store->changed = store->repaired = true;
    return lvol_begin(store, error)
               ?: lvol_end(store, write_empty_store(store, options->force), error);
}

int lvol_store_create(struct bdev *base, const struct lvol_store_options *options,
                      struct lvol_store **created, struct error *error)
{
    struct lvol_store *store = lvol_store_on(base);
    int rc;

    if (store)
        return fail(error, -EEXIST, "bdev '%s' holds store '%s', which is open; delete that first",
                    base->name, store->catalog.name);
    if (base->read_only)
        return fail(error, -EROFS, "bdev '%s' is read-only", base->name);
    if ((rc = lvol_store_check_name(options->name, error)) < 0 ||
        (rc = lvol_store_new(base, &store, error)) < 0)
        return rc;
    if ((rc = set_geometry(store, options, error)) < 0 ||
        (!options->force && (rc = refuse_used_base(store, error)) < 0) ||
        (rc = format(store, options, error)) < 0 || (rc = lvol_store_publish(store, error)) < 0)
        lvol_store_close(store);
    else
        *created = store;
    return rc;
}

static const struct bdev_user *user_of(const struct lvol *lvol)
{
    const struct bdev_user *user = TAILQ_FIRST(&lvol->bdev.users);

    return user == &lvol->importer ? NULL : user;
}

int lvol_store_check_unused(const struct lvol_store *store, bool force, struct error *error)
{
    int rc = bdev_check_no_vm(store->base, force, error);

    if (rc < 0 || force)
        return rc;
    lvol_foreach (store, lvol)
        if (lvol->mover || lvol->record.transit.state)
            return fail_for(error, -EBUSY, "in_transit", "store", store->catalog.name,
                            "volume '%s/%s' is being moved, or its move has not been resolved; "
                            "wait for that, or give 'force'",
                            store->catalog.name, lvol->record.name);
    lvol_foreach (store, lvol)
        if (user_of(lvol))
            return fail_for(error, -EBUSY, "in_use", "bdev", lvol->bdev.alias,
                            "volume '%s' is in use by %s; delete that first, or give 'force'",
                            lvol->bdev.alias, user_of(lvol)->name);
    return 0;
}

int lvol_store_delete(struct lvol_store *store, struct error *error)
{
    int rc;

    /* As for a volume, the users are drained without the lock. */
    if ((rc = lvol_check_changeable(store, error)) < 0)
        return rc;
    lvol_movers_stop(store);
    lvol_foreach (store, lvol)
        if (user_of(lvol))
            bdev_evict_users(&lvol->bdev);
    if ((rc = lvol_begin(store, error)) < 0)
        return rc;
    /* The catalogs hold the seal, which a guest that gets this drive must not learn. */
    rc = erase_supers(store) ?: erase_catalogs(store) ?: lvol_flush(store, LVOL_FLUSH_ERASE);
    if ((rc = lvol_end(store, rc, error)) == 0)
        lvol_store_close(store);
    return rc;
}

int lvol_store_rename(struct lvol_store *store, const char *name, struct error *error)
{
    char *field = store->catalog.name, old[LVOL_NAME_BYTES];
    int rc;

    if (strcmp(name, field) == 0)
        return 0;
    /* The old name is taken again if the commit fails. */
    if ((rc = control_claim("store", field, error)) < 0 ||
        (rc = lvol_store_check_name(name, error)) < 0 || (rc = lvol_begin(store, error)) < 0)
        return rc;
    memcpy(old, field, sizeof(old));
    memset(field, 0, sizeof(old));
    snprintf(field, sizeof(old), "%s", name);
    if ((rc = lvol_commit(store)) < 0)
        memcpy(field, old, sizeof(old));
    name_user(store);
    lvol_foreach (store, lvol)
        lvol_set_alias(lvol);
    return lvol_end(store, rc, error);
}

int lvol_store_set_on_full(struct lvol_store *store, enum lvol_on_full on_full, struct error *error)
{
    uint8_t old = store->catalog.on_full;
    int rc = old == on_full ? 0 : lvol_begin(store, error);

    if (rc < 0 || old == on_full)
        return rc;
    store->catalog.on_full = on_full;
    if ((rc = lvol_commit(store)) < 0)
        store->catalog.on_full = old;
    return lvol_end(store, rc, error);
}

int lvol_store_grow(struct lvol_store *store, struct error *error)
{
    uint32_t old_count = store->catalog.cluster_count;
    uint32_t cluster_count = lvol_clusters_in(&store->layout, store->base->size);
    uint32_t old_sectors = lvol_table_sectors(store, LVOL_OWNERS);
    int rc;

    if (cluster_count <= old_count)
        return 0;
    if ((rc = lvol_begin(store, error)) < 0)
        return rc;
    if (!lvol_has_memory(cluster_count * sizeof(*store->owners)) ||
        lvol_slots_reserve(store, cluster_count) < 0 ||
        lvol_space_extend(store, old_count, cluster_count) < 0)
        return lvol_end(store, -ENOMEM, error);
    store->catalog.cluster_count = cluster_count;
    lvol_table_touch(store, LVOL_OWNERS, old_sectors, lvol_table_sectors(store, LVOL_OWNERS));
    return lvol_end(store, lvol_areas_provide(store, true), error);
}
