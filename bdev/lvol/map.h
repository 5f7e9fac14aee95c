/*
 * Where each cluster of a volume is on the base, whichever ancestor owns it. Stretches with no data
 * take no memory. Reactors read a map while the holder of the store's lock changes it.
 */
#pragma once

#include "base/util.h"

#define LVOL_LEAF_ENTRIES 1024U
#define LVOL_LEAF_BYTES (LVOL_LEAF_ENTRIES * sizeof(uint32_t))
/* In an entry: the cluster is the volume's own, and requests may go straight to it. */
#define LVOL_IN_PLACE 0x80000000U

struct lvol_map {
    uint32_t **leaves;
    uint32_t leaf_count;
};

/* 0 for a hole. `index` is within the volume. */
static inline uint32_t lvol_map_entry(const struct lvol_map *map, uint32_t index)
{
    uint32_t **leaves = load_acquire(&map->leaves);
    uint32_t *leaf = load_acquire(&leaves[index / LVOL_LEAF_ENTRIES]);

    return leaf ? load_acquire(&leaf[index % LVOL_LEAF_ENTRIES]) : 0;
}

static inline bool lvol_map_has_leaf(const struct lvol_map *map, uint32_t number)
{
    return number < map->leaf_count && map->leaves[number];
}

/* The entry without its flag, for any index. */
uint32_t lvol_map_cluster(const struct lvol_map *map, uint32_t index);
/* Moves `index` on to the first entry that is no hole, and returns its cluster, or 0. */
uint32_t lvol_map_next(const struct lvol_map *map, uint32_t *index);
#define lvol_map_foreach(map, index, cluster)                                                      \
    for (uint32_t index = 0, cluster; ((cluster) = lvol_map_next(map, &(index))); (index)++)

void lvol_map_set(struct lvol_map *map, uint32_t index, uint32_t entry);
/* Fills the map's holes from a parent, which is no larger. */
void lvol_map_inherit(struct lvol_map *map, const struct lvol_map *parent);
/* Returns what to free() once no reactor can be reading it. */
void *lvol_map_grow(struct lvol_map *map, uint32_t entries);
void lvol_map_free(struct lvol_map *map);
