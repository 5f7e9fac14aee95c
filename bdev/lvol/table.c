/* The owner table. It is rewritten in place, from its copy in memory, and each sector stands alone.
 */
#include <stdlib.h>
#include <string.h>

#include "bdev/lvol/internal.h"

static uint32_t sectors_per_block(const struct lvol_store *store)
{
    return store->super.block_size / LVOL_SECTOR;
}

/* How many of a sector's entries are for clusters that the store has. */
static uint32_t entries_from(const struct lvol_store *store, uint32_t first)
{
    uint32_t end = store->catalog.cluster_count;

    return first < end ? MIN(end - first, LVOL_SECTOR_OWNERS) : 0;
}

static void encode(const struct lvol_store *store, uint32_t number, uint32_t count, void *to)
{
    for (struct lvol_table_sector *sector = to; count--; sector++, number++) {
        uint32_t first = lvol_first_cluster_of(&store->layout, number);
        uint32_t entries = entries_from(store, first);

        *sector = (struct lvol_table_sector){.number = number};
        if (entries)
            memcpy(sector->owners, &store->owners[first], entries * sizeof(struct lvol_owner));
        memcpy(sector->store, store->super.uuid, sizeof(sector->store));
        sector->crc = lvol_sector_crc(sector);
    }
}

void lvol_table_set(struct lvol_store *store, uint32_t cluster, uint32_t layer, uint32_t index)
{
    uint32_t block = lvol_sector_of(&store->layout, cluster) / sectors_per_block(store);
    uint32_t count = store->dirty_count;

    store->owners[cluster] = (struct lvol_owner){layer, index};
    if (count && store->dirty_blocks[count - 1] == block)
        return;
    if (count == 0 || is_power_of_two(count)) {
        uint32_t *blocks = reallocarray(store->dirty_blocks, 2 * count + 1, sizeof(block));

        ASSERT(blocks);
        store->dirty_blocks = blocks;
    }
    store->dirty_blocks[store->dirty_count++] = block;
}

static int compare_blocks(const void *a, const void *b)
{
    return (*(const uint32_t *)a > *(const uint32_t *)b) -
           (*(const uint32_t *)a < *(const uint32_t *)b);
}

int lvol_table_commit(struct lvol_store *store)
{
    struct lvol_batch batch = {store->base};
    uint32_t *blocks = store->dirty_blocks, bytes = store->super.block_size;
    size_t used = 0;

    if (!store->dirty_count)
        return 0;
    ASSERT(!store->failed);
    qsort(blocks, store->dirty_count, sizeof(*blocks), compare_blocks);
    for (uint32_t i = 0; i < store->dirty_count; i++) {
        uint32_t sector = blocks[i] * sectors_per_block(store);

        if (i && blocks[i] == blocks[i - 1])
            continue;
        if (used == LVOL_BUFFER_BYTES) {
            lvol_batch_wait(&batch);
            used = 0;
        }
        encode(store, sector, sectors_per_block(store), store->buffer + used);
        lvol_batch_add(&batch, BDEV_WRITE, lvol_sector_offset(&store->layout, sector), bytes,
                       store->buffer + used);
        used += bytes;
    }
    store->dirty_count = 0;
    return lvol_fail_store(store, lvol_batch_wait(&batch), "a write of the owner table")
               ?: lvol_flush(store, LVOL_FLUSH_TABLE);
}

int lvol_table_extend(struct lvol_store *store, uint32_t cluster_count)
{
    const struct lvol_layout *layout = &store->layout;
    int rc = 0;

    for (uint32_t group = lvol_group_count(layout, store->catalog.cluster_count);
         rc == 0 && group < lvol_group_count(layout, cluster_count); group++) {
        uint32_t sector = group * layout->table_sectors;

        encode(store, sector, layout->table_sectors, store->buffer);
        rc = lvol_write_metadata(store, lvol_sector_offset(layout, sector),
                                 store->super.table_bytes, store->buffer);
    }
    return rc;
}

struct reader {
    struct lvol_store *store;
    struct lvol_findings *findings;
    int64_t memory;
    struct lookup {
        uint32_t id;
        struct lvol *lvol; /* NULL if that layer was deleted */
    } lookups[2048];       /* a cache, since a search for each entry would take most of the time */
};

static void load_entry(struct reader *reader, uint32_t cluster, struct lvol_owner owner)
{
    struct lvol_store *store = reader->store;
    const char *fault = NULL;
    struct lookup *lookup = &reader->lookups[owner.layer % ARRAY_SIZE(reader->lookups)];

    if (lookup->id != owner.layer)
        *lookup = (struct lookup){owner.layer, lvol_layer_find(store, owner.layer)};

    struct lvol *lvol = lookup->lvol;
    if (owner.layer >= store->catalog.next_id)
        fault = "that layer is newer than the catalog";
    else if (!lvol)
        return;
    else if (lvol_offset_of(store, owner.index) >= lvol->record.size)
        fault = "that is beyond the layer's end";
    else if (lvol_map_entry(&lvol->map, owner.index))
        fault = "another cluster is too";
    if (fault) {
        lvol_note_damage(reader->findings, "cluster %u is listed as cluster %u of layer %u, but %s",
                         cluster, owner.index, owner.layer, fault);
        /* Of two claims, neither is certain. */
        if (lvol && lvol_map_cluster(&lvol->map, owner.index))
            lvol_map_set(&lvol->map, owner.index, lvol_map_cluster(&lvol->map, owner.index));
        return;
    }
    if (!lvol_map_has_leaf(&lvol->map, owner.index / LVOL_LEAF_ENTRIES))
        reader->memory -= LVOL_LEAF_BYTES;
    lvol_map_set(&lvol->map, owner.index, lvol_own_entry(lvol, cluster));
    lvol->owned++;
    store->owners[cluster] = owner;
    store->states[cluster] = LVOL_TAKEN;
    store->free_clusters--;
}

static void load_sector(struct reader *reader, uint32_t number,
                        const struct lvol_table_sector *sector)
{
    const struct lvol_store *store = reader->store;
    uint32_t first = lvol_first_cluster_of(&store->layout, number);
    uint32_t entries = entries_from(store, first);

    if (sector->crc != lvol_sector_crc(sector) || sector->number != number ||
        memcmp(sector->store, store->super.uuid, sizeof(sector->store)) != 0) {
        lvol_note_damage(reader->findings,
                         "the table sector at byte %lu is damaged or unreadable: the owners of %u "
                         "clusters are lost",
                         lvol_sector_offset(&store->layout, number), entries);
        return;
    }
    for (uint32_t i = 0; i < entries; i++)
        if (sector->owners[i].layer)
            load_entry(reader, first + i, sector->owners[i]);
}

/* After an error, goes block by block, and leaves zeros for those that cannot be read. */
static void read_table(struct lvol_store *store, uint64_t offset)
{
    uint32_t bytes = store->super.table_bytes, block = store->super.block_size;

    if (bdev_io_wait(store->base, BDEV_READ, 0, offset, bytes, store->buffer) == 0)
        return;
    for (uint32_t at = 0; at < bytes; at += block)
        if (bdev_io_wait(store->base, BDEV_READ, 0, offset + at, block, store->buffer + at) < 0)
            memset(store->buffer + at, 0, block);
}

void lvol_table_load(struct lvol_store *store, struct lvol_findings *findings, int64_t *memory)
{
    const struct lvol_layout *layout = &store->layout;
    const struct lvol_table_sector *sectors = (void *)store->buffer;
    struct reader reader = {store, findings, *memory};

    for (uint32_t group = 0;
         reader.memory >= 0 && group < lvol_group_count(layout, store->catalog.cluster_count);
         group++) {
        uint32_t number = group * layout->table_sectors;

        read_table(store, lvol_sector_offset(layout, number));
        for (uint32_t i = 0; reader.memory >= 0 && i < layout->table_sectors; i++)
            load_sector(&reader, number + i, &sectors[i]);
    }
    *memory = reader.memory;
}
