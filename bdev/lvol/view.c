/*
 * What a layer shows at an index: the valid parts of its own cluster; under those, zeros if it has
 * a mark there, or else what its parent shows. Each map holds the result, so that a whole cluster
 * takes one look-up at any depth, and a partial one takes one more for each slot on the way.
 */
#include <stdlib.h>

#include "bdev/lvol/external.h"

struct lvol_source lvol_resolve(const struct lvol_store *store, uint32_t entry, uint32_t from,
                                uint32_t to)
{
    while (entry & LVOL_PARTIAL) {
        const struct lvol_slot *slot = lvol_slot_of(store, entry);
        unsigned shift = store->part_shift, overlay = load_acquire(&slot->overlay);
        bool valid;

        entry = load_acquire(&slot->under);

        unsigned end = lvol_parts_run(overlay ? &store->overlays[overlay].readable : &slot->bits,
                                      from >> shift, ((to - 1) >> shift) + 1, &valid);
        to = MIN(to, end << shift);
        if (!valid)
            continue;
        if (overlay && unlikely(load_relaxed(&store->flush_failed)))
            to = MIN(to,
                     lvol_parts_run(&store->overlays[overlay].writable, from >> shift, end, &valid)
                         << shift);
        return (struct lvol_source){slot->key, to, !valid};
    }
    return (struct lvol_source){entry & LVOL_NUMBER_MASK, to};
}

static uint32_t layer_of(const struct lvol_store *store, uint32_t cluster)
{
    return load_relaxed(&load_acquire(&store->owners)[cluster].layer);
}

bool lvol_is_lost(const struct lvol *lvol, struct lvol_source source)
{
    uint32_t floor = load_acquire(&lvol->doubt_floor);

    if (likely(!floor) || source.may_be_dropped)
        return source.may_be_dropped;
    if (source.cluster < LVOL_FIRST_CLUSTER)
        return true;

    /* A cluster that the table does not have yet is a volume's own. */
    uint32_t layer = layer_of(lvol->store, source.cluster);
    return layer && layer < floor;
}

uint32_t lvol_own_cluster(const struct lvol *lvol, uint32_t index)
{
    uint32_t entry = lvol_map_get(&lvol->map, index);
    uint32_t cluster = entry >= LVOL_FIRST_CLUSTER ? lvol_cluster_of(lvol->store, entry) : 0;

    /* With only the control lock, the worker may have given the slot another use meanwhile. */
    return cluster && cluster < lvol->store->owner_room &&
                   layer_of(lvol->store, cluster) == lvol->record.id
               ? cluster
               : 0;
}

uint32_t lvol_inherited(const struct lvol *lvol, uint32_t index)
{
    return lvol_has_mark(lvol, index) ? LVOL_ZEROS : lvol_map_get(lvol_map_of(lvol->parent), index);
}

uint32_t lvol_own_entry(const struct lvol *lvol, uint32_t entry)
{
    return lvol->record.flags & (LVOL_READ_ONLY | LVOL_HIDDEN) ? entry : entry | LVOL_IN_PLACE;
}

/* For a walk with parents first. Returns whether `other` descends from `top`. */
static bool mark_descendant(struct lvol *other, const struct lvol *top)
{
    return other->marked = other->parent && (other->parent == top || other->parent->marked);
}

int lvol_own_leaf(struct lvol *lvol, uint32_t index)
{
    uint32_t number = index / LVOL_LEAF_ENTRIES;
    uint32_t *borrowed = lvol_map_leaf(&lvol->map, number), *leaf;

    if (lvol_map_owns_leaf(&lvol->map, lvol_map_of(lvol->parent), number))
        return 0;
    if (!(leaf = malloc(LVOL_LEAF_BYTES)))
        return -ENOMEM;
    lvol_map_adopt_leaf(&lvol->map, number, leaf);
    if (lvol->children)
        lvol_foreach (lvol->store, other)
            if (mark_descendant(other, lvol) && other->map.leaves[number] == borrowed)
                store_release(&other->map.leaves[number], leaf);
    return 0;
}

void lvol_inherit_again(struct lvol *lvol, uint32_t index)
{
    uint32_t entry = lvol_map_get(&lvol->map, index);

    if (!lvol_own_cluster(lvol, index))
        lvol_map_set(&lvol->map, index, lvol_inherited(lvol, index));
    else if (entry & LVOL_PARTIAL)
        store_release(&lvol_slot_of(lvol->store, entry)->under, lvol_inherited(lvol, index));
}

void lvol_update_descendants(struct lvol *lvol, const uint32_t *indexes, uint32_t count)
{
    if (!lvol->children)
        return;
    lvol_foreach (lvol->store, other) {
        if (!mark_descendant(other, lvol))
            continue;
        for (uint32_t i = 0; i < count; i++)
            if (lvol_map_owns_leaf(&other->map, &other->parent->map,
                                   indexes[i] / LVOL_LEAF_ENTRIES))
                lvol_inherit_again(other, indexes[i]);
    }
}

void lvol_mark_family(struct lvol *lvol)
{
    lvol_foreach (lvol->store, other)
        other->marked = other == lvol || mark_descendant(other, lvol);
}

void lvol_publish_layers(struct lvol_store *store)
{
    const uint32_t all = LVOL_PARTIAL - LVOL_FIRST_CLUSTER;

    lvol_foreach (store, lvol) {
        const struct lvol_record *record = &lvol->record;
        uint32_t floor = lvol->parent ? lvol->parent->doubt_floor : 0;
        /* A write of less than the drive's block reads it first, so all writes take turns. */
        bool has_whole_blocks = lvol_block_size(store, record) >= store->super.block_size;

        if (record->flags & LVOL_DAMAGED && !store->guessing)
            floor = record->id;
        store_release(&lvol->doubt_floor, floor);
        store_release(&lvol->external, lvol->parent ? lvol->parent->external : lvol->own_external);
        store_release(&lvol->plain_reads, has_whole_blocks && !floor ? all : 0);
        store_release(&lvol->plain_writes, has_whole_blocks && store->repaired ? all : 0);
        store_relaxed(&lvol->is_frozen, (record->flags & (LVOL_READ_ONLY | LVOL_HIDDEN)) != 0);
        store_relaxed(&lvol->keeps_space, lvol_record_keeps_space(record));
        store_relaxed(&lvol->waits_for_space, store->catalog.on_full == LVOL_ON_FULL_WAIT &&
                                                  !(record->flags & LVOL_IMPORTING));
    }
}
