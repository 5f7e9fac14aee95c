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

/* Returns 1 while there may be more to copy. */
static int copy_step(struct lvol *lvol)
{
    struct lvol_store *store = lvol->store;
    struct lvol_need needs[LVOL_ROUND];
    unsigned count = 0;

    for (uint32_t cluster; count < LVOL_ROUND && lvol_offset_of(store, count) < STEP_BYTES &&
                           (cluster = lvol_map_next(&lvol->map, &lvol->copy_index));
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
        /* lvol_detach_finish() will meet any failure again, and report it. */
        if (store->failed || lvol->record.flags & LVOL_HIDDEN || copy_step(lvol) <= 0)
            store_relaxed(&lvol->copying, false);
        return true;
    }
    return false;
}

bool lvol_is_copying(const struct lvol *lvol)
{
    return load_relaxed(&lvol->copying);
}

static int plan(struct lvol *lvol, enum lvol_detach how, struct error *error)
{
    const struct lvol_record *record = &lvol->record;
    uint32_t needed = 0;

    rewind_copy(lvol, how);
    if (how == LVOL_INFLATE && !(record->flags & (LVOL_THICK | LVOL_READ_ONLY)))
        needed = lvol_clusters_for(lvol->store, record->size) - lvol->owned;
    else
        lvol_map_foreach (&lvol->map, index, cluster)
            needed += must_copy(lvol, cluster);
    return lvol_check_space(lvol->store, needed, error);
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
    store_relaxed(&lvol->copying, rc == 0);
    return lvol_end(lvol->store, rc, error);
}

int lvol_detach_finish(struct lvol *lvol, enum lvol_detach how, struct error *error)
{
    struct lvol_store *store = lvol->store;
    int rc = lvol_begin(store, error);

    if (rc < 0)
        return rc;
    store_relaxed(&lvol->copying, false);
    if ((rc = plan(lvol, how, error)) == 0)
        while ((rc = copy_step(lvol)) > 0)
            ;
    if (rc == 0) {
        lvol_set_parent(lvol, new_parent(lvol, how));
        if (how == LVOL_INFLATE)
            lvol->record.flags |= LVOL_THICK;
        rc = lvol_commit_and_tidy(store);
    }
    return lvol_end(store, rc, error);
}
