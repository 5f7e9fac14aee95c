#include "bdev/lvol/map.h"

#include <stdlib.h>
#include <string.h>

uint32_t lvol_map_cluster(const struct lvol_map *map, uint32_t index)
{
    if (index / LVOL_LEAF_ENTRIES >= map->leaf_count)
        return 0;
    return lvol_map_entry(map, index) & ~LVOL_IN_PLACE;
}

uint32_t lvol_map_next(const struct lvol_map *map, uint32_t *index)
{
    while (*index / LVOL_LEAF_ENTRIES < map->leaf_count) {
        uint32_t cluster = lvol_map_cluster(map, *index);

        if (cluster)
            return cluster;
        if (!load_relaxed(&map->leaves[*index / LVOL_LEAF_ENTRIES]))
            *index |= LVOL_LEAF_ENTRIES - 1;
        ++*index;
    }
    return 0;
}

static uint32_t *leaf_to_change(struct lvol_map *map, uint32_t number)
{
    ASSERT(number < map->leaf_count);
    if (!map->leaves[number])
        store_release(&map->leaves[number], must_alloc(LVOL_LEAF_BYTES));
    return map->leaves[number];
}

void lvol_map_set(struct lvol_map *map, uint32_t index, uint32_t entry)
{
    uint32_t *leaf = leaf_to_change(map, index / LVOL_LEAF_ENTRIES);

    store_release(&leaf[index % LVOL_LEAF_ENTRIES], entry);
}

void lvol_map_inherit(struct lvol_map *map, const struct lvol_map *parent)
{
    for (uint32_t number = 0; number < parent->leaf_count; number++) {
        const uint32_t *from = parent->leaves[number];

        if (!from)
            continue;
        uint32_t *to = leaf_to_change(map, number);
        for (unsigned i = 0; i < LVOL_LEAF_ENTRIES; i++)
            to[i] = to[i] ?: from[i] & ~LVOL_IN_PLACE;
    }
}

void *lvol_map_grow(struct lvol_map *map, uint32_t entries)
{
    uint32_t count = howmany(entries, LVOL_LEAF_ENTRIES), **old = map->leaves;

    if (count <= map->leaf_count)
        return NULL;

    uint32_t **leaves = must_alloc(count * sizeof(*leaves));
    if (old)
        memcpy(leaves, old, map->leaf_count * sizeof(*leaves));
    store_release(&map->leaves, leaves);
    map->leaf_count = count;
    return old;
}

void lvol_map_free(struct lvol_map *map)
{
    for (uint32_t number = 0; number < map->leaf_count; number++)
        free(map->leaves[number]);
    free(map->leaves);
}
