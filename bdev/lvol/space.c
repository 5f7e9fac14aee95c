/* Which clusters are free. The lowest are used first, which keeps a sparse file compact. */
#include <string.h>
#include <sys/mman.h>

#include "bdev/lvol/internal.h"

/* Each bounds how long a first write can wait behind idle work. */
#define POOL_BYTES (32 * MIB)
#define ZERO_STEP_BYTES (16 * MIB)
#define UNMAP_STEP_BYTES (256 * MIB)

static size_t memory_for(uint32_t clusters)
{
    return clusters * (sizeof(struct lvol_owner) + sizeof(uint8_t));
}

int lvol_space_extend(struct lvol_store *store, uint32_t old_count, uint32_t cluster_count)
{
    const struct lvol_layout *layout = &store->layout;
    struct lvol_owner *owners = pages_alloc(memory_for(cluster_count));

    if (!owners)
        return -ENOMEM;
    madvise(owners, memory_for(cluster_count), MADV_HUGEPAGE); /* fewer faults while opening */

    uint8_t *states = (uint8_t *)(owners + cluster_count);
    if (old_count) {
        memcpy(owners, store->owners, old_count * sizeof(*owners));
        memcpy(states, store->states, old_count);
        pages_free(store->owners, memory_for(old_count));
    }
    store->owners = owners;
    store->states = states;
    for (uint32_t group = layout->header_clusters; group < cluster_count;
         group += layout->group_clusters) {
        uint32_t start = MAX(group + layout->table_clusters, old_count);
        uint32_t end = MIN(group + layout->group_clusters, cluster_count);

        if (start < end) {
            memset(states + start, LVOL_FREE, end - start);
            store->total_clusters += end - start;
            store->free_clusters += end - start;
        }
    }
    return 0;
}

void lvol_space_free(struct lvol_store *store)
{
    if (store->owners)
        pages_free(store->owners, memory_for((struct lvol_owner *)store->states - store->owners));
}

struct lvol_space lvol_store_space(const struct lvol_store *store)
{
    uint32_t unowned = load_relaxed(&store->free_clusters);
    uint64_t reserved = 0;

    lvol_foreach (store, lvol)
        if ((lvol->record.flags & (LVOL_THICK | LVOL_READ_ONLY | LVOL_HIDDEN)) == LVOL_THICK)
            reserved += lvol_clusters_for(store, lvol->record.size) - load_relaxed(&lvol->owned);
    reserved = MIN(reserved, unowned);
    return (struct lvol_space){store->total_clusters, unowned - reserved, reserved};
}

static uint32_t take_lowest(struct lvol_store *store)
{
    while (store->states[store->lowest_free] == LVOL_TAKEN)
        store->lowest_free++;
    ASSERT(store->lowest_free < store->catalog.cluster_count);
    store->states[store->lowest_free] = LVOL_TAKEN;
    return store->lowest_free++;
}

uint32_t lvol_take_cluster(struct lvol_store *store, bool *zeroed)
{
    ASSERT(store->free_clusters);
    store->pool_wanted |= *zeroed;
    *zeroed = store->pool_count && (*zeroed || store->pool_count == store->free_clusters);
    counter_add(&store->free_clusters, -1);
    if (!*zeroed)
        return take_lowest(store);

    uint32_t cluster = store->pool[0];
    memmove(store->pool, store->pool + 1, --store->pool_count * sizeof(cluster));
    return cluster;
}

void lvol_release_cluster(struct lvol_store *store, uint32_t cluster, enum lvol_clear clear)
{
    ASSERT(store->states[cluster] == LVOL_TAKEN);
    store->owners[cluster] = (struct lvol_owner){0};
    store->states[cluster] = clear == LVOL_CLEAR_NONE     ? LVOL_FREE
                             : clear == LVOL_CLEAR_ZEROES ? LVOL_FREE_TO_ZERO
                                                          : LVOL_FREE_TO_UNMAP;
    counter_add(&store->free_clusters, 1);
    store->lowest_free = MIN(store->lowest_free, cluster);
    store->lowest_uncleared = MIN(store->lowest_uncleared, cluster);
}

bool lvol_refill_pool(struct lvol_store *store)
{
    /* A small store keeps most of its free clusters for copies, which need no zeros. */
    uint32_t target = MIN(POOL_BYTES >> store->layout.shift, store->free_clusters / 4);
    uint32_t count = store->pool_count;
    struct lvol_batch batch = {store->base};

    target = MIN(target, LVOL_POOL_MAX);
    if (!store->pool_wanted || 2 * count >= target)
        return false;
    store->pool_wanted = false;
    for (; count < target; count++) {
        store->pool[count] = take_lowest(store);
        lvol_batch_add(&batch, BDEV_WRITE_ZEROES, lvol_offset_of(store, store->pool[count]),
                       store->super.cluster_bytes, NULL);
    }
    if (lvol_batch_wait(&batch) == 0 && lvol_flush(store, LVOL_FLUSH_POOL) == 0)
        store->pool_count = count;
    while (count-- > store->pool_count) {
        store->states[store->pool[count]] = LVOL_FREE;
        store->lowest_free = MIN(store->lowest_free, store->pool[count]);
    }
    return true;
}

bool lvol_clear_freed(struct lvol_store *store)
{
    uint32_t start = store->lowest_uncleared, count = store->catalog.cluster_count, end;

    while (start < count && store->states[start] <= LVOL_FREE)
        start++;
    if (start >= count) {
        store->lowest_uncleared = UINT32_MAX;
        return false;
    }

    uint8_t state = store->states[start];
    uint64_t limit = state == LVOL_FREE_TO_ZERO ? ZERO_STEP_BYTES : UNMAP_STEP_BYTES;
    for (end = start;
         end < count && store->states[end] == state && lvol_offset_of(store, end - start) < limit;
         end++)
        store->states[end] = LVOL_FREE;
    store->lowest_uncleared = end;
    /* Nothing depends on the outcome: a cluster is filled again before its next use. */
    bdev_io_wait(store->base, state == LVOL_FREE_TO_ZERO ? BDEV_WRITE_ZEROES : BDEV_DISCARD, 0,
                 lvol_offset_of(store, start), lvol_offset_of(store, end - start), NULL);
    return true;
}
