#include "target/nbd/import.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/control.h"
#include "base/log.h"
#include "bdev/core/extents.h"
#include "bdev/lvol/transit.h"

struct import {
    struct job *job;
    struct lvol *written;
    char clone_name[LVOL_NAME_BYTES]; /* for a full backup */
    bool is_delta;
    struct bdev_user target; /* of a delta, which no guest may have meanwhile */
};

const unsigned char *image_id_of(const struct lvol *lvol)
{
    const struct lvol_record *record = &lvol->record;

    /* What is guessed in a damaged store may not be what the snapshot held. */
    if (!(record->flags & LVOL_READ_ONLY) || lvol->store->guessing)
        return NULL;
    return uuid_is_null(record->image_id) ? record->uuid : record->image_id;
}

static bool has_id(const struct lvol *lvol, const uuid_t id)
{
    return lvol->registered && image_id_of(lvol) && uuid_compare(image_id_of(lvol), id) == 0;
}

static struct lvol *find_named(const struct lvol_store *store, const char *name)
{
    lvol_foreach (store, lvol)
        if (lvol->registered && strcmp(lvol->record.name, name) == 0)
            return lvol;
    return NULL;
}

int import_free_name(struct lvol_store *store, const char *name, struct error *error)
{
    struct lvol *lvol = find_named(store, name);

    if (strlen(name) >= LVOL_NAME_BYTES)
        return fail(error, -EINVAL, "a volume's name has at most %d bytes", LVOL_NAME_BYTES - 1);
    if (!lvol)
        return name_check("volume", name, error);
    if (lvol->record.flags & LVOL_IMPORTING && !transfer_has(&lvol->bdev))
        return lvol_delete(lvol, error);
    return fail(error, -EEXIST, "there is already a volume '%s'; choose another name",
                lvol->bdev.alias);
}

static bool is_unchanged(struct bdev *bdev, struct bdev *since)
{
    CONTROL_UNLOCKED("its store");
    struct bdev_extent extent;

    for (uint64_t at = 0; at < bdev->size; at += extent.length)
        if (bdev_extent(bdev, since, at, bdev->size - at, &extent) < 0 ||
            !(extent.flags & BDEV_EXTENT_UNCHANGED))
            return false;
    return bdev->size == since->size;
}

static int refuse_delta(const struct import_options *options, const char *why, struct error *error)
{
    const char *store = options->store->catalog.name;
    char advice[3 * LVOL_NAME_BYTES] = "import the earlier qcow2 exports first, in their order";

    lvol_foreach (options->store, lvol)
        if (has_id(lvol, options->base_id))
            snprintf(advice, sizeof(advice), "apply it to a new clone of '%s'", lvol->bdev.alias);
    return fail_for(error, -ESTALE, "wrong_base", "store", store,
                    "this is a delta, and volume '%s/%.64s' %s; %s", store, options->name, why,
                    advice);
}

static int find_base(const struct import_options *options, struct lvol **target, struct lvol **base,
                     struct error *error)
{
    if (!(*target = find_named(options->store, options->name)))
        return refuse_delta(options, "does not exist", error);
    /* This covers the base: a snapshot that has clones moves only together with them. */
    if (lvol_check_still(*target, error) < 0)
        return error->code;
    if ((*target)->record.flags & (LVOL_READ_ONLY | LVOL_IMPORTING))
        return refuse_delta(options, "cannot be written", error);
    if (!TAILQ_EMPTY(&(*target)->bdev.users))
        return fail(error, -EBUSY, "volume '%s' is in use by %s, and takes no delta meanwhile",
                    (*target)->bdev.alias, TAILQ_FIRST(&(*target)->bdev.users)->name);
    for (*base = lvol_origin(*target); *base && !has_id(*base, options->base_id);
         *base = lvol_origin(*base))
        if (has_id(*base, options->image_id))
            return refuse_delta(options, "has it already", error);
    if (!*base)
        return refuse_delta(options, "does not come from the snapshot that it follows", error);
    if (!is_unchanged(&(*target)->bdev, &(*base)->bdev))
        return refuse_delta(options, "has changed since the snapshot that it follows", error);
    if (options->size < (*base)->record.size)
        return fail(error, -EINVAL, "a delta cannot be smaller than its base");
    return 0;
}

static bool discard(struct lvol *written)
{
    struct error error;
    int rc = lvol_delete(written, &error);

    if (rc < 0)
        log_error("an unfinished import stays: %s", error.text);
    return rc == 0;
}

/* One with no date is of format 1. It stays, since a change would convert its store. */
static struct lvol *find_unfinished(const struct lvol_store *store)
{
    lvol_foreach (store, lvol)
        if (lvol->registered && lvol->record.flags & LVOL_IMPORTING && lvol->record.created)
            return lvol;
    return NULL;
}

void import_sweep(struct lvol_store *store)
{
    for (struct lvol *lvol; !store->read_only && (lvol = find_unfinished(store));) {
        log_info("volume '%s' is deleted, since its import was cut short", lvol->bdev.alias);
        if (!discard(lvol))
            break;
    }
}

static int put_in_place(struct import *import, struct error *error)
{
    struct lvol_options options = {import->clone_name, .labels = import->written->record.labels};
    struct lvol *clone;
    int rc = lvol_finish_import(import->written, error);

    if (rc < 0)
        return rc;
    if (import->is_delta)
        return import->target.bdev
                   ? lvol_rebase(lvol_of(import->target.bdev), import->written, error)
                   : fail(error, -ENODEV, "the volume that the delta was for has gone");
    return import->clone_name[0] ? lvol_clone(import->written, &options, &clone, error) : 0;
}

static int conclude(void *context, int rc, struct error *error)
{
    struct import *import = context;

    if (rc < 0 || (rc = put_in_place(import, error)) < 0)
        discard(import->written);
    return rc;
}

static void on_target_removed(struct bdev_user *user)
{
    bdev_close(user);
    job_cancel(container_of(user, struct import, target)->job, "its volume was removed");
}

static void release(void *context)
{
    struct import *import = context;

    bdev_close(&import->target);
    free(import);
}

static int start_job(const struct import_options *options, struct lvol *written,
                     struct lvol *target, struct job **job, struct error *error)
{
    struct import *import = must_alloc(sizeof(*import));
    const struct transfer_options transfer = {.bdev = &written->bdev,
                                              .bytes_per_second = options->bytes_per_second,
                                              .conclude = conclude,
                                              .release = release,
                                              .context = import};
    int rc;

    *import = (struct import){.written = written,
                              .is_delta = target,
                              .target = {.name = "the import of a delta",
                                         .claim = BDEV_CLAIM_EXCLUSIVE,
                                         .removed = on_target_removed,
                                         .for_ciphertext = true}};
    if (options->snapshot_name)
        snprintf(import->clone_name, sizeof(import->clone_name), "%s", options->name);
    if (target && (rc = bdev_open(&target->bdev, &import->target, error)) < 0)
        release(import);
    else if ((rc = transfer_start(&transfer, job, error)) == 0)
        import->job = *job;
    return rc;
}

int import_start(const struct import_options *options, struct job **job, struct lvol **created,
                 struct error *error)
{
    bool is_backup = !uuid_is_null(options->image_id), is_delta = !uuid_is_null(options->base_id);
    struct lvol_options volume = {.name = options->snapshot_name ?: options->name,
                                  .size = options->size,
                                  .block_size = is_delta ? 0 : options->block_size,
                                  .flags = LVOL_IMPORTING,
                                  .labels = options->labels,
                                  .ends_read_only = is_delta};
    struct lvol *target = NULL;
    int rc;

    if (is_backup != !!options->snapshot_name || (is_delta && !is_backup))
        return fail(error, -EINVAL,
                    "'image_id' and 'snapshot_name' go together, and 'base_id' needs them");
    uuid_copy(volume.image_id, options->image_id);
    rc = is_delta ? find_base(options, &target, &volume.parent, error)
                  : import_free_name(options->store, options->name, error);
    if (rc == 0 && is_delta)
        volume.labels = labels_inherited(&target->record.labels);
    if (rc < 0 || (is_backup && (rc = import_free_name(options->store, volume.name, error)) < 0) ||
        (rc = lvol_create(options->store, &volume, created, error)) < 0)
        return rc;

    if ((rc = start_job(options, *created, target, job, error)) < 0)
        discard(*created);
    return rc;
}

int import_start_volume(struct lvol_store *store, struct lvol_options volume,
                        uint64_t bytes_per_second, struct job **job, struct lvol **created,
                        struct error *error)
{
    const struct import_options options = {.bytes_per_second = bytes_per_second};
    int rc;

    volume.flags |= LVOL_IMPORTING;
    if (volume.ends_read_only)
        uuid_generate_random(volume.image_id);
    if ((rc = lvol_create(store, &volume, created, error)) == 0 &&
        (rc = start_job(&options, *created, NULL, job, error)) < 0)
        discard(*created);
    return rc;
}
