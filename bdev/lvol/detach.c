/* Inflate and decouple: copy what a volume reads from its ancestors, and then cut the link. */
#include "bdev/lvol/internal.h"

/* Bounds how long a first write can wait behind a copy. */
#define STEP_BYTES (16 * MIB)

/* The parent that the volume is to have. */
static struct lvol *new_parent(const struct lvol *lvol, enum lvol_detach how)
{
    const struct lvol *origin = lvol_origin(lvol);

    return how == LVOL_DECOUPLE && origin ? origin->parent : NULL;
}

/* Ids rise along a chain, so the layers that are cut out are those above the new parent's. */
static void rewind_copy(struct lvol *lvol, enum lvol_detach how)
{
    const struct lvol *parent = new_parent(lvol, how);

    lvol->copy_index = 0;
    lvol->copy_floor = parent ? parent->record.id + 1 : 0;
}

static bool must_copy(const struct lvol *lvol, uint32_t cluster)
{
    uint32_t owner = lvol->store->owners[cluster].layer;

    return owner != lvol->record.id && owner >= lvol->copy_floor;
}

static uint32_t step_clusters(const struct lvol_store *store)
{
    return MIN(lvol_clusters_for(store, STEP_BYTES), LVOL_ROUND);
}

/* Returns 1 while there may be more to copy. */
static int copy_step(struct lvol *lvol)
{
    struct lvol_store *store = lvol->store;
    struct lvol_need needs[LVOL_ROUND];
    unsigned count = 0;

    for (uint32_t cluster;
         count < step_clusters(store) && (cluster = lvol_map_next(&lvol->map, &lvol->copy_index));
         lvol->copy_index++)
        if (must_copy(lvol, cluster))
            needs[count++] = (struct lvol_need){lvol, lvol->copy_index};
    if (count > lvol_store_space(store).free)
        return -ENOSPC;
    return lvol_fill(store, needs, count) ?: count > 0;
}

bool lvol_copy_some(struct lvol_store *store)
{
    lvol_foreach (store, lvol) {
        if (!lvol->copying)
            continue;

        int rc = store->failed || lvol->record.flags & LVOL_HIDDEN ? 0 : copy_step(lvol);
        lvol->copy_error = MIN(rc, 0);
        store_relaxed(&lvol->copying, rc > 0);
        return true;
    }
    return false;
}

bool lvol_is_copying(const struct lvol *lvol)
{
    return load_relaxed(&lvol->copying);
}

/* Returns how many clusters are to be copied. */
static int plan(struct lvol *lvol, enum lvol_detach how, struct error *error)
{
    const struct lvol_record *record = &lvol->record;
    uint32_t copies = 0;

    rewind_copy(lvol, how);
    lvol_map_foreach (&lvol->map, index, cluster)
        copies += must_copy(lvol, cluster);

    uint32_t needed = copies;
    if (how == LVOL_INFLATE && !(record->flags & (LVOL_THICK | LVOL_READ_ONLY)))
        needed = lvol_clusters_for(lvol->store, record->size) - lvol->owned;
    return lvol_check_space(lvol->store, needed, error) ?: (int)copies;
}

int lvol_detach_start(struct lvol *lvol, enum lvol_detach how, struct error *error)
{
    int rc;

    if (how == LVOL_DECOUPLE && !lvol->parent)
        return fail(error, -EINVAL, "volume '%s' has no parent", lvol->bdev.alias);
    if (lvol_is_copying(lvol))
        return fail(error, -EBUSY, "volume '%s' is being inflated or decoupled", lvol->bdev.alias);
    if ((rc = lvol_check_whole(lvol, error)) < 0 || (rc = lvol_begin(lvol->store, error)) < 0)
        return rc;
    rc = plan(lvol, how, error);
    lvol->copy_error = 0;
    store_relaxed(&lvol->copying, rc >= 0);
    return lvol_end(lvol->store, MIN(rc, 0), error);
}

int lvol_detach_finish(struct lvol *lvol, enum lvol_detach how, struct error *error)
{
    struct lvol_store *store = lvol->store;
    int rc = lvol_begin(store, error);

    if (rc < 0)
        return rc;
    store_relaxed(&lvol->copying, false);
    rc = lvol->copy_error ?: plan(lvol, how, error);
    if (lvol->copy_error == -ENOSPC)
        error_format(error, rc, "store '%s' ran out of space while volume '%s' was being copied",
                     store->catalog.name, lvol->record.name);
    if (rc > (int)step_clusters(store)) {
        store_relaxed(&lvol->copying, true);
        lvol_end(store, 0, error);
        return -EAGAIN;
    }
    while (rc > 0)
        rc = copy_step(lvol);
    if (rc == 0) {
        lvol_set_parent(lvol, new_parent(lvol, how));
        if (how == LVOL_INFLATE)
            lvol->record.flags |= LVOL_THICK;
        rc = lvol_commit_and_tidy(store);
    }
    return lvol_end(store, rc, error);
}
