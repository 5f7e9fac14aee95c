/* The first change after opening: it makes the drive agree with what was found, in both copies. */
#include <string.h>

#include "base/log.h"
#include "bdev/lvol/internal.h"

struct scrub {
    struct lvol_store *store;
    enum lvol_area area;
    struct lvol_findings *findings;
};

/* The entries of a deleted layer stay on the drive. */
static bool lists_the_same(const struct lvol_store *store, const struct lvol_sector *found,
                           const struct lvol_sector *expected)
{
    for (unsigned i = 0; i < LVOL_SECTOR_OWNERS; i++) {
        struct lvol_owner owner = found->owners[i];

        if (memcmp(&owner, &expected->owners[i], sizeof(owner)) != 0 &&
            (expected->owners[i].layer || owner.layer >= store->catalog.next_id ||
             lvol_layer_find(store, owner.layer)))
            return false;
    }
    return true;
}

static bool scrub_sector(void *context, uint32_t number, struct lvol_sector *found)
{
    struct scrub *scrub = context;
    struct lvol_store *store = scrub->store;
    enum lvol_area table = scrub->area & ~1U;
    struct lvol_sector expected;
    uint64_t offset;

    lvol_table_encode(store, table, number, &expected);
    if (found && memcmp((char *)found, (char *)&expected, sizeof(expected)) == 0)
        return true;

    bool is_whole = found && lvol_sector_is_whole(found, store->super.uuid, table, number);
    if (is_whole && table == LVOL_OWNERS && lists_the_same(store, found, &expected))
        return true;

    /* A crash can leave the copies apart, and a freed slot waits for the next commit. */
    uint32_t block = number / (store->super.block_size / LVOL_SECTOR);
    bool is_due = !store->repaired || lvol_bits_has(&store->dirty[table == LVOL_SLOTS], block);
    lvol_area_locate(store, scrub->area, number, &offset);
    if (scrub->findings && !(is_whole && is_due))
        lvol_note_damage(scrub->findings, "the table sector at byte %lu is %s", offset,
                         found ? "damaged" : "unreadable");
    lvol_table_touch(store, table, number, number + 1);
    return true;
}

void lvol_scrub(struct lvol_store *store, enum lvol_area area, uint32_t first, uint32_t end,
                struct lvol_findings *findings)
{
    lvol_scan(store, area, first, end, scrub_sector, &(struct scrub){store, area, findings});
}

static int repair(struct lvol_store *store)
{
    uint32_t log = align_up(store->log_sectors_used, store->super.block_size / LVOL_SECTOR);
    bool is_upgrade = !store->is_new_format;
    int rc;

    if ((rc = lvol_rewrite_replayed(store)) < 0)
        return rc;
    if (store->bad_super >= 0 && (rc = lvol_write_super(store, store->bad_super)) < 0)
        return rc;
    /* A catalog that could not be read may be the newer, and may have a volume as a snapshot. */
    if ((store->stale_copy >= 0 || store->catalog_is_behind) && (rc = lvol_commit(store)) < 0)
        return rc;
    lvol_scrub(store, LVOL_OWNERS_COPY, 0, lvol_table_sectors(store, LVOL_OWNERS), NULL);
    lvol_scrub(store, LVOL_SLOTS_COPY, 0, lvol_table_sectors(store, LVOL_SLOTS), NULL);
    if ((rc = lvol_table_commit_owners(store, LVOL_FLUSH_REPAIR)) < 0 ||
        (rc = lvol_table_commit(store, LVOL_FLUSH_CHECKPOINT)) < 0 ||
        (rc = lvol_erase_log(store, 0, log)) < 0 || (rc = lvol_areas_provide(store, false)) < 0)
        return rc;
    lvol_forget_replayed(store, true);
    if (is_upgrade)
        log_info("store '%s' now has format 2, which Ringway 0.1.0 does not open",
                 store->catalog.name);
    return 0;
}

int lvol_prepare_change(struct lvol_store *store)
{
    if (store->read_only)
        return -EROFS;
    if (!store->changed) {
        store_relaxed(&store->changed, true);

        int rc = lvol_pause(store) ?: repair(store);
        lvol_fail_store(store, rc, "preparing for its first change");
        store_relaxed(&store->repaired, rc == 0);
        lvol_resume(store);
    }
    return load_relaxed(&store->failed) ? -EIO : 0;
}
