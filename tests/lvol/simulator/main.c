/*
 * lvol-simulator POINTS [FIRST_SEED [FLUSH]]
 *
 * A seed is one life of a store: it is created over an older one, used at random by guests and an
 * operator, emptied and deleted. That life is replayed with a crash at every seventh of its
 * requests, once by power cut and once by the death of the process. The store is then opened and
 * checked against the model, and the life goes on to further crashes, which can hit the opening. On
 * the way a catalog or a table may rot, and the store may be put back into format 1. Seeds follow
 * each other until POINTS first crashes have been tried. Most lives have a memory log.
 *
 * FLUSH is the number of a flush to leave out, which must make a run fail; LVOL_FLUSHES stands for
 * the guests' own. The first crashes then come just after the places where it was left out.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/available_memory.h"
#include "base/crc32c.h"
#include "base/log.h"
#include "bdev/lvol/internal.h"
#include "tests/lvol/simulator/memory_logs.h"
#include "tests/lvol/simulator/operator.h"

#define EXIT_USAGE 2
#define STRIDE 7
#define AFTER_OMISSION 8

static const struct geometry {
    uint32_t drive_block, volume_block, part, cluster;
} geometries[] = {
    {512, 512, 1024, 4096},  {4096, 4096, 4096, 16384}, {512, 512, 512, 4096},
    {4096, 512, 4096, 8192}, {512, 512, 2048, 4096},    {512, 512, 4096, 8192},
    {512, 512, 4096, 4096},
};

static const struct geometry *geometry;
static int left_out = -1;
static bool follows_omission[1 << 14]; /* by request, in this life without a crash */
static uint64_t first_request;
static bool has_crashed; /* or will, in this replay */
static uint64_t ticks, crashes, crashes_in_open, upgrades;
static enum presence store_presence;
static bool power_was_cut; /* since the model was last checked */
static bool one_catalog;   /* the other may be torn or spoilt, so none may rot */

/* These replace bdev/lvol/flush.c and base/log.c. */
int lvol_flush_base(struct bdev *base, enum lvol_flush purpose)
{
    if ((int)purpose != left_out)
        return bdev_io_wait(base, BDEV_FLUSH, 0, 0, 0, NULL);
    for (unsigned i = 1; drive.requests >= first_request && !has_crashed && i <= AFTER_OMISSION;
         i++)
        follows_omission[(drive.requests - first_request + i) % sizeof(follows_omission)] = true;
    return 0;
}

void log_line(enum log_level level, const char *format, ...)
{
}

bool log_limit_allows(struct log_limit *limit)
{
    return false;
}

void log_stop(void)
{
}

/* Asking the host would take most of the time. */
uint64_t available_memory_bytes(void)
{
    return UINT64_MAX;
}

static uint64_t tick(void)
{
    return ticks += 1 + pick(2);
}

static int create_store(const char *name)
{
    struct lvol_store_options options = {.name = name,
                                         .cluster_bytes = geometry->cluster,
                                         .part_bytes = geometry->part,
                                         .catalog_bytes = LVOL_PAGE,
                                         .table_bytes = drive.bdev.block_size << pick(2),
                                         .clear = pick(4),
                                         .force = !strcmp(name, "old") || pick(8)};
    struct error error;

    store = NULL;

    int rc = lvol_store_create(&drive.bdev, &options, &store, &error);
    if (rc == -EEXIST) {
        options.force = true;
        rc = lvol_store_create(&drive.bdev, &options, &store, &error);
    }
    if (rc < 0 && !drive.crashed)
        violate("cannot create a store: %s", error.text);
    return rc;
}

static void close_store(void)
{
    guests_run = false;
    for (struct volume *volume = volumes; store && volume < volumes + VOLUMES_MAX; volume++)
        operator_drain(volume);
    if (store)
        lvol_store_close(store);
    store = NULL;
}

static struct lvol *find(const struct volume *volume)
{
    lvol_foreach (store, lvol)
        if (lvol->registered && (strcmp(lvol->record.name, volume->name) == 0 ||
                                 strcmp(lvol->record.name, volume->next_name) == 0))
            return lvol;
    return NULL;
}

/* Returns whether the volume is there. */
static bool verify_volume(struct volume *volume)
{
    struct lvol *lvol = volume->presence == ABSENT ? NULL : find(volume);

    if (!lvol) {
        if (volume->presence == PRESENT)
            violate("%s is lost", volume->name);
        volume->presence = ABSENT;
        return false;
    }

    uint32_t flags = lvol->record.flags, blocks = lvol->bdev.size / lvol->bdev.block_size;
    if ((blocks != volume->blocks && blocks != volume->next_blocks) ||
        (volume->read_only && !lvol->bdev.read_only) ||
        (!volume->importing && flags & LVOL_IMPORTING) || (volume->thick && !(flags & LVOL_THICK)))
        violate("%s has lost a change of its size or kind", volume->name);

    bool sealed = (volume->importing && !(flags & LVOL_IMPORTING)) || lvol->bdev.read_only;
    volume->presence = PRESENT;
    volume->blocks = volume->next_blocks = blocks;
    volume->read_only = lvol->bdev.read_only;
    volume->thick = flags & LVOL_THICK;
    volume->importing = flags & LVOL_IMPORTING;
    memcpy(volume->name, lvol->record.name, sizeof(volume->name));
    memcpy(volume->next_name, lvol->record.name, sizeof(volume->name));
    if (model_verify(volume, lvol, power_was_cut && !sealed))
        volume->lvol = lvol;
    return true;
}

static void verify_store(void)
{
    unsigned expected = 0, found = 0;

    if (store->catalog.cluster_count < known_clusters)
        violate("the store has lost its growth");
    known_clusters = store->catalog.cluster_count;
    for (struct volume *volume = volumes; volume < volumes + VOLUMES_MAX; volume++)
        expected += verify_volume(volume);
    lvol_foreach (store, lvol)
        found += lvol->registered;
    if (found != expected)
        violate("a deleted volume is back");
    power_was_cut &= drive.crashed;
}

static void open_store(void)
{
    uint64_t writes = drive.writes;
    struct error error;
    int rc = lvol_store_open(&drive.bdev, LVOL_OPEN_PROBE, &store, &error);

    if (drive.writes != writes)
        violate("opening the store wrote to it");
    if (rc == -EUCLEAN && memory_logs_are_in_doubt())
        rc = lvol_store_check(&drive.bdev, &(struct lvol_check){.repairs = true}, &error)
                 ?: lvol_store_open(&drive.bdev, LVOL_OPEN_PROBE, &store, &error);
    crashes_in_open += drive.crashed;
    if (drive.crashed)
        return;
    if (rc == 0 && strcmp(store->catalog.name, "old") == 0 && store_presence == UNSURE)
        close_store();
    else if (rc == 0 && store_presence == ABSENT)
        violate("a deleted store is back");
    else if (rc < 0 && (rc != -ENOENT || store_presence == PRESENT))
        violate("the store does not open: %s", error.text);
    if (store) {
        store_presence = PRESENT;
        one_catalog = store->stale_copy >= 0;
        verify_store();
    }
}

static void plan_crash(uint64_t within)
{
    drive.crash_at = drive.requests + 1 + pick(within);
    drive.crash = pick(CRASH_KINDS);
}

static void recover(void)
{
    while (drive.crashed && !violation[0]) {
        crashes++;
        power_was_cut |= drive.crash == CRASH_POWER;
        close_store();
        drive_restart();
        if (pick(3))
            plan_crash(pick(2) ? 16 : 80);
        open_store();
    }
}

/* Rot in either catalog of a store at rest must lose nothing. */
static void spoil_a_catalog(void)
{
    if (one_catalog || drive.crashed)
        return;
    one_catalog = true;
    drive_damage(2 * LVOL_PAGE + pick(2) * LVOL_PAGE + pick(sizeof(struct lvol_catalog)));
    drive_crash_now(pick(CRASH_KINDS));
}

/* Likewise in either copy of a table. Two bytes are more than a checksum can correct. */
static void spoil_a_table(void)
{
    enum lvol_area area = pick(LVOL_LOG), table = area & ~1U;
    uint32_t sectors = MIN(lvol_table_sectors(store, table), lvol_area_sectors(store, table + 1));
    uint64_t offset;

    if (!store->repaired || !sectors || drive.crashed)
        return;
    lvol_area_locate(store, area, pick(2) ? 0 : pick(sectors), &offset);
    drive_damage(offset + pick(64));
    drive_damage(offset + 64 + pick(LVOL_SECTOR - 64));
    drive_crash_now(pick(CRASH_KINDS));
}

static void write_old_catalogs(void)
{
    static char page[LVOL_PAGE];
    struct lvol_catalog *catalog = (void *)page;
    size_t start = offsetof(struct lvol_catalog, record_count);

    bdev_io_wait(&drive.bdev, BDEV_READ, 0, 2 * LVOL_PAGE, LVOL_PAGE, page);
    catalog->features_to_read = 0;
    memset(&catalog->part_shift, 0, (char *)(catalog + 1) - (char *)&catalog->part_shift);
    catalog->crc =
        crc32c(0, page + start,
               sizeof(*catalog) + (size_t)catalog->record_count * LVOL_RECORD_BYTES - start);
    for (unsigned copy = 0; copy < 2; copy++)
        bdev_io_wait(&drive.bdev, BDEV_WRITE, BDEV_FUA, (2 + copy) * LVOL_PAGE, LVOL_PAGE, page);
}

/* With whole clusters and no marks, a store is of format 1 but for its catalog. */
static void turn_old(void)
{
    struct error error;

    if (block_size != drive.bdev.block_size || drive.crashed)
        return;
    for (struct volume *volume = volumes; volume < volumes + VOLUMES_MAX; volume++)
        operator_drain(volume);

    if (drive.crashed)
        return;
    drive.crash_at = 0;
    ASSERT(lvol_begin(store, &error) == 0);
    while (lvol_fill_for_slots(store))
        ;
    lvol_end(store, 0, &error);
    for (uint32_t i = 0; !store->mark_slot_count && i < store->catalog.run_count; i++)
        bdev_io_wait(&drive.bdev, BDEV_DISCARD, BDEV_FUA, store->runs[i].offset,
                     store->runs[i].pages * LVOL_PAGE, NULL);
    if (!store->mark_slot_count) {
        write_old_catalogs();
        upgrades++;
    }
    drive_crash_now(CRASH_PROCESS);
}

static void use_store(unsigned actions, bool rot)
{
    while (actions-- > 0 && store && !violation[0]) {
        guests_run = true;
        operator_act();
        if (rot && !pick(4))
            (pick(2) ? spoil_a_catalog : spoil_a_table)();
        for (unsigned turns = pick(40); turns > 0 && !drive.crashed; turns--)
            operator_wait();
        if (rot && !pick(8))
            turn_old();
        if (drive.crashed) {
            recover();
            /* The replays of other crashes cover the rest of this life. */
            actions = MIN(actions, 3);
            rot = true;
        }
    }
}

static void empty_and_delete_store(void)
{
    struct error error;

    guests_run = false;
    for (struct volume *volume = volumes; volume < volumes + VOLUMES_MAX; volume++)
        if (volume->lvol && !drive.crashed)
            operator_delete(volume);
    if (drive.crashed)
        return;

    struct lvol_space space = lvol_store_space(store);
    if (space.free != space.total || store->catalog.record_count)
        violate("an empty store has %u of %u clusters free", space.free, space.total);
    if (store->free_slots !=
        MIN(store->catalog.slot_sectors * LVOL_SECTOR_SLOTS, lvol_bounds.slots))
        violate("an empty store has slots in use");
    store_presence = UNSURE;
    if (lvol_store_delete(store, &error) == 0) {
        store = NULL;
        store_presence = ABSENT;
    }
}

/* Returns how many requests the drive saw. */
static uint64_t live(uint64_t life, uint64_t crash_at, enum crash crash)
{
    seed = life * 0x2545f4914f6cdd1d;
    ticks = known_clusters = 0;
    power_was_cut = one_catalog = false;
    guests_start();
    geometry = &geometries[life % ARRAY_SIZE(geometries)];
    block_size = geometry->volume_block;
    lvol_bounds = (struct lvol_bounds){life % 3 ? 4 + pick(20) : 64, life % 4 ? 96 : 4 + pick(8)};
    memory_logs_start(life % 11 % 5 % 2 == 0);
    lvol_bounds.notes = lvol_bounds.intents + (has_memory_logs ? pick(64) : 0);
    /* One write with FUA binds a store to its drive's log until the next pause. */
    guests_use_fua = !has_memory_logs || life % 13 % 3 == 0;
    if (!guests_use_fua && life % 13 % 3 == 1)
        lvol_bounds.intents = 1 + pick(4);
    drive_start(geometry->drive_block,
                MIN(geometry->cluster * (14 + pick(life % 2 ? 70 : 12)), DRIVE_BYTES_MAX));
    drive.ignores_guest_flush = left_out == LVOL_FLUSHES;
    create_store("old");
    close_store();

    first_request = drive.requests;
    has_crashed = crash_at;
    drive.crash_at = crash_at ? first_request + crash_at : 0;
    drive.crash = crash;
    store_presence = UNSURE;
    if (create_store("new") == 0)
        store_presence = PRESENT;
    recover();
    use_store(6 + life % 5 * 5, false);
    if (store && !violation[0])
        empty_and_delete_store();

    uint64_t requests = drive.requests - first_request;
    has_crashed = true;
    if (!drive.crashed)
        drive_crash_now(CRASH_POWER);
    recover();
    close_store();
    drive_stop();
    guests_stop();
    if (violation[0]) {
        printf("FAILED: seed %lu, %s at request %lu: %s\n", life,
               crash == CRASH_POWER ? "power cut" : "process death", crash_at, violation);
        exit(EXIT_FAILURE);
    }
    return requests;
}

static bool is_tried(uint64_t life, uint64_t at)
{
    /* These have no place of their own before the first crash. */
    if (left_out < 0 || left_out == LVOL_FLUSH_OPEN || left_out == LVOL_FLUSH_REPAIR ||
        left_out == LVOL_FLUSHES)
        return (life / ARRAY_SIZE(geometries) + at) % STRIDE == 0;
    return follows_omission[at % sizeof(follows_omission)];
}

int main(int argc, char **argv)
{
    uint64_t wanted = argc > 1 ? strtoull(argv[1], NULL, 10) : 0, points = 0;
    uint64_t first = argc > 2 ? strtoull(argv[2], NULL, 10) : 1, life = first;

    left_out = argc > 3 ? atoi(argv[3]) : -1;
    if (!wanted || left_out > LVOL_FLUSHES) {
        fprintf(stderr, "usage: %s POINTS [FIRST_SEED [FLUSH]], with FLUSH from 0 to %d\n", argv[0],
                LVOL_FLUSHES);
        return EXIT_USAGE;
    }
    setenv("RINGWAY_HOST_ID", "simulator", true);
    reactors_start_manual(tick);
    bdevs_start();
    for (; points < wanted; life++) {
        memset(follows_omission, false, sizeof(follows_omission));
        for (uint64_t at = 1, requests = live(life, 0, CRASH_POWER); at <= requests; at++)
            for (int crash = 0; crash < CRASH_KINDS && is_tried(life, at); crash++, points++)
                live(life, at, crash);
    }
    bdevs_stop();
    reactors_stop();
    printf("nothing lost: %lu crash points in %lu lives; %lu crashes in all, %lu while opening; "
           "%lu writes refused for space; %lu upgrades; %lu memory logs found\n",
           points, life - first, crashes, crashes_in_open, guests_refused, upgrades,
           memory_logs_found);
    return EXIT_SUCCESS;
}
