/*
 * The areas beside the owner table. They lie in what the header leaves of its last cluster, and in
 * clusters that are taken from the free space when a store is made, grown or first changed.
 */
#include "bdev/lvol/internal.h"

#define PAGE_SECTORS (LVOL_PAGE / LVOL_SECTOR)
#define LOG_PAGES_MAX (LVOL_INTENTS_MAX / LVOL_SECTOR_INTENTS / PAGE_SECTORS)
/* Small clusters leave nothing of the header, and then the end of the second catalog is taken. */
#define HEADER_BYTES_MIN (56 * KIB)

static uint64_t second_catalog(const struct lvol_store *store)
{
    return 2 * LVOL_PAGE + store->super.catalog_bytes;
}

static uint64_t header_end(const struct lvol_store *store)
{
    return lvol_offset_of(store, store->layout.header_clusters);
}

static uint64_t end_of(const struct lvol_run *run)
{
    return run->offset + run->pages * LVOL_PAGE;
}

static bool is_in_data(const struct lvol_store *store, const struct lvol_run *run)
{
    const struct lvol_layout *layout = &store->layout;
    uint32_t first = (run->offset >> layout->shift) - layout->header_clusters;
    uint32_t last = ((end_of(run) - 1) >> layout->shift) - layout->header_clusters;

    return run->offset >= header_end(store) &&
           first / layout->group_clusters == last / layout->group_clusters &&
           first % layout->group_clusters >= layout->table_clusters;
}

bool lvol_runs_are_valid(const struct lvol_store *store)
{
    const struct lvol_catalog *catalog = &store->catalog;
    uint64_t pages[LVOL_AREAS] = {0};

    for (const struct lvol_run *run = store->runs; run < store->runs + catalog->run_count; run++) {
        if (run->area == LVOL_OWNERS || run->area >= LVOL_AREAS || !run->pages ||
            run->offset % LVOL_PAGE || run->offset <= second_catalog(store) ||
            !range_fits(run->offset, run->pages * LVOL_PAGE,
                        lvol_offset_of(store, catalog->cluster_count)) ||
            (end_of(run) > header_end(store) && !is_in_data(store, run)) ||
            (pages[run->area] += run->pages) > UINT32_MAX / PAGE_SECTORS / LVOL_SECTOR_INTENTS)
            return false;
        for (const struct lvol_run *other = store->runs; other < run; other++)
            if (other->offset < end_of(run) && run->offset < end_of(other))
                return false;
    }
    return pages[LVOL_LOG] <= LOG_PAGES_MAX &&
           catalog->slot_sectors <= pages[LVOL_SLOTS] * PAGE_SECTORS &&
           catalog->slot_sectors <= LVOL_SLOTS_MAX / LVOL_SECTOR_SLOTS + PAGE_SECTORS &&
           catalog->slot_sectors % (store->super.block_size / LVOL_SECTOR) == 0;
}

uint32_t lvol_area_sectors(const struct lvol_store *store, enum lvol_area area)
{
    uint32_t pages = 0;

    for (uint32_t i = 0; i < store->catalog.run_count; i++)
        pages += store->runs[i].area == area ? store->runs[i].pages : 0;
    return pages * PAGE_SECTORS;
}

uint32_t lvol_area_locate(const struct lvol_store *store, enum lvol_area area, uint32_t sector,
                          uint64_t *offset)
{
    if (area == LVOL_OWNERS) {
        *offset = lvol_sector_offset(&store->layout, sector);
        return store->layout.table_sectors - sector % store->layout.table_sectors;
    }
    for (uint32_t i = 0; i < store->catalog.run_count; i++) {
        uint32_t sectors = store->runs[i].area == area ? store->runs[i].pages * PAGE_SECTORS : 0;

        if (sector < sectors) {
            *offset = store->runs[i].offset + (uint64_t)sector * LVOL_SECTOR;
            return sectors - sector;
        }
        sector -= sectors;
    }
    *offset = 0;
    return 0;
}

uint64_t lvol_catalog_room(const struct lvol_store *store)
{
    uint64_t room = store->super.catalog_bytes;

    for (uint32_t i = 0; i < store->catalog.run_count; i++)
        room = MIN(room, store->runs[i].offset - second_catalog(store));
    return room;
}

void lvol_areas_mark_used(struct lvol_store *store, uint32_t first)
{
    for (const struct lvol_run *run = &store->runs[first];
         run < store->runs + store->catalog.run_count; run++)
        for (uint32_t cluster = run->offset >> store->layout.shift;
             lvol_offset_of(store, cluster) < end_of(run); cluster++)
            if (lvol_bits_has(&store->free, cluster)) {
                lvol_take_this_cluster(store, cluster);
                counter_add(&store->total_clusters, -1);
            }
}

/* Stretches of the drive that are to be shared out, in order. */
struct supply {
    uint64_t pages;
    uint32_t count;
    struct lvol_run stretches[LVOL_RUNS_MAX];
};

static void add_stretch(struct supply *supply, uint64_t start, uint64_t end)
{
    supply->stretches[supply->count++] = (struct lvol_run){start, (end - start) / LVOL_PAGE};
    supply->pages += (end - start) / LVOL_PAGE;
}

static void add_header(const struct lvol_store *store, struct supply *supply)
{
    uint64_t start = second_catalog(store) + store->super.catalog_bytes, end = header_end(store);
    uint64_t catalog = lvol_catalog_bytes(store) + sizeof(store->runs);

    if (store->super.catalog_bytes >= 8 * HEADER_BYTES_MIN)
        start = MIN(start, MAX(end - HEADER_BYTES_MIN,
                               second_catalog(store) + align_up(catalog, LVOL_PAGE)));
    if (start < end)
        add_stretch(supply, start, end);
}

/* The lowest free clusters. It leaves what thick volumes were promised, and half of the rest. */
static void add_clusters(struct lvol_store *store, struct supply *supply, uint64_t pages,
                         uint32_t stretches_max)
{
    uint32_t left = lvol_store_space(store).free / (supply->pages ? 2 : 1);
    uint64_t cluster_pages = store->super.cluster_bytes / LVOL_PAGE;

    for (uint32_t cluster = lvol_bits_lowest(&store->free);
         cluster < store->catalog.cluster_count && left && supply->pages < pages &&
         supply->count < stretches_max;
         cluster++) {
        uint32_t start = cluster;

        for (; lvol_bits_has(&store->free, cluster) && left &&
               supply->pages + (cluster - start) * cluster_pages < pages;
             left--)
            cluster++;
        if (cluster > start)
            add_stretch(supply, lvol_offset_of(store, start), lvol_offset_of(store, cluster));
    }
}

/* Sets how many pages each area lacks, and returns their sum. */
static uint64_t find_lacks(const struct lvol_store *store, uint64_t lacks[LVOL_AREAS])
{
    uint64_t clusters = store->catalog.cluster_count, sum = 0;
    uint64_t slots = lvol_slots_wanted(store, clusters);
    uint64_t log = lvol_offset_of(store, clusters) / 1024 / LVOL_PAGE;

    lacks[LVOL_OWNERS] = 0;
    lacks[LVOL_OWNERS_COPY] = howmany(lvol_table_sectors(store, LVOL_OWNERS), PAGE_SECTORS);
    lacks[LVOL_SLOTS] = lacks[LVOL_SLOTS_COPY] = howmany(slots, LVOL_SECTOR_SLOTS * PAGE_SECTORS);
    lacks[LVOL_LOG] = MIN(MAX(log, 1), LOG_PAGES_MAX);
    for (int area = LVOL_OWNERS_COPY; area < LVOL_AREAS; area++) {
        lacks[area] -= MIN(lacks[area], lvol_area_sectors(store, area) / PAGE_SECTORS);
        sum += lacks[area];
    }
    return sum;
}

static void give(struct lvol_store *store, struct supply *supply, enum lvol_area area,
                 uint64_t pages)
{
    for (struct lvol_run *stretch = supply->stretches; pages; stretch++) {
        uint32_t count = MIN(pages, stretch->pages);

        if (count)
            store->runs[store->catalog.run_count++] =
                (struct lvol_run){stretch->offset, count, area};
        stretch->offset += count * LVOL_PAGE;
        stretch->pages -= count;
        supply->pages -= count;
        pages -= count;
    }
}

/* The log comes first. The others share the rest, much or little, by what they lack. */
static void share_out(struct lvol_store *store, struct supply *supply,
                      const uint64_t lacks[LVOL_AREAS], uint64_t sum)
{
    uint64_t log_room = LOG_PAGES_MAX - lvol_area_sectors(store, LVOL_LOG) / PAGE_SECTORS;
    uint64_t spare = supply->pages - MIN(supply->pages, sum);
    uint64_t log =
        spare ? lacks[LVOL_LOG] + spare / 2 : MIN(lacks[LVOL_LOG], howmany(supply->pages, 3));

    give(store, supply, LVOL_LOG, MIN(log, log_room));
    sum -= lacks[LVOL_LOG];
    for (int area = LVOL_SLOTS_COPY; area >= LVOL_OWNERS_COPY && sum; sum -= lacks[area--]) {
        /* Rounding favours the slots themselves, which a store cannot do without. */
        uint64_t share = supply->pages * lacks[area] + (area == LVOL_SLOTS ? sum - 1 : 0);

        give(store, supply, area, share / sum);
    }
}

static uint32_t runs_left(const struct lvol_store *store)
{
    uint64_t room = lvol_catalog_room(store) - lvol_catalog_bytes(store);

    uint32_t count = store->catalog.run_count;

    return MIN(LVOL_RUNS_MAX - count,
               room / sizeof(struct lvol_run) + LVOL_HEAD_RUNS - MIN(count, LVOL_HEAD_RUNS));
}

static void add_runs(struct lvol_store *store)
{
    struct supply supply = {0};
    uint64_t lacks[LVOL_AREAS], sum = find_lacks(store, lacks);
    uint32_t first = store->catalog.run_count, left = runs_left(store);

    /* Three more runs are made where one area ends and the next begins. */
    if (!sum || left <= 3)
        return;
    if (!first)
        add_header(store, &supply);
    add_clusters(store, &supply, sum, MIN(left - 3, LVOL_RUNS_MAX / 4));
    if (first ? supply.pages < sum : supply.pages < 2)
        return;
    share_out(store, &supply, lacks, sum);
    lvol_areas_mark_used(store, first);
}

int lvol_areas_provide(struct lvol_store *store, bool commit_anyway)
{
    uint32_t runs = store->catalog.run_count, log = lvol_area_sectors(store, LVOL_LOG);
    uint32_t copied[] = {lvol_area_sectors(store, LVOL_OWNERS_COPY),
                         lvol_area_sectors(store, LVOL_SLOTS_COPY)};
    int rc;

    add_runs(store);
    if (!store->catalog.run_count)
        return -ENOSPC;
    if (runs == store->catalog.run_count && !commit_anyway)
        return 0;
    for (int i = 0; i < 2 && runs < store->catalog.run_count; i++) {
        enum lvol_area table = i ? LVOL_SLOTS : LVOL_OWNERS;

        lvol_table_touch(store, table, copied[i], lvol_table_sectors(store, table));
    }
    /* What the new runs hold must be ours before the catalog points to it. */
    if ((rc = lvol_erase_log(store, log, lvol_area_sectors(store, LVOL_LOG))) < 0 ||
        (rc = lvol_table_commit(store, LVOL_FLUSH_GROW)) < 0)
        return rc;
    return lvol_commit(store);
}
