/*
 * Where each cluster of a layer is, whichever ancestor owns it. Reactors read a map while the
 * store's writer, or whoever has paused that, changes it.
 *
 * A map is a directory of leaves. A layer borrows its parent's leaf until it changes something
 * there, so a snapshot or a clone costs only a directory. A leaf belongs to the oldest layer that
 * points to it, and stretches with no data have none.
 */
#pragma once

#include "base/util.h"

#define LVOL_LEAF_ENTRIES 1024U
#define LVOL_LEAF_BYTES (LVOL_LEAF_ENTRIES * sizeof(uint32_t))

/* An entry is one of these two, or a cluster, or a slot with LVOL_PARTIAL. */
#define LVOL_HOLE 0U  /* no layer has anything here */
#define LVOL_ZEROS 1U /* a zero mark hides what the ancestors have */
#define LVOL_FIRST_CLUSTER 2U
#define LVOL_PARTIAL 0x40000000U
/* Beside a cluster or a slot: it is this layer's own, and the layer may write to it. */
#define LVOL_IN_PLACE 0x80000000U
#define LVOL_NUMBER_MASK (LVOL_PARTIAL - 1)

struct lvol_map {
    uint32_t **leaves;
    uint32_t leaf_count;
};

/* Returns the entry at `index`, which must be within the layer. */
static inline uint32_t lvol_map_entry(const struct lvol_map *map, uint32_t index)
{
    uint32_t **leaves = load_acquire(&map->leaves);
    uint32_t *leaf = load_acquire(&leaves[index / LVOL_LEAF_ENTRIES]);

    return leaf ? load_acquire(&leaf[index % LVOL_LEAF_ENTRIES]) : LVOL_HOLE;
}

/* In these, a map may be NULL, for the parent of a layer that has none. */

static inline uint32_t *lvol_map_leaf(const struct lvol_map *map, uint32_t number)
{
    return map && number < map->leaf_count ? load_acquire(&map->leaves[number]) : NULL;
}

/* Returns the entry without LVOL_IN_PLACE, for any index. */
static inline uint32_t lvol_map_get(const struct lvol_map *map, uint32_t index)
{
    const uint32_t *leaf = lvol_map_leaf(map, index / LVOL_LEAF_ENTRIES);

    return leaf ? load_acquire(&leaf[index % LVOL_LEAF_ENTRIES]) & ~LVOL_IN_PLACE : LVOL_HOLE;
}

static inline bool lvol_map_owns_leaf(const struct lvol_map *map, const struct lvol_map *parent,
                                      uint32_t number)
{
    return lvol_map_leaf(map, number) != lvol_map_leaf(parent, number);
}

/* Changes an entry. The map must own its leaf. */
static inline void lvol_map_set(struct lvol_map *map, uint32_t index, uint32_t entry)
{
    store_release(&map->leaves[index / LVOL_LEAF_ENTRIES][index % LVOL_LEAF_ENTRIES], entry);
}

/*
 * Moves `index` on to the next entry, in a leaf of the map's own, that has data. Returns it, or 0.
 */
uint32_t lvol_map_next_own(const struct lvol_map *map, const struct lvol_map *parent,
                           uint32_t *index);
#define lvol_map_foreach_own(map, parent, index, entry)                                            \
    for (uint32_t index = 0, entry; ((entry) = lvol_map_next_own(map, parent, &(index))); (index)++)

/* Makes `leaf`, from malloc(), the map's own copy of the one that it has borrowed. */
void lvol_map_adopt_leaf(struct lvol_map *map, uint32_t number, uint32_t *leaf);
/* Points to all of the parent's leaves. It frees none of its own. */
void lvol_map_borrow(struct lvol_map *map, const struct lvol_map *parent);
/* Sets `old` to what must be freed once no reactor can be reading it. Returns 0 or -ENOMEM. */
int lvol_map_grow(struct lvol_map *map, uint32_t entries, void **old);
/* Frees the directory, and the map's own leaves but for those that `heir` has borrowed. */
void lvol_map_free(struct lvol_map *map, const struct lvol_map *parent,
                   const struct lvol_map *heir);
