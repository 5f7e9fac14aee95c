/* The layers of a store in memory. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/available_memory.h"
#include "bdev/lvol/external.h"

/* What must be left for threads, connections and all that is not refused for lack of memory. */
#define SPARE_MEMORY_BYTES (16 * MIB)

bool lvol_has_memory(uint64_t bytes)
{
    return available_memory_bytes() >= bytes + SPARE_MEMORY_BYTES;
}

uint64_t lvol_now(void)
{
    return time(NULL);
}

struct lvol *lvol_layer_new(struct lvol_store *store, const struct lvol_record *record)
{
    struct lvol *lvol = aligned_alloc(CACHE_LINE, align_up(sizeof(*lvol), CACHE_LINE));
    void *none;

    if (!lvol)
        return NULL;
    *lvol = (struct lvol){.store = store, .record = *record};
    if (lvol_map_grow(&lvol->map, lvol_clusters_for(store, record->size), &none) == 0 &&
        (!(record->flags & LVOL_EXTERNAL) || lvol_external_new(lvol) == 0))
        return lvol;
    lvol_layer_free(lvol, NULL, NULL);
    return NULL;
}

void lvol_layer_free(struct lvol *lvol, const struct lvol *parent, const struct lvol *heir)
{
    lvol_map_free(&lvol->map, lvol_map_of(parent), lvol_map_of(heir));
    if (lvol->own_external)
        lvol_external_retire(lvol);
    free(lvol->mark_slots);
    free(lvol);
}

/* Where the layer is, or would be. */
static uint32_t place_of(const struct lvol_store *store, uint32_t id)
{
    uint32_t low = 0, high = store->catalog.record_count;

    while (low < high) {
        uint32_t middle = (low + high) / 2;

        if (store->layers[middle]->record.id < id)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

struct lvol *lvol_layer_find(const struct lvol_store *store, uint32_t id)
{
    uint32_t place = place_of(store, id);

    if (place == store->catalog.record_count || store->layers[place]->record.id != id)
        return NULL;
    return store->layers[place];
}

void lvol_layer_insert(struct lvol *lvol)
{
    struct lvol_store *store = lvol->store;
    uint32_t place = place_of(store, lvol->record.id);

    ASSERT(store->catalog.record_count < lvol_layers_max(store));
    memmove(&store->layers[place + 1], &store->layers[place],
            (store->catalog.record_count++ - place) * sizeof(lvol));
    store->layers[place] = lvol;
}

void lvol_layer_remove(struct lvol *lvol)
{
    struct lvol_store *store = lvol->store;
    uint32_t place = place_of(store, lvol->record.id);

    ASSERT(store->layers[place] == lvol);
    lvol_set_parent(lvol, NULL);
    memmove(&store->layers[place], &store->layers[place + 1],
            (--store->catalog.record_count - place) * sizeof(lvol));
}

void lvol_set_parent(struct lvol *lvol, struct lvol *parent)
{
    if (lvol->parent)
        lvol->parent->children--;
    if (parent)
        parent->children++;
    lvol->parent = parent;
    lvol->record.parent = parent ? parent->record.id : 0;
}

struct lvol *lvol_origin(const struct lvol *lvol)
{
    struct lvol *origin = lvol->parent;

    while (origin && origin->record.flags & LVOL_HIDDEN)
        origin = origin->parent;
    return origin;
}

const struct lvol *lvol_cloned_from(const struct lvol *lvol)
{
    const struct lvol *origin = lvol->parent;

    while (origin && uuid_compare(origin->record.taken_of, lvol->record.uuid) == 0)
        origin = origin->parent;
    return origin;
}

enum lvol_clear lvol_clear_of(const struct lvol *lvol)
{
    return lvol->record.clear ?: lvol->store->catalog.clear;
}

void lvol_set_alias(struct lvol *lvol)
{
    char alias[NAME_BYTES];

    snprintf(alias, sizeof(alias), "%s/%s", lvol->store->catalog.name, lvol->record.name);
    bdev_set_alias(&lvol->bdev, alias);
}

int lvol_describe(const struct lvol *lvol, struct bdev *bdev, struct error *error)
{
    const struct lvol_store *store = lvol->store;
    int rc = bdev_inherit(bdev, store->base, error);

    if (rc < 0)
        return rc;
    bdev->ops = &lvol_ops;
    bdev->size = lvol->record.size;
    bdev->block_size = lvol_block_size(store, &lvol->record);
    bdev->physical_block_size = MAX(bdev->physical_block_size, store->super.block_size);
    bdev->physical_block_size = MAX(bdev->physical_block_size, bdev->block_size);
    bdev->physical_block_size = MIN(bdev->physical_block_size, store->super.cluster_bytes);
    bdev->read_only = store->read_only || lvol->record.flags & LVOL_READ_ONLY;
    bdev->on_volume = true;
    bdev->holds_ciphertext = lvol_is_encrypted(lvol);
    bdev->on_fabric = false; /* only one host may have the store open */
    bdev->discard_bytes = store->super.cluster_bytes;
    return 0;
}

int lvol_register(struct lvol *lvol, struct error *error)
{
    struct bdev *bdev = &lvol->bdev;
    char name[UUID_STR_LEN];
    int rc = lvol_describe(lvol, bdev, error);

    if (rc < 0)
        return rc;
    lvol_set_alias(lvol);
    uuid_unparse_lower(lvol->record.uuid, name);
    if ((rc = bdev_register(bdev, name, lvol->record.uuid, error)) < 0)
        return rc;
    lvol->registered = true;
    lvol->importer = (struct bdev_user){
        .name = "an unfinished import", .removed = bdev_close, .for_ciphertext = true};
    return lvol->record.flags & LVOL_IMPORTING ? bdev_open(bdev, &lvol->importer, error) : 0;
}

int lvol_check_name(const char *what, const char *name, struct error *error)
{
    if (strnlen(name, LVOL_NAME_BYTES) == LVOL_NAME_BYTES)
        return fail(error, -EINVAL, "'%.64s' is too long for a %s name: the limit is %d bytes",
                    name, what, LVOL_NAME_BYTES - 1);
    return name_check(what, name, error);
}

int lvol_check_space(const struct lvol_store *store, uint64_t clusters, struct error *error)
{
    uint32_t available = lvol_store_space(store).free;

    if (clusters > available)
        return fail_for(error, -ENOSPC, "store_full", "store", store->catalog.name,
                        "store '%s' has %u free clusters of %u bytes, and this needs %lu",
                        store->catalog.name, available, store->super.cluster_bytes, clusters);
    return 0;
}

int lvol_check_whole(const struct lvol *lvol, struct error *error)
{
    if (lvol->record.flags & LVOL_IMPORTING)
        return fail(error, -EBUSY,
                    "volume '%s' is an unfinished import; if that was interrupted, delete it",
                    lvol->bdev.alias);
    return 0;
}
