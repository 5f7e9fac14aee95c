/*
 * Fills the maps: first each with its layer's own clusters, from the owner table, the slots and the
 * log, and then with what the layer inherits. Whatever it finds amiss it puts right in memory, for
 * the first change to write.
 */
#include <stdlib.h>
#include <sys/mman.h>

#include "bdev/lvol/internal.h"

#define MANY_SLOTS 0x40000

struct loader {
    struct lvol_store *store;
    struct lvol_findings *findings;
    enum lvol_area table;
    struct lvol_parts impossible; /* those beyond a cluster's end */
    int64_t memory;               /* it stops once this is below 0 */
    uint32_t lacking_slot;        /* partial clusters whose slot has not been seen */
    uint32_t slot_count;          /* that may be used */
    uint32_t *free_slots_end;     /* where the next free one is to be linked in */
    uint32_t prefetched_layer;
    bool lost[LVOL_AREAS]; /* a sector of that table, with its copy */
    struct lookup {
        uint32_t id;
        struct lvol *lvol; /* NULL if that layer was deleted */
    } lookups[2048];       /* a cache, since a search for each entry would take most of the time */
};

static struct lvol *find_layer(struct loader *loader, uint32_t id)
{
    struct lookup *lookup = &loader->lookups[id % ARRAY_SIZE(loader->lookups)];

    if (lookup->id != id)
        *lookup = (struct lookup){id, lvol_layer_find(loader->store, id)};
    return lookup->lvol;
}

static bool make_leaf(struct loader *loader, struct lvol *lvol, uint32_t index)
{
    uint32_t **leaf = &lvol->map.leaves[index / LVOL_LEAF_ENTRIES];

    if (!*leaf &&
        ((loader->memory -= LVOL_LEAF_BYTES) < 0 || !(*leaf = calloc(1, LVOL_LEAF_BYTES))))
        loader->memory = -1;
    return *leaf;
}

static void set_damaged(struct lvol *lvol)
{
    lvol->store->catalog_is_behind |= !(lvol->record.flags & LVOL_DAMAGED);
    lvol->record.flags |= LVOL_DAMAGED;
}

/* The table is written again here, whatever its image in memory was. */
static void rewrite_owner(struct lvol_store *store, uint32_t cluster, uint32_t layer)
{
    uint32_t sector = lvol_sector_of(&store->layout, cluster);

    store->owners[cluster] = (struct lvol_owner){layer};
    store->leaked_clusters += layer == LVOL_LEAKED;
    lvol_table_touch(store, LVOL_OWNERS, sector, sector + 1);
}

/* A cluster that is not free by now is one of the areas'. */
static void leak(struct lvol_store *store, uint32_t cluster)
{
    bool is_data = lvol_bits_has(&store->free, cluster);

    if (is_data)
        lvol_take_this_cluster(store, cluster);
    rewrite_owner(store, cluster, is_data ? LVOL_LEAKED : 0);
}

static void refuse_entry(struct loader *loader, uint32_t cluster, struct lvol_owner owner,
                         const char *fault)
{
    struct lvol *lvol = find_layer(loader, owner.layer);

    lvol_note_damage(loader->findings, "cluster %u is listed as cluster %u of layer %u, but %s",
                     cluster, owner.index & ~LVOL_OWNER_PARTIAL, owner.layer, fault);
    leak(loader->store, cluster);
    if (lvol)
        set_damaged(lvol);
}

/* Takes a cluster that has no slot from its layer again. */
static void disown(struct loader *loader, struct lvol *lvol, uint32_t index, uint32_t new_layer)
{
    struct lvol_store *store = loader->store;
    uint32_t cluster = lvol_map_get(&lvol->map, index);

    loader->lacking_slot -= !!(store->owners[cluster].index & LVOL_OWNER_PARTIAL);
    lvol_map_set(&lvol->map, index, LVOL_HOLE);
    lvol->owned--;
    if (!new_layer)
        lvol_release_cluster(store, cluster, LVOL_CLEAR_NONE);
    rewrite_owner(store, cluster, new_layer);
}

static void load_owner(struct loader *loader, uint32_t cluster, struct lvol_owner owner)
{
    struct lvol_store *store = loader->store;
    struct lvol *lvol = find_layer(loader, owner.layer);
    uint32_t index = owner.index & (store->is_new_format ? ~LVOL_OWNER_PARTIAL : UINT32_MAX);

    if (owner.layer == LVOL_LEAKED) {
        leak(store, cluster);
    } else if (owner.layer >= store->catalog.next_id) {
        refuse_entry(loader, cluster, owner, "that layer is newer than the catalog");
        loader->findings->needs_salvage = true;
    } else if (!lvol) {
        return;
    } else if (lvol->own_external || lvol_offset_of(store, index) >= lvol->record.size) {
        refuse_entry(loader, cluster, owner, "that is beyond the layer's end");
    } else if (!lvol_bits_has(&store->free, cluster)) {
        refuse_entry(loader, cluster, owner, "it holds metadata");
    } else if (lvol_map_get(&lvol->map, index)) {
        /* Of two claims, neither is certain. */
        refuse_entry(loader, cluster, owner, "another cluster is too");
        disown(loader, lvol, index, LVOL_LEAKED);
    } else if (make_leaf(loader, lvol, index)) {
        lvol_map_set(&lvol->map, index, lvol_own_entry(lvol, cluster));
        lvol->owned++;
        store->owners[cluster] = owner;
        lvol_bits_clear(&store->free, cluster);
        store->free_clusters--;
        loader->lacking_slot += index != owner.index;
    }
}

static bool load_parts(struct loader *loader, uint32_t number,
                       const struct lvol_stored_slot *stored)
{
    struct lvol_store *store = loader->store;
    struct lvol_owner owner =
        stored->key < store->owner_room ? store->owners[stored->key] : (struct lvol_owner){0};

    /* A crash can leave the slot of a cluster that has become whole or free, or is not yet listed.
     */
    if (!(owner.index & LVOL_OWNER_PARTIAL) || lvol_parts_meet(&stored->bits, &loader->impossible))
        return false;

    struct lvol *lvol = find_layer(loader, owner.layer);
    uint32_t index = owner.index & ~LVOL_OWNER_PARTIAL, entry = lvol_map_get(&lvol->map, index);
    /* A crash while repairing can leave two. The log still has all that either says. */
    if (entry & LVOL_PARTIAL)
        return false;
    store->slots[number] = (struct lvol_slot){stored->bits, stored->key, .stored = LVOL_SLOT_PARTS};
    lvol_map_set(&lvol->map, index, lvol_own_entry(lvol, LVOL_PARTIAL | number));
    loader->lacking_slot--;
    return true;
}

static bool load_marks(struct loader *loader, uint32_t number,
                       const struct lvol_stored_slot *stored)
{
    struct lvol_store *store = loader->store;
    struct lvol *lvol = find_layer(loader, stored->layer);

    if (!lvol)
        return false;
    if (!lvol->mark_slots)
        loader->memory -=
            lvol_clusters_for(store, lvol->record.size) / LVOL_PARTS * sizeof(uint32_t);
    if (loader->memory < 0 || lvol_marks_grow(lvol, lvol->record.size) < 0) {
        loader->memory = -1;
        return false;
    }
    if (stored->key >= lvol->mark_slot_room || lvol->mark_slots[stored->key]) {
        lvol_note_damage(loader->findings, "slot %u has impossible zero marks for layer %u", number,
                         stored->layer);
        set_damaged(lvol);
        return false;
    }
    if (!make_leaf(loader, lvol, stored->key * LVOL_PARTS))
        return false;
    store->slots[number] =
        (struct lvol_slot){stored->bits, stored->key, {stored->layer}, .stored = LVOL_SLOT_MARKS};
    lvol->mark_slots[stored->key] = number + 1;
    store->mark_slot_count++;
    return true;
}

/* Returns the sector's copy, in the page after the buffer, or NULL if that cannot be read. */
static struct lvol_sector *read_copy(struct loader *loader, uint32_t number, bool *unreadable)
{
    struct lvol_store *store = loader->store;
    struct lvol_sector *block = (void *)(store->buffer + LVOL_BUFFER_BYTES);
    uint32_t within = number % (store->super.block_size / LVOL_SECTOR);
    uint64_t offset;

    if (!lvol_area_locate(store, loader->table + 1, number - within, &offset))
        return NULL;
    if (bdev_io_wait(store->base, BDEV_READ, 0, offset, store->super.block_size, block) == 0)
        return &block[within];
    *unreadable = true;
    return NULL;
}

/* Returns what a sector that is not whole should hold, or NULL if that cannot be known. */
static const struct lvol_sector *recover(struct loader *loader, uint32_t number,
                                         struct lvol_sector *sector)
{
    struct lvol_store *store = loader->store;
    const uint8_t *uuid = store->super.uuid;
    enum lvol_area table = loader->table;
    bool unreadable = !sector;
    struct lvol_sector *copy = read_copy(loader, number, &unreadable), *found = NULL;
    uint64_t offset;

    bool copy_is_whole = copy && lvol_sector_is_whole(copy, uuid, table, number);
    if (!copy_is_whole && sector && lvol_sector_correct(sector, uuid, table, number))
        found = sector;
    else if (copy_is_whole || (copy && lvol_sector_correct(copy, uuid, table, number)))
        found = copy;
    lvol_area_locate(store, table, number, &offset);
    lvol_note_damage(loader->findings, "the table sector at byte %lu is %s; %s", offset,
                     sector ? "damaged" : "unreadable",
                     !found          ? "what it listed is lost"
                     : found == copy ? "its copy is used, and nothing is lost"
                                     : "its checksum shows how, and nothing is lost");
    lvol_table_touch(store, table, number, number + 1);
    loader->lost[table] |= !found;
    loader->findings->unreadable |= !found && unreadable;
    return found;
}

/*
 * Neighbouring clusters are often of many volumes, so each look-up would wait for memory. Those of
 * one volume were allocated as a run, and their entries lie together.
 */
static inline void prefetch_entry(struct loader *loader, struct lvol_owner owner)
{
    if (owner.layer == loader->prefetched_layer)
        return;
    loader->prefetched_layer = owner.layer;

    const struct lvol *lvol = find_layer(loader, owner.layer);
    uint32_t index = owner.index & ~LVOL_OWNER_PARTIAL;
    const uint32_t *leaf = lvol_map_leaf(lvol_map_of(lvol), index / LVOL_LEAF_ENTRIES);

    if (leaf)
        prefetch_read(&leaf[index % LVOL_LEAF_ENTRIES]);
}

static void load_owners(struct loader *loader, uint32_t number, const struct lvol_sector *sector)
{
    struct lvol_store *store = loader->store;
    uint32_t first = lvol_first_cluster_of(&store->layout, number);

    for (uint32_t i = 0; sector && i < LVOL_SECTOR_OWNERS; i++)
        prefetch_entry(loader, sector->owners[i]);
    for (uint32_t i = 0; i < LVOL_SECTOR_OWNERS && first + i < store->catalog.cluster_count; i++)
        if (!sector)
            leak(store, first + i);
        else if (sector->owners[i].layer)
            load_owner(loader, first + i, sector->owners[i]);
}

static void load_slots(struct loader *loader, uint32_t number, const struct lvol_sector *sector)
{
    for (uint32_t i = 0; sector && i < LVOL_SECTOR_SLOTS; i++)
        if (sector->slots[i].key < loader->store->owner_room)
            prefetch_entry(loader, loader->store->owners[sector->slots[i].key]);
    for (uint32_t i = 0; sector && i < LVOL_SECTOR_SLOTS; i++) {
        const struct lvol_stored_slot *stored = &sector->slots[i];
        uint32_t slot = number * LVOL_SECTOR_SLOTS + i;

        if (stored->layer ? !load_marks(loader, slot, stored)
                          : stored->key && !load_parts(loader, slot, stored))
            lvol_table_touch(loader->store, LVOL_SLOTS, number, number + 1);
    }
}

/* Lists a sector's empty slots as free, while they are in the cache. The lowest is taken first. */
static void list_free_slots(struct loader *loader, uint32_t number)
{
    struct lvol_store *store = loader->store;
    uint32_t first = number * LVOL_SECTOR_SLOTS;

    for (uint32_t slot = first; slot < MIN(first + LVOL_SECTOR_SLOTS, loader->slot_count); slot++) {
        if (store->slots[slot].stored)
            continue;
        *loader->free_slots_end = slot;
        loader->free_slots_end = &store->slots[slot].next_free;
        counter_add(&store->free_slots, 1);
    }
}

static bool load_sector(void *context, uint32_t number, struct lvol_sector *read)
{
    struct loader *loader = context;
    const struct lvol_sector *sector = read;

    if (!read || !lvol_sector_is_whole(read, loader->store->super.uuid, loader->table, number))
        sector = recover(loader, number, read);
    if (loader->table == LVOL_OWNERS) {
        load_owners(loader, number, sector);
    } else {
        load_slots(loader, number, sector);
        list_free_slots(loader, number);
    }
    return loader->memory >= 0;
}

/* After a crash such a cluster is empty, or the log has its parts. After damage it is lost. */
static void disown_slotless(struct loader *loader)
{
    struct lvol_store *store = loader->store;

    for (uint32_t cluster = 0; loader->lacking_slot && cluster < store->owner_room; cluster++) {
        struct lvol_owner owner = store->owners[cluster];
        uint32_t index = owner.index & ~LVOL_OWNER_PARTIAL;
        struct lvol *lvol = index != owner.index ? find_layer(loader, owner.layer) : NULL;

        if (!lvol || lvol_map_get(&lvol->map, index) & LVOL_PARTIAL)
            continue;
        disown(loader, lvol, index, loader->lost[LVOL_SLOTS] ? LVOL_LEAKED : 0);
        if (loader->lost[LVOL_SLOTS])
            set_damaged(lvol);
    }
}

static int apply_intent(void *context, struct lvol *lvol, const struct lvol_intent *intent)
{
    struct loader *loader = context;
    struct lvol_store *store = loader->store;
    uint32_t entry = lvol_map_get(&lvol->map, intent->index);

    if (entry == LVOL_HOLE) {
        if (!make_leaf(loader, lvol, intent->index))
            return -ENOMEM;
        if (!store->free_slots) {
            lvol_note_damage(loader->findings, "the log has more clusters than there are slots");
            set_damaged(lvol);
            return 0;
        }
        entry = LVOL_PARTIAL | lvol_take_slot(store, intent->cluster, LVOL_HOLE);
        lvol_take_this_cluster(store, intent->cluster);
        lvol->owned++;
    }
    /* The first change writes the owner table before the slots, so a slot can go at once. */
    if (lvol_store_parts(lvol, intent->index, entry & LVOL_NUMBER_MASK, &intent->parts)) {
        lvol_store_slot(store, entry & LVOL_NUMBER_MASK, LVOL_SLOT_EMPTY);
        lvol_release_slot(store, entry & LVOL_NUMBER_MASK);
        entry = intent->cluster;
    }
    lvol_map_set(&lvol->map, intent->index, lvol_own_entry(lvol, entry));
    return 0;
}

/* A lost sector could have had a cluster for any index that a layer lacks, or any zero mark. */
static void blame_layers(struct loader *loader)
{
    lvol_foreach (loader->store, lvol) {
        bool has_all = lvol->owned == lvol_clusters_for(loader->store, lvol->record.size);

        if (lvol->own_external)
            continue;
        if (loader->findings->needs_salvage || (loader->lost[LVOL_OWNERS] && !has_all) ||
            (loader->lost[LVOL_SLOTS] && lvol->parent))
            set_damaged(lvol);
    }
}

static void inherit_leaf(struct lvol *lvol, uint32_t number)
{
    uint32_t *leaf = lvol->map.leaves[number];

    for (uint32_t i = 0, index = number * LVOL_LEAF_ENTRIES; i < LVOL_LEAF_ENTRIES; i++, index++)
        if (leaf[i] == LVOL_HOLE)
            leaf[i] = lvol_inherited(lvol, index);
        else if (leaf[i] & LVOL_PARTIAL)
            lvol_slot_of(lvol->store, leaf[i])->under = lvol_inherited(lvol, index);
}

static void inherit(struct lvol *lvol)
{
    for (uint32_t number = 0; number < lvol->map.leaf_count; number++) {
        uint32_t *parents = lvol_map_leaf(lvol_map_of(lvol->parent), number);

        if (!lvol->map.leaves[number] && parents)
            lvol->map.leaves[number] = parents;
        else if (lvol->map.leaves[number] && (parents || lvol->mark_slots))
            inherit_leaf(lvol, number);
    }
}

/* The kernel takes as long to clear these pages as the loader takes for all else. */
static void *fault_in_slots(void *argument)
{
    const struct lvol_store *store = argument;

    reactors_share_cpus();
    madvise(store->slots,
            (size_t)store->catalog.slot_sectors * LVOL_SECTOR_SLOTS * sizeof(*store->slots),
            MADV_POPULATE_WRITE);
    return NULL;
}

int lvol_load_tables(struct lvol_store *store, struct lvol_findings *findings, uint64_t memory)
{
    struct loader *loader = must_alloc(sizeof(*loader));
    uint32_t slots = MIN(store->catalog.slot_sectors * LVOL_SECTOR_SLOTS, lvol_bounds.slots);

    loader->store = store;
    loader->findings = findings;
    loader->slot_count = slots;
    loader->free_slots_end = &store->first_free_slot;
    loader->memory = (int64_t)MIN(memory, INT64_MAX);
    loader->impossible = lvol_parts_range(BIT(store->layout.shift - store->part_shift), LVOL_PARTS);

    pthread_t helper;
    bool has_helper =
        slots >= MANY_SLOTS && pthread_create(&helper, NULL, fault_in_slots, store) == 0;
    for (; loader->table <= LVOL_SLOTS && loader->memory >= 0; loader->table += 2)
        lvol_scan(store, loader->table, 0, lvol_table_sectors(store, loader->table), load_sector,
                  loader);

    if (has_helper)
        pthread_join(helper, NULL);

    int rc = loader->memory < 0 ? -ENOMEM : 0;
    if (rc == 0) {
        disown_slotless(loader);
        rc = lvol_replay(store, findings, apply_intent, loader);
    }
    if (rc == 0) {
        blame_layers(loader);
        lvol_foreach (store, lvol)
            inherit(lvol);
    }
    free(loader);
    return rc;
}
