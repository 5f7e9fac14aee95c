/* Checking a store, open or not, and repairing it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/lvol/internal.h"

/* Bounds how long the store's lock is held at a time. */
#define STEP_SECTORS 8192

static int scrub_tables(struct lvol_store *store, struct lvol_check *check)
{
    /* A store that was just read has had its tables looked at, but not their copies. */
    int stride = check->is_online ? 1 : 2, rc = 0;

    check->total_bytes = (uint64_t)LVOL_SECTOR * (3 - stride) *
                         (lvol_table_sectors(store, LVOL_OWNERS) + store->catalog.slot_sectors);
    for (int area = stride - 1; area < LVOL_LOG; area += stride)
        for (uint32_t first = 0, end = 1; rc == 0 && first < end; first += STEP_SECTORS) {
            lvol_lock(store);
            end = lvol_table_sectors(store, area & ~1);
            lvol_scrub(store, area, first, MIN(end, first + STEP_SECTORS), &check->findings);
            lvol_unlock(store, 0, NULL);
            if (check->pace)
                rc = check->pace(check, (uint64_t)MIN(end - first, STEP_SECTORS) * LVOL_SECTOR);
        }
    return rc;
}

static void list_volumes(const struct lvol_store *store, struct lvol_findings *findings)
{
    snprintf(findings->store_name, sizeof(findings->store_name), "%s", store->catalog.name);
    findings->leaked_clusters = store->leaked_clusters;
    lvol_foreach (store, lvol) {
        if (lvol->record.flags & LVOL_HIDDEN)
            continue;
        findings->volumes++;
        if (!load_relaxed(&lvol->doubt_floor))
            continue;
        lvol_note_damage(findings, "volume '%s' may have lost data", lvol->record.name);
        if (findings->damaged_volume_count < LVOL_FINDINGS_KEPT)
            memcpy(findings->damaged_volumes[findings->damaged_volume_count], lvol->record.name,
                   LVOL_NAME_BYTES);
        findings->damaged_volume_count++;
    }
}

static int free_leaked(struct lvol_store *store)
{
    struct lvol_bits leaked = {0};
    int rc = lvol_bits_grow(&leaked, store->catalog.cluster_count);

    for (uint32_t cluster = 0; rc == 0 && cluster < store->catalog.cluster_count; cluster++)
        if (store->owners[cluster].layer == LVOL_LEAKED) {
            lvol_set_owner(store, cluster, 0, 0);
            lvol_bits_set(&leaked, cluster);
        }
    rc = rc ?: lvol_table_commit(store, LVOL_FLUSH_TABLE);
    for (uint32_t cluster; rc == 0 && (cluster = lvol_bits_lowest(&leaked)) != UINT32_MAX;) {
        lvol_bits_clear(&leaked, cluster);
        lvol_release_cluster(store, cluster, store->catalog.clear);
        counter_add(&store->leaked_clusters, -1);
    }
    free(leaked.words);
    return rc;
}

/* The first change repairs what loading found, and any commit writes what the scrub found. */
static int repair(struct lvol_store *store, struct lvol_check *check, struct error *error)
{
    const struct lvol_findings *findings = &check->findings;
    int rc;

    if (!findings->damage_count && !findings->leaked_clusters && !findings->spare_super &&
        !findings->spare_catalog && !findings->log_damaged)
        return 0;
    if (findings->needs_salvage || findings->newer_format)
        return fail(
            error, -EUCLEAN,
            "store '%s' cannot be repaired in place: %s; bdev_examine with salvage opens it "
            "read-only",
            store->catalog.name,
            findings->newer_format ? "its format is newer" : findings->damage[0]);
    if ((rc = lvol_begin(store, error)) < 0)
        return rc;
    if (check->guesses)
        lvol_foreach (store, lvol)
            lvol->record.flags &= ~LVOL_DAMAGED;
    if ((rc = free_leaked(store) ?: lvol_rewrite_header(store)) < 0)
        return lvol_end(store, rc, error);
    check->has_repaired = true;
    return lvol_end_and_merge(store, error);
}

static int check_loaded(struct lvol_store *store, struct lvol_check *check, struct error *error)
{
    if (check->is_online) {
        lvol_lock(store);
        lvol_check_header(store, &check->findings);
        lvol_unlock(store, 0, NULL);
    }

    int rc = check->findings.needs_salvage ? 0 : scrub_tables(store, check);
    if (rc < 0)
        return fail(error, rc, "the check of store '%s' was cut short", store->catalog.name);
    list_volumes(store, &check->findings);
    return check->repairs ? repair(store, check, error) : 0;
}

int lvol_store_check(struct bdev *base, struct lvol_check *check, struct error *error)
{
    struct lvol_store *store = lvol_store_on(base);
    int rc;

    if ((check->is_online = store))
        return check_loaded(store, check, error);
    if ((rc = lvol_store_new(base, &store, error)) < 0)
        return rc;
    store->read_only |= !check->repairs;
    if ((rc = lvol_load(store, &check->findings, error)) == 0) {
        rc = check_loaded(store, check, error);
    } else {
        if (rc == -ENOENT && lvol_has_remains(store))
            rc = fail(error, -EUCLEAN, "bdev '%s' has a store's catalog, but no superblock",
                      base->name);
        if (rc == -EUCLEAN && !check->repairs) {
            lvol_note_damage(&check->findings, "%s", error->text);
            rc = 0;
        }
    }
    lvol_store_close(store);
    return rc;
}
