/*
 * Which clusters are free. The lowest are used first, which keeps a sparse file compact, but a
 * volume that is written in order gets adjacent ones.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "bdev/lvol/quota.h"
#include "bdev/lvol/writer.h"

#define RUN_SEARCH_WORDS 1024

static int grow_owners(struct lvol_store *store, uint32_t cluster_count)
{
    struct lvol_owner *old = store->owners, *owners;

    if (cluster_count <= store->owner_room)
        return 0;
    if (!(owners = pages_alloc(cluster_count * sizeof(*owners))))
        return -ENOMEM;
    madvise(owners, cluster_count * sizeof(*owners), MADV_HUGEPAGE); /* fewer faults in opening */
    if (old)
        memcpy(owners, old, store->owner_room * sizeof(*owners));
    store_release(&store->owners, owners);
    if (old) {
        lvol_barrier();
        pages_free(old, store->owner_room * sizeof(*owners));
    }
    store->owner_room = cluster_count;
    return 0;
}

static void add_free(struct lvol_store *store, uint32_t start, uint32_t end)
{
    counter_add(&store->total_clusters, end - start);
    counter_add(&store->free_clusters, end - start);
    while (start < end) {
        uint32_t count = MIN(end - start, 64 - start % 64);

        lvol_bits_set(&store->free, start);
        store->free.words[start / 64] |= UINT64_MAX >> (64 - count) << start % 64;
        start += count;
    }
}

int lvol_space_extend(struct lvol_store *store, uint32_t old_count, uint32_t cluster_count)
{
    const struct lvol_layout *layout = &store->layout;

    if (lvol_bits_grow(&store->free, cluster_count) < 0 ||
        lvol_bits_grow(&store->to_clear[0], cluster_count) < 0 ||
        lvol_bits_grow(&store->to_clear[1], cluster_count) < 0 ||
        lvol_bits_grow(&store->dirty[0], lvol_sector_of(layout, cluster_count - 1) + 1) < 0 ||
        grow_owners(store, cluster_count) < 0)
        return -ENOMEM;
    for (uint32_t group = layout->header_clusters; group < cluster_count;
         group += layout->group_clusters) {
        uint32_t start = MAX(group + layout->table_clusters, old_count);
        uint32_t end = MIN(group + layout->group_clusters, cluster_count);

        if (start < end)
            add_free(store, start, end);
    }
    return 0;
}

void lvol_space_free(struct lvol_store *store)
{
    if (store->owners)
        pages_free(store->owners, store->owner_room * sizeof(*store->owners));
    if (store->slots)
        pages_free(store->slots, store->slot_room * sizeof(*store->slots));
    free(store->free.words);
    for (int i = 0; i < 2; i++) {
        free(store->to_clear[i].words);
        free(store->dirty[i].words);
    }
}

struct lvol_space lvol_store_space(const struct lvol_store *store)
{
    uint32_t unowned = load_relaxed(&store->free_clusters);
    uint64_t reserved = 0;

    lvol_foreach (store, lvol)
        if (lvol_record_keeps_space(&lvol->record))
            reserved += lvol_clusters_for(store, lvol->record.size) - load_relaxed(&lvol->owned);
    reserved = MIN(reserved, unowned);
    return (struct lvol_space){load_relaxed(&store->total_clusters), unowned - reserved, reserved};
}

void lvol_count_reserved(struct lvol_store *store)
{
    struct lvol_space space = lvol_store_space(store);

    store->reserved_clusters = space.reserved;
    store_relaxed(&store->is_full, !space.free);
    lvol_count_quotas(store);
}

bool lvol_has_room(struct lvol *lvol)
{
    const struct lvol_store *store = lvol->store;

    return lvol_quota_admits(lvol) &&
           store->free_clusters + (lvol->keeps_space ? store->filling_clusters : 0) >
               (lvol->keeps_space ? 0 : store->reserved_clusters);
}

void lvol_take_this_cluster(struct lvol_store *store, uint32_t cluster)
{
    lvol_bits_clear(&store->free, cluster);
    lvol_bits_clear(&store->to_clear[0], cluster);
    lvol_bits_clear(&store->to_clear[1], cluster);
    counter_add(&store->free_clusters, -1);
}

/* The start of 64 free clusters, if some are near. Other volumes take the lowest ones meanwhile. */
static uint32_t start_run(struct lvol_store *store, uint32_t lowest)
{
    const struct lvol_bits *free = &store->free;
    uint32_t word = lowest / 64 + 1, end = MIN(word + RUN_SEARCH_WORDS, free->word_count);

    while (word < end && free->words[word] != UINT64_MAX)
        word++;
    return word < end ? word * 64 : lowest;
}

static uint32_t choose(const struct lvol *lvol, uint32_t index)
{
    struct lvol_store *store = lvol->store;
    uint32_t lowest = lvol_bits_lowest(&store->free);
    uint32_t previous = index ? lvol_map_entry(&lvol->map, index - 1) : LVOL_HOLE;

    if (lowest == UINT32_MAX || !(previous & LVOL_IN_PLACE))
        return lowest == UINT32_MAX ? 0 : lowest;

    uint32_t next = lvol_cluster_of(store, previous) + 1;
    if (lvol_bits_has(&store->free, next))
        return next;
    return index == lvol->last_index + 1 ? start_run(store, lowest) : lowest;
}

uint32_t lvol_take_cluster(struct lvol *lvol, uint32_t index)
{
    struct lvol_store *store = lvol->store;
    uint32_t cluster = lvol_has_room(lvol) ? choose(lvol, index) : 0;

    if (!cluster)
        return 0;
    lvol_take_this_cluster(store, cluster);
    lvol_quota_charge(lvol);
    lvol->last_index = index;
    if (lvol->keeps_space && store->reserved_clusters)
        store->reserved_clusters--;
    store_relaxed(&store->is_full, store->free_clusters <= store->reserved_clusters);
    return cluster;
}

void lvol_release_cluster(struct lvol_store *store, uint32_t cluster, enum lvol_clear clear)
{
    ASSERT(!lvol_bits_has(&store->free, cluster));
    store_relaxed(&store->owners[cluster].layer, 0);
    store->owners[cluster].index = 0;
    lvol_bits_set(&store->free, cluster);
    if (clear != LVOL_CLEAR_NONE) {
        lvol_bits_set(&store->to_clear[clear == LVOL_CLEAR_ZEROES], cluster);
        store->may_have_uncleared = true;
    }
    counter_add(&store->free_clusters, 1);
}

struct clearing {
    struct lvol_store *store;
    uint32_t limit;
    bool zeroes;
    uint32_t start, end;
};

/* They still count as free, so a write that needs them waits, and does not fail. */
static void borrow_uncleared(void *argument)
{
    struct clearing *clearing = argument;
    struct lvol_store *store = clearing->store;

    clearing->zeroes = lvol_bits_lowest(&store->to_clear[0]) == UINT32_MAX;

    struct lvol_bits *bits = &store->to_clear[clearing->zeroes];
    for (clearing->start = clearing->end = lvol_bits_lowest(bits);
         lvol_bits_has(bits, clearing->end) && clearing->end - clearing->start < clearing->limit;
         clearing->end++) {
        lvol_bits_clear(bits, clearing->end);
        lvol_bits_clear(&store->free, clearing->end);
    }
}

static void return_cleared(void *argument)
{
    struct clearing *clearing = argument;

    for (uint32_t cluster = clearing->start; cluster < clearing->end; cluster++)
        lvol_bits_set(&clearing->store->free, cluster);
    lvol_writer_retry(clearing->store->writer);
}

bool lvol_clear_freed(struct lvol_store *store, uint64_t bytes)
{
    struct clearing clearing = {store, lvol_clusters_for(store, bytes)};

    if (store->may_have_uncleared)
        reactor_call(store->writer->reactor, borrow_uncleared, &clearing);
    if (!(store->may_have_uncleared = clearing.start < clearing.end))
        return false;
    /* Nothing depends on the outcome: no part of a cluster is valid before it has been written. */
    bdev_io_wait(store->base, clearing.zeroes ? BDEV_WRITE_ZEROES : BDEV_DISCARD, 0,
                 lvol_offset_of(store, clearing.start),
                 lvol_offset_of(store, clearing.end - clearing.start), NULL);
    reactor_call(store->writer->reactor, return_cleared, &clearing);
    return true;
}
