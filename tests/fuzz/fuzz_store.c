/*
 * A volume store's metadata. The input is a list of changes to a store with volumes, snapshots and
 * clones, after which checksums are repaired. A store that opens for writing must keep its volumes
 * apart, and must be found whole after use, or after a repair.
 */
#include <string.h>

#include "base/crc32c.h"
#include "bdev/lvol/internal.h"
#include "bdev/lvol/quota.h"
#include "tests/fuzz/support/drive.h"
#include "tests/fuzz/support/fuzz.h"

#define CLUSTER LVOL_PAGE
#define CATALOGS (2 * LVOL_PAGE)
#define VOLUME_CLUSTERS 6
#define LAYERS_MAX ((LVOL_PAGE - sizeof(struct lvol_catalog)) / LVOL_RECORD_BYTES)

static uint64_t areas[LVOL_AREAS]; /* where each starts */
static struct error error;

/* A manual reactor has no worker, so the store's steps are taken here. */
static void on_done(struct bdev_io *io)
{
    io->done = NULL;
}

static int transfer(struct lvol *lvol, enum bdev_op op, unsigned cluster, uint8_t *byte)
{
    static uint8_t data[CLUSTER];
    struct iovec iov = {data, MIN(CLUSTER, lvol->bdev.block_size)};
    struct bdev_io io = {.op = op,
                         .iov = &iov,
                         .iov_count = 1,
                         .offset = cluster * CLUSTER,
                         .length = op == BDEV_DISCARD ? CLUSTER : iov.iov_len,
                         .done = on_done};

    memset(data, *byte, iov.iov_len);
    bdev_submit(&lvol->bdev, &io);
    for (unsigned turns = 0; io.done; turns++) {
        CHECK(turns < 10000);
        fuzz_turn();
        lvol_store_step(lvol->store);
    }
    *byte = data[0];
    return io.status;
}

/* It is saved as a crash would leave it, with intents in its log. */
static void make_store(uint8_t *image)
{
    struct lvol_store_options options = {"pool", CLUSTER, LVOL_PAGE, LVOL_SECTOR, LVOL_SECTOR};
    struct lvol *thin, *thick, *older, *newer, *clone;
    struct lvol_store *store;

    CHECK(lvol_store_create(&drive.bdev, &options, &store, &error) == 0);
    CHECK(lvol_create(
              store,
              &(struct lvol_options){"thin", VOLUME_CLUSTERS * CLUSTER, .labels = {"a=b,t=x"}},
              &thin, &error) == 0);
    CHECK(transfer(thin, BDEV_WRITE, 0, &(uint8_t){1}) == 0);
    CHECK(lvol_snapshot(thin, "older", &older, &error) == 0);
    CHECK(transfer(thin, BDEV_WRITE, 1, &(uint8_t){2}) == 0);
    CHECK(lvol_snapshot(thin, "newer", &newer, &error) == 0);
    CHECK(lvol_clone(older, &(struct lvol_options){"clone"}, &clone, &error) == 0);
    CHECK(transfer(clone, BDEV_WRITE, 0, &(uint8_t){3}) == 0);
    CHECK(lvol_create(store, &(struct lvol_options){"thick", 2 * CLUSTER, LVOL_THICK}, &thick,
                      &error) == 0);
    CHECK(transfer(thick, BDEV_WRITE, 1, &(uint8_t){4}) == 0);
    CHECK(lvol_delete(older, &error) == 0);
    CHECK(lvol_set_quota(store, &(struct label){"t", "x"}, 3 * CLUSTER, &error) == 0);
    CHECK(lvol_set_quota(store, &(struct label){"t", "y"}, CLUSTER, &error) == 0);
    CHECK(lvol_set_max_overcommit(store, 1000, &error) == 0);
    CHECK(transfer(thin, BDEV_DISCARD, 1, &(uint8_t){0}) == 0);
    CHECK(transfer(thin, BDEV_WRITE, 2, &(uint8_t){5}) == 0);
    for (int area = 0; area < LVOL_AREAS; area++)
        CHECK(lvol_area_locate(store, area, 0, &areas[area]));
    memcpy(image, drive.data, DRIVE_BYTES);
    lvol_store_close(store);
}

static void repair_sector(uint8_t *sector)
{
    uint32_t checksum = lvol_sector_crc(sector);

    memcpy(sector + LVOL_SECTOR - sizeof(checksum), &checksum, sizeof(checksum));
}

static void repair_catalog(uint8_t *page)
{
    struct lvol_catalog *catalog = (void *)page;
    size_t start = offsetof(struct lvol_catalog, record_count);
    size_t end = sizeof(*catalog) + MIN(catalog->record_count, LAYERS_MAX) * LVOL_RECORD_BYTES;

    catalog->tail_crc = crc32c(0, page + end, MIN(catalog->tail_bytes, LVOL_PAGE - end));
    catalog->crc = crc32c(0, page + start, end - start);
}

static void change(struct input *input)
{
    const struct {
        uint64_t copies[2], bytes;
        void (*repair)(uint8_t *start);
    } parts[] = {
        {{0, LVOL_PAGE}, 64, repair_sector},
        {{CATALOGS, CATALOGS + LVOL_PAGE}, KIB + 256, repair_catalog},
        {{areas[LVOL_OWNERS], areas[LVOL_OWNERS_COPY]}, LVOL_SECTOR, repair_sector},
        {{areas[LVOL_SLOTS], areas[LVOL_SLOTS_COPY]}, LVOL_SECTOR, repair_sector},
        {{areas[LVOL_LOG], areas[LVOL_LOG] + LVOL_SECTOR}, 128, repair_sector},
    };
    unsigned code = take_number(input, 1), place = take_number(input, 2);
    unsigned part = ((code & 3) + (place >> 15) * 4) % ARRAY_SIZE(parts);
    size_t offset = place % parts[part].bytes, bytes = (code >> 5) + 1;
    uint64_t value = take_number(input, bytes);

    for (int copy = 0; copy < 2; copy++) {
        uint8_t *start = drive.data + parts[part].copies[copy];

        if (code & 4 << copy)
            continue;
        memcpy(start + offset, &value, bytes);
        if (!(code & 16))
            parts[part].repair(start);
    }
}

/* One whose migration is not resolved holds its requests, and takes no change. */
static bool serves(const struct lvol *lvol)
{
    return lvol->registered && !lvol->mover;
}

/* The first byte of each cluster of each volume, or -1 where it cannot be read. */
static void read_all(struct lvol_store *store, int seen[][VOLUME_CLUSTERS])
{
    for (unsigned i = 0; i < MIN(store->catalog.record_count, LAYERS_MAX); i++)
        for (unsigned cluster = 0; cluster < VOLUME_CLUSTERS; cluster++) {
            struct lvol *lvol = store->layers[i];
            uint8_t byte = 0;

            seen[i][cluster] =
                serves(lvol) && transfer(lvol, BDEV_READ, cluster, &byte) == 0 ? byte : -1;
        }
}

/* What the writer has added up must be what a count from the start finds. */
static void check_quotas(struct lvol_store *store)
{
    for (uint32_t i = 0; i < store->quota_count; i++) {
        uint32_t used = 0;

        lvol_foreach (store, lvol)
            used += lvol->quota == &store->quotas[i] ? lvol_allocated_clusters(lvol) : 0;
        CHECK(used == store->quotas[i].used);
    }
}

static void use(struct lvol_store *store, unsigned choice)
{
    int expected[LAYERS_MAX][VOLUME_CLUSTERS] = {0}, seen[LAYERS_MAX][VOLUME_CLUSTERS] = {0};
    struct lvol *created;

    while (lvol_store_step(store))
        ;
    read_all(store, expected);
    if (store->read_only || !store->catalog.record_count)
        return;
    for (unsigned i = 0; i < MIN(store->catalog.record_count, LAYERS_MAX); i++)
        for (unsigned cluster = 0; cluster < 3 && serves(store->layers[i]); cluster++) {
            uint8_t byte = 16 + 3 * i + cluster;

            if (transfer(store->layers[i], BDEV_WRITE, cluster, &byte) == 0)
                expected[i][cluster] = byte;
        }
    read_all(store, seen);
    CHECK(memcmp(seen, expected, sizeof(seen)) == 0);
    check_quotas(store);

    struct lvol *lvol = store->layers[(choice >> 2) % store->catalog.record_count];
    if (serves(lvol) && choice % 4 == 1)
        lvol_delete(lvol, &error);
    else if (serves(lvol) && choice % 4 == 2)
        lvol_snapshot(lvol, "later", &created, &error);
    else if (serves(lvol) && choice % 4 == 3)
        lvol_clone(lvol, &(struct lvol_options){"later"}, &created, &error);
    while (lvol_store_step(store))
        ;
}

/* A salvage walks the table of all the clusters that a catalog claims, even past the drive's end.
 */
static bool is_costly_to_salvage(void)
{
    const struct lvol_catalog *first = (void *)(drive.data + CATALOGS);
    const struct lvol_catalog *second = (void *)(drive.data + CATALOGS + LVOL_PAGE);

    return MAX(first->cluster_count, second->cluster_count) > 10000;
}

static int check(struct lvol_check *how)
{
    drive.forbids_changes = !how->repairs;
    return lvol_store_check(&drive.bdev, how, &error);
}

void fuzz_one(struct input *input)
{
    static uint8_t original[DRIVE_BYTES];
    enum lvol_open_mode mode = take_number(input, 1) % (LVOL_OPEN_GUESS + 1);
    struct lvol_check before = {0}, after = {0};
    unsigned choice = take_number(input, 1);
    struct lvol_store *store;

    drive_create(LVOL_SECTOR, (struct bdev_limits){0});
    if (!areas[LVOL_LOG])
        make_store(original);
    memcpy(drive.data, original, DRIVE_BYTES);
    while (input->left)
        change(input);
    if (mode >= LVOL_OPEN_SALVAGE && is_costly_to_salvage())
        mode = LVOL_OPEN_ADOPT;

    bool whole = check(&before) == 0 && !before.findings.damage_count;
    drive.forbids_changes = before.findings.needs_salvage || mode >= LVOL_OPEN_SALVAGE;
    if (lvol_store_open(&drive.bdev, mode, &store, &error) < 0)
        return;
    CHECK(!before.findings.needs_salvage || store->read_only);
    use(store, choice);
    lvol_store_close(store);
    if (whole || check(&(struct lvol_check){.repairs = true, .guesses = true}) == 0)
        CHECK(check(&after) == 0 && !after.findings.damage_count);
}
