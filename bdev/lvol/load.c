/* Opening a store: the same way after a crash as after a clean stop. Loading writes nothing. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/available_memory.h"
#include "base/control.h"
#include "base/log.h"
#include "bdev/lvol/internal.h"
#include "bdev/lvol/memory_log.h"

void lvol_note_damage(struct lvol_findings *findings, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    if (findings->damage_count < LVOL_FINDINGS_KEPT)
        vsnprintf(findings->damage[findings->damage_count], sizeof(findings->damage[0]), format,
                  arguments);
    va_end(arguments);
    findings->damage_count++;
}

/* One superblock may be all that mkfs or mdadm left of a store. Repairing would ruin their work. */
static int refuse_overwritten(struct lvol_store *store, struct error *error)
{
    char what[LVOL_WHAT_BYTES];

    if (store->bad_super < 0 || lvol_recognise(store, what, error) < 0 || !what[0])
        return 0;
    return fail(error, -ENOENT, "bdev '%s' holds %s, over the remains of a store",
                store->base->name, what);
}

static int load_header(struct lvol_store *store, const struct lvol_catalog **stored,
                       struct error *error)
{
    int rc;

    if ((rc = lvol_read_super(store, error)) < 0 || (rc = refuse_overwritten(store, error)) < 0)
        return rc;
    /* A killed process may have left its last writes in the drive's cache. */
    if ((rc = lvol_flush_base(store->base, LVOL_FLUSH_OPEN)) < 0 && rc != -ECANCELED &&
        !store->base->read_only)
        lvol_memory_logs_doubt(store->super.uuid);
    if (rc < 0 && !store->read_only)
        return fail(error, rc, "cannot flush bdev '%s'", store->base->name);
    return lvol_read_catalog(store, stored, error);
}

/* For all but the leaves. A layer with an impossible size will be left out. */
static uint64_t memory_to_start(const struct lvol_store *store, const struct lvol_catalog *stored)
{
    uint64_t bytes =
        store->catalog.cluster_count * (sizeof(*store->owners) + 1) +
        (uint64_t)store->catalog.slot_sectors * LVOL_SECTOR_SLOTS * sizeof(*store->slots);

    for (uint32_t i = 0; i < stored->record_count; i++) {
        const struct lvol_record *record =
            (const void *)((const char *)(stored + 1) + (size_t)i * LVOL_RECORD_BYTES);
        uint64_t clusters = record->size >> store->layout.shift;

        if (clusters <= LVOL_VOLUME_CLUSTERS_MAX)
            bytes += sizeof(struct lvol) + (clusters / LVOL_LEAF_ENTRIES + 1) * sizeof(uint32_t *);
    }
    return bytes;
}

static int load_rest(struct lvol_store *store, const struct lvol_catalog *stored,
                     struct lvol_findings *findings, struct error *error)
{
    uint64_t bytes = lvol_offset_of(store, store->catalog.cluster_count);
    uint64_t available = available_memory_bytes(), needed = memory_to_start(store, stored);

    snprintf(findings->store_name, sizeof(findings->store_name), "%s", store->catalog.name);
    findings->newer_format = store->catalog.features_to_write;
    findings->spare_super = store->bad_super >= 0;
    findings->spare_catalog = store->stale_copy >= 0;
    if (bytes > store->base->size) {
        lvol_note_damage(findings, "the store has %lu bytes, but its bdev only %lu", bytes,
                         store->base->size);
        findings->needs_salvage = true;
        if (!store->salvaged)
            return 0;
    }
    if (needed > available || lvol_store_alloc_state(store) < 0 ||
        lvol_catalog_load(store, stored, findings) < 0 ||
        lvol_load_tables(store, findings, available - needed) < 0)
        return fail(error, -ENOMEM, "store '%s' on bdev '%s' needs more memory than is available",
                    store->catalog.name, store->base->name);
    lvol_publish_layers(store);
    lvol_count_reserved(store);
    return 0;
}

int lvol_load(struct lvol_store *store, struct lvol_findings *findings, struct error *error)
{
    const struct lvol_catalog *stored;

    return load_header(store, &stored, error) ?: load_rest(store, stored, findings, error);
}

int lvol_store_identify(struct bdev *base, struct lvol_label *label, struct error *error)
{
    const struct lvol_catalog *stored;
    struct lvol_store *store;
    int rc = lvol_store_new(base, &store, error);

    if (rc < 0)
        return rc;
    store->read_only = true;
    if ((rc = load_header(store, &stored, error)) == 0) {
        uuid_unparse_lower(store->super.uuid, label->uuid);
        memcpy(label->name, store->catalog.name, sizeof(label->name));
        label->sealed = lvol_check_seal(store, error) == 0;
    }
    lvol_store_close(store);
    return rc;
}

static int check_features(const struct lvol_store *store, struct error *error)
{
    if (store->catalog.features_to_write && !store->read_only)
        return fail(error, -EPROTONOSUPPORT,
                    "store '%s' has a newer format (features %lu); upgrade Ringway, or read it "
                    "with bdev_examine and salvage",
                    store->catalog.name, store->catalog.features_to_write);
    return 0;
}

static int check_identity(const struct lvol_store *store, struct error *error)
{
    const struct lvol_store *other = lvol_store_with_uuid(store->super.uuid);
    char uuid[UUID_STR_LEN];

    if (store->probed && lvol_check_seal(store, error) < 0)
        return error->code;
    if (other)
        return fail_for(error, -EEXIST, "store_copy", "bdev", store->base->name,
                        "bdev '%s' holds a copy of store '%s', which is open on bdev '%s'; "
                        "bdev_examine with copy_as makes it a store of its own",
                        store->base->name, other->catalog.name, other->base->name);
    uuid_unparse_lower(store->super.uuid, uuid);
    return control_claim("store", uuid, error) ?: lvol_store_check_name(store->catalog.name, error);
}

static int judge(struct lvol_store *store, const struct lvol_findings *findings,
                 struct error *error)
{
    if ((findings->needs_salvage || findings->unreadable) && !store->salvaged)
        return fail(error, -EUCLEAN,
                    "store '%s' on bdev '%s' is damaged: %s. `ringway store check` lists all "
                    "damage%s, and bdev_examine with salvage opens it read-only",
                    store->catalog.name, store->base->name, findings->damage[0],
                    findings->needs_salvage ? "" : ", its --repair gives up what is unreadable");
    if (findings->damage_count)
        log_error("store '%s' is damaged: %s. `ringway store check` lists all damage",
                  store->catalog.name, findings->damage[0]);
    if (findings->log_damaged)
        log_warning("store '%s': a sector of its log is damaged", store->catalog.name);
    if (findings->spare_super || findings->spare_catalog)
        log_warning("store '%s': one copy of its %s is out of date or damaged; the other is used",
                    store->catalog.name, findings->spare_super ? "superblock" : "catalog");
    return 0;
}

static int adopt(struct lvol_store *store, struct error *error)
{
    uuid_t seal;
    int rc;

    lvol_seal(store, seal);
    if (store->read_only || uuid_compare(seal, store->catalog.seal) == 0)
        return 0;
    if ((rc = lvol_begin(store, error)) < 0)
        return rc;
    uuid_copy(store->catalog.seal, seal);
    return lvol_end(store, lvol_commit(store), error);
}

/* Before the volumes are bdevs, since their UUIDs are their names. */
static int change_identity(struct lvol_store *store, const char *name, struct error *error)
{
    int rc = lvol_begin(store, error);

    if (rc < 0)
        return rc;
    memset(store->catalog.name, 0, sizeof(store->catalog.name));
    snprintf(store->catalog.name, sizeof(store->catalog.name), "%s", name);
    lvol_foreach (store, lvol) {
        uuid_t old;

        uuid_copy(old, lvol->record.uuid);
        uuid_generate_random(lvol->record.uuid);
        lvol_foreach (store, snapshot)
            if (uuid_compare(snapshot->record.taken_of, old) == 0)
                uuid_copy(snapshot->record.taken_of, lvol->record.uuid);
    }
    return lvol_end(store, lvol_commit_with_new_uuid(store), error);
}

static int open_as(struct bdev *base, enum lvol_open_mode mode, const char *copy_name,
                   struct lvol_store **opened, struct error *error)
{
    struct lvol_findings findings = {0};
    const struct lvol_catalog *stored;
    struct lvol_store *store;
    int rc = lvol_store_new(base, &store, error);

    if (rc < 0)
        return rc;
    store->probed = mode == LVOL_OPEN_PROBE;
    store->is_copy = copy_name;
    store->salvaged = mode >= LVOL_OPEN_SALVAGE;
    store->guessing = mode == LVOL_OPEN_GUESS;
    store->read_only |= store->salvaged;
    if ((rc = load_header(store, &stored, error)) < 0 ||
        (!copy_name && (rc = check_identity(store, error)) < 0) ||
        (rc = check_features(store, error)) < 0 ||
        (rc = load_rest(store, stored, &findings, error)) < 0 ||
        (rc = judge(store, &findings, error)) < 0 ||
        (copy_name && (rc = change_identity(store, copy_name, error)) < 0) ||
        (rc = lvol_store_publish(store, error)) < 0 || (rc = adopt(store, error)) < 0) {
        lvol_store_close(store);
        return rc;
    }
    if (findings.has_notes)
        lvol_want(store, LVOL_WANT_REPAIR);
    *opened = store;
    return 0;
}

int lvol_store_open(struct bdev *base, enum lvol_open_mode mode, struct lvol_store **opened,
                    struct error *error)
{
    return open_as(base, mode, NULL, opened, error);
}

int lvol_store_open_copy(struct bdev *base, const char *name, struct lvol_store **opened,
                         struct error *error)
{
    if (base->read_only)
        return fail(error, -EROFS, "bdev '%s' is read-only, and a copy's new identity is written",
                    base->name);
    return lvol_store_check_name(name, error)
               ?: open_as(base, LVOL_OPEN_ADOPT, name, opened, error);
}
