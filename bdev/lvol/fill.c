/* Filling: copy what a cluster lacks, flush, write its entry, flush, and only then show it. */
#include "bdev/lvol/external.h"
#include "bdev/lvol/writer.h"

/* One volume's unreadable sector must not cost another its slot. */
#define VICTIMS_MAX 4

struct fill {
    struct lvol *lvol;
    const uint32_t *wanted; /* the indexes that were asked for */
    const char *fetched;
    uint32_t count;
    uint32_t indexes[LVOL_FILL_MAX];
    struct need {
        uint32_t entry; /* as it was, without LVOL_IN_PLACE */
        uint32_t cluster;
        bool is_new;
        const char *fetched;
    } needs[LVOL_FILL_MAX];
    struct lvol_copier copier;
};

static void add_need(struct fill *fill, const uint32_t *index, uint32_t cluster, bool is_new)
{
    const struct lvol *lvol = fill->lvol;
    const char *fetched = NULL;

    ASSERT(fill->count < LVOL_FILL_MAX);
    if (lvol_reaches_source(lvol, *index)) {
        ASSERT(fill->fetched);
        fetched = fill->fetched + lvol_offset_of(lvol->store, index - fill->wanted);
    }
    fill->indexes[fill->count] = *index;
    fill->needs[fill->count++] =
        (struct need){lvol_map_get(&lvol->map, *index), cluster, is_new, fetched};
}

static int copy_data(struct fill *fill)
{
    struct lvol_store *store = fill->lvol->store;

    fill->copier.store = store;
    for (const struct need *need = fill->needs; need < fill->needs + fill->count; need++) {
        struct lvol_parts parts = lvol_all_parts(store);

        if (!need->is_new)
            parts = lvol_parts_without(parts, &lvol_slot_of(store, need->entry)->bits);
        lvol_copy_parts(&fill->copier, need->entry, need->cluster, &parts, need->fetched);
    }
    return lvol_copier_finish(&fill->copier)
               ?: fill->count ? lvol_flush(store, LVOL_FLUSH_FILL)
                              : 0;
}

/* Gives up the needs that cannot be met, which are all of them after a failure. */
static int weed(struct fill *fill, int rc)
{
    struct lvol *lvol = fill->lvol;
    uint32_t kept = 0;

    for (uint32_t i = 0; rc == 0 && i < fill->count; i++)
        rc = lvol_own_leaf(lvol, fill->indexes[i]);
    for (uint32_t i = 0; i < fill->count; i++) {
        if (rc == 0 && lvol_map_get(&lvol->map, fill->indexes[i]) == fill->needs[i].entry) {
            fill->indexes[kept] = fill->indexes[i];
            fill->needs[kept++] = fill->needs[i];
        } else if (fill->needs[i].is_new) {
            lvol_release_cluster(lvol->store, fill->needs[i].cluster, lvol_clear_of(lvol));
        }
    }
    fill->count = kept;
    return rc;
}

/* With the writer paused, after the copy, whose result is `rc`. */
static int enter(struct fill *fill, int rc)
{
    struct lvol *lvol = fill->lvol;
    struct lvol_store *store = lvol->store;

    if ((rc = weed(fill, rc)) < 0 || !fill->count)
        return rc;
    for (uint32_t i = 0; i < fill->count; i++)
        lvol_set_owner(store, fill->needs[i].cluster, lvol->record.id, fill->indexes[i]);
    if ((rc = lvol_table_commit(store, LVOL_FLUSH_TABLE)) < 0)
        return rc;
    for (uint32_t i = 0; i < fill->count; i++) {
        lvol_map_set(&lvol->map, fill->indexes[i], lvol_own_entry(lvol, fill->needs[i].cluster));
        counter_add(&lvol->owned, fill->needs[i].is_new);
    }
    lvol_update_descendants(lvol, fill->indexes, fill->count);
    lvol_barrier();
    for (const struct need *need = fill->needs; need < fill->needs + fill->count; need++)
        if (!need->is_new) {
            lvol_store_slot(store, need->entry & LVOL_NUMBER_MASK, LVOL_SLOT_EMPTY);
            lvol_release_slot(store, need->entry & LVOL_NUMBER_MASK);
        }
    return 0;
}

int lvol_fill_paused(struct lvol *lvol, const uint32_t *indexes, uint32_t count,
                     const char *fetched)
{
    struct fill fill = {lvol, indexes, fetched};
    int rc = 0;

    for (const uint32_t *index = indexes; rc == 0 && index < indexes + count; index++) {
        uint32_t own = lvol_own_cluster(lvol, *index);

        if (own && !(lvol_map_get(&lvol->map, *index) & LVOL_PARTIAL))
            continue;

        uint32_t cluster = own ?: lvol_take_cluster(lvol, *index);
        if (cluster)
            add_need(&fill, index, cluster, !own);
        else
            rc = -ENOSPC;
    }
    return enter(&fill, rc ?: copy_data(&fill));
}

struct booking {
    struct fill *fill;
    const uint32_t *indexes;
    uint32_t count;
};

static void book_clusters(void *argument)
{
    struct booking *booking = argument;
    struct lvol *lvol = booking->fill->lvol;

    for (const uint32_t *index = booking->indexes; index < booking->indexes + booking->count;
         index++) {
        bool is_own =
            lvol_map_entry(&lvol->map, *index) & LVOL_IN_PLACE || lvol_own_cluster(lvol, *index);
        uint32_t cluster = is_own ? 0 : lvol_take_cluster(lvol, *index);

        if (cluster)
            add_need(booking->fill, index, cluster, true);
    }
    lvol->store->filling_clusters = booking->fill->count;
}

/* An ancestor's data cannot change, so first writes go on while it is copied to new clusters. */
int lvol_fill(struct lvol *lvol, const uint32_t *indexes, uint32_t count, const char *fetched)
{
    struct lvol_store *store = lvol->store;
    struct fill fill = {lvol, indexes, fetched};

    reactor_call(store->writer->reactor, book_clusters, &(struct booking){&fill, indexes, count});

    int copied = copy_data(&fill);
    int rc = enter(&fill, lvol_pause(store) ?: copied);
    store->filling_clusters = 0;
    lvol_count_reserved(store);
    rc = rc ?: lvol_fill_paused(lvol, indexes, count, fetched);
    lvol_resume(store);
    return rc;
}

bool lvol_fill_for_slots(struct lvol_store *store)
{
    uint32_t count = store->catalog.slot_sectors * LVOL_SECTOR_SLOTS;

    for (uint32_t tried = 0, failures = 0; tried < count && failures < VICTIMS_MAX; tried++) {
        const struct lvol_slot *slot = &store->slots[store->next_victim++ % count];

        if (slot->stored != LVOL_SLOT_PARTS)
            continue;

        struct lvol_owner owner = store->owners[slot->key];
        struct lvol *lvol = lvol_layer_find(store, owner.layer);
        uint32_t index = owner.index & ~LVOL_OWNER_PARTIAL;
        if (!lvol || lvol->doubt_floor || lvol_reaches_source(lvol, index))
            continue;
        if (lvol_fill_paused(lvol, &index, 1, NULL) == 0)
            return true;
        failures++;
    }
    return false;
}
