/* Flattening: copy what a volume reads from some of its ancestors, and then cut them out. */
#include <string.h>

#include "base/dma.h"
#include "bdev/core/extents.h"
#include "bdev/jobs/copy.h"
#include "bdev/lvol/external.h"
#include "bdev/lvol/quota.h"

/* Bounds how long the store's lock is held for a copy. */
#define STEP_BYTES (16 * MIB)
#define POLITE_BYTES MIB /* while guests are busy */
#define STEP_MARKS 4096

/* The parent that the volume is to have. */
static struct lvol *new_parent(const struct lvol_flattening *flattening)
{
    const struct lvol *origin = lvol_origin(flattening->lvol);

    return flattening->how == LVOL_DECOUPLE && origin ? origin->parent : NULL;
}

static uint32_t origin_id(const struct lvol *lvol)
{
    const struct lvol *origin = lvol_origin(lvol);

    return origin ? origin->record.id : 0;
}

static bool owns(const struct lvol *lvol, uint32_t index)
{
    return lvol_map_entry(&lvol->map, index) & LVOL_IN_PLACE || lvol_own_cluster(lvol, index);
}

/* Whether the layer shows anything at `index` that comes from its ancestors or its marks. */
static bool inherits(const struct lvol *lvol, uint32_t index)
{
    return !owns(lvol, index) || lvol_map_get(&lvol->map, index) & LVOL_PARTIAL;
}

static bool is_cut_out(const struct lvol *lvol, const struct lvol *parent, uint32_t index)
{
    uint32_t inherited = lvol_inherited(lvol, index);

    return lvol_shows_data(lvol, inherited, index) && inherits(lvol, index) &&
           (!parent || inherited != lvol_map_get(&parent->map, index));
}

/* Moves `index` on to the next cluster that has data of the layers that are cut out. */
static bool next_to_copy(const struct lvol *lvol, const struct lvol *parent, uint32_t *index)
{
    uint32_t external = parent ? 0 : lvol_clusters_for(lvol->store, lvol_external_bytes(lvol));

    for (; *index < external || lvol_map_next_own(&lvol->map, lvol_map_of(parent), index); ++*index)
        if (is_cut_out(lvol, parent, *index))
            return true;
    return false;
}

static uint32_t step_clusters(const struct lvol_store *store)
{
    return MIN(lvol_clusters_for(store, STEP_BYTES), LVOL_FILL_MAX);
}

static uint32_t collect(struct lvol_flattening *flattening, uint32_t indexes[LVOL_FILL_MAX],
                        uint32_t most)
{
    const struct lvol *lvol = flattening->lvol, *parent = new_parent(flattening);
    uint32_t count = 0;

    while (count < most && next_to_copy(lvol, parent, &flattening->index))
        indexes[count++] = flattening->index++;
    return count;
}

static int check_unchanged(const struct lvol_flattening *flattening, struct error *error)
{
    const struct lvol *lvol = flattening->lvol;

    if (load_relaxed(&lvol->doubt_floor))
        return fail(error, -EUCLEAN, "volume '%s' is damaged, so not all of it can be copied",
                    lvol->bdev.alias);
    if (flattening->how == LVOL_DECOUPLE && origin_id(lvol) != flattening->origin_id)
        return fail(error, -ESTALE,
                    "the nearest snapshot of volume '%s' changed during the copy, so it was not "
                    "decoupled",
                    lvol->bdev.alias);
    return 0;
}

/* Starts from the beginning again, and counts what is left. */
static int plan(struct lvol_flattening *flattening, struct error *error)
{
    const struct lvol *lvol = flattening->lvol, *parent = new_parent(flattening);
    const struct lvol_record *record = &lvol->record;
    uint32_t needed = 0;

    flattening->index = flattening->bytes_left = 0;
    flattening->needs_source = false;
    for (uint32_t index = 0; next_to_copy(lvol, parent, &index); index++) {
        flattening->bytes_left += lvol->store->super.cluster_bytes;
        /* How much of a source is zeros, and needs no space, is not known yet. */
        needed += !owns(lvol, index) && lvol_inherited(lvol, index) != LVOL_HOLE;
        flattening->needs_source |= lvol_reaches_source(lvol, index);
    }
    if (lvol_record_keeps_space(record))
        needed = 0;
    else if (flattening->how == LVOL_INFLATE && !(record->flags & LVOL_READ_ONLY))
        needed = lvol_clusters_for(lvol->store, record->size) - lvol->owned;
    return check_unchanged(flattening, error) ?: lvol_check_space(lvol->store, needed, error) ?: lvol_check_quota(lvol->store, &record->labels, needed, error);
}

int lvol_flatten_start(struct lvol_flattening *flattening, struct error *error)
{
    struct lvol *lvol = flattening->lvol;
    int rc;

    if (flattening->how == LVOL_DECOUPLE && !lvol->parent)
        return fail(error, -EINVAL, "volume '%s' has no parent", lvol->bdev.alias);
    if ((rc = lvol_check_whole(lvol, error)) < 0 || (rc = lvol_begin(lvol->store, error)) < 0)
        return rc;
    flattening->origin_id = origin_id(lvol);
    return lvol_end(lvol->store, plan(flattening, error), error);
}

/* Some clusters that are to be copied, and what is known of those that reach the source. */
struct stride {
    uint32_t count, indexes[LVOL_FILL_MAX];
    uint32_t new_parents; /* the store's, when they were chosen */
    uint32_t zeros;       /* so many clusters from the first index on show only zeros */
    bool source_has_changed;
    char *fetched;
};

static bool is_cancelled(const void *job, uint64_t waited_ns)
{
    return job_cancelled(job);
}

static int check_source(const struct lvol_flattening *flattening, enum lvol_scrutiny scrutiny,
                        struct error *error)
{
    return lvol_check_source(flattening->lvol, scrutiny, flattening->job, error);
}

/*
 * Without the store's lock, since the source may hang. It reads the volume as a guest would. What
 * is put in stays, also when the job fails, so the source is looked at after each read.
 */
static int fetch(struct lvol_flattening *flattening, struct stride *stride, bool may_skip,
                 struct error *error)
{
    struct bdev *bdev = &flattening->lvol->bdev;
    const struct lvol_store *store = flattening->lvol->store;
    struct lvol_batch batch = {bdev, is_cancelled, flattening->job};
    uint64_t size = bdev_size(bdev), first = lvol_offset_of(store, stride->indexes[0]);
    struct bdev_extent extent;
    int rc = 0;

    if (!flattening->has_checked_source &&
        (rc = check_source(flattening, LVOL_CHECK_WHOLE, error)) < 0)
        return rc;
    flattening->has_checked_source = true;
    if (may_skip &&
        bdev_extent(bdev, NULL, first, MIN(size - first, lvol_offset_of(store, STEP_MARKS)),
                    &extent) == 0 &&
        extent.flags & BDEV_EXTENT_ZEROS && (stride->zeros = extent.length >> store->layout.shift))
        return check_source(flattening, LVOL_CHECK_GLANCE, error);
    if (!lvol_has_memory(lvol_offset_of(store, stride->count)) ||
        !(stride->fetched = dma_alloc(lvol_offset_of(store, stride->count))))
        return fail(error, -ENOMEM, "no memory is left to copy volume '%s'", bdev->name);
    for (uint32_t i = 0; i < stride->count; i++) {
        uint64_t offset = lvol_offset_of(store, stride->indexes[i]);

        lvol_batch_add(&batch, BDEV_READ, offset, MIN(store->super.cluster_bytes, size - offset),
                       stride->fetched + lvol_offset_of(store, i));
    }
    if ((rc = lvol_batch_wait(&batch)) == 0)
        return check_source(flattening, LVOL_CHECK_GLANCE, error);
    return check_source(flattening, LVOL_CHECK_WHOLE, error)
               ?: fail(error, rc, "cannot read volume '%s' or its source", bdev->name);
}

/* For a cluster where the source has zeros. The mark changes nothing that the volume shows. */
static bool mark(struct lvol *lvol, uint32_t index)
{
    if (lvol_inherited(lvol, index) != LVOL_HOLE || !lvol_reaches_source(lvol, index) ||
        lvol_own_leaf(lvol, index) < 0 || !lvol_prepare_mark(lvol, index))
        return false;
    lvol_set_mark(lvol, index);
    lvol_inherit_again(lvol, index);
    lvol_update_descendants(lvol, &index, 1);
    return true;
}

/* Takes the clusters that it has marked out of the stride. Returns how many, or a negative errno.
 */
static int mark_zeros(struct lvol *lvol, struct stride *stride)
{
    struct lvol_store *store = lvol->store;
    uint32_t bytes = store->super.cluster_bytes, kept = 0;
    int marked = 0, rc = lvol_pause(store);

    lvol_supply_marks(store);
    for (uint32_t i = 0; rc == 0 && i < stride->zeros; i++)
        marked += mark(lvol, stride->indexes[0] + i);
    for (uint32_t i = 0; rc == 0 && stride->fetched && i < stride->count; i++) {
        const char *data = stride->fetched + lvol_offset_of(store, i);

        if (is_all_zeros(data, bytes) && mark(lvol, stride->indexes[i])) {
            marked++;
        } else {
            memmove(stride->fetched + lvol_offset_of(store, kept), data, bytes);
            stride->indexes[kept++] = stride->indexes[i];
        }
    }
    stride->count = kept;
    rc = rc ?: lvol_table_commit(store, LVOL_FLUSH_MARKS);
    lvol_barrier();
    lvol_resume(store);
    return rc ?: marked;
}

/* Returns whether a cluster of the stride reaches the source, or a negative errno. */
static int choose(struct lvol_flattening *flattening, struct stride *stride, struct error *error)
{
    struct lvol_store *store = flattening->lvol->store;
    uint32_t most =
        copy_guests_are_busy() ? lvol_clusters_for(store, POLITE_BYTES) : step_clusters(store);
    bool reaches_source = false;

    lvol_lock(store);

    int rc = lvol_prepare_change(store) ?: check_unchanged(flattening, error);
    stride->count = rc == 0 ? collect(flattening, stride->indexes, most) : 0;
    stride->new_parents = store->new_parents;
    stride->source_has_changed = lvol_source_state(flattening->lvol) == LVOL_SOURCE_CHANGED;
    for (uint32_t i = 0; i < stride->count; i++)
        reaches_source |= lvol_reaches_source(flattening->lvol, stride->indexes[i]);
    return lvol_unlock(store, rc, error) ?: reaches_source;
}

/* Returns how many clusters it has marked, or a negative errno. The rest is left in the stride. */
static int put_in(struct lvol_flattening *flattening, struct stride *stride, struct error *error)
{
    struct lvol *lvol = flattening->lvol;
    struct lvol_store *store = lvol->store;
    int marked = 0;

    lvol_lock(store);

    int rc = lvol_prepare_change(store) ?: check_unchanged(flattening, error);
    if (stride->new_parents != store->new_parents) {
        stride->count = 0;
        flattening->index = 0;
    } else if (rc == 0 && (stride->zeros || stride->fetched)) {
        marked = mark_zeros(lvol, stride);
        rc = MIN(marked, 0);
    }
    if (rc == 0 && stride->count)
        rc = lvol_fill(lvol, stride->indexes, stride->count, stride->fetched);
    if (rc == -ENOSPC)
        lvol_check_quota(store, &lvol->record.labels, stride->count, error);
    lvol_wake_worker(store);
    return lvol_unlock(store, rc, error) ?: marked;
}

int64_t lvol_flatten_step(struct lvol_flattening *flattening, struct error *error)
{
    const struct lvol_store *store = flattening->lvol->store;

    error->code = 0;
    /* Zeros that could not be marked are read, and copied like data. */
    for (bool may_skip = true;; may_skip = false) {
        struct stride stride = {0};
        int rc = choose(flattening, &stride, error);
        uint64_t bytes = lvol_offset_of(store, stride.count);

        if (rc < 0)
            return rc;
        /* What was copied must all be of the same image, since that is about to be final. */
        if (!stride.count)
            return flattening->has_checked_source || stride.source_has_changed
                       ? check_source(flattening, LVOL_CHECK_WHOLE, error)
                       : 0;
        rc = rc ? fetch(flattening, &stride, may_skip, error) : 0;
        if (stride.zeros)
            flattening->index = stride.indexes[0];
        rc = rc ?: put_in(flattening, &stride, error);
        if (stride.fetched)
            dma_free(stride.fetched, bytes);
        if (rc < 0)
            return rc;
        flattening->skipped_bytes = stride.zeros ? lvol_offset_of(store, rc) : 0;
        if (!stride.zeros || rc > 0)
            return (int64_t)(stride.zeros ? flattening->skipped_bytes : bytes);
    }
}

/* Where a layer that is cut out had a zero mark over the new parent's data, the volume needs one.
 */
static int keep_zeros(struct lvol *lvol, const struct lvol *parent)
{
    uint32_t external = lvol_clusters_for(lvol->store, lvol_external_bytes(lvol));
    int rc = 0;

    if (!parent)
        return 0;
    for (uint32_t index = 0;
         rc == 0 && (index < external || lvol_map_next_own(&parent->map, &lvol->map, &index));
         index++) {
        if (lvol_inherited(lvol, index) != LVOL_ZEROS || !inherits(lvol, index) ||
            !lvol_shows_data(parent, lvol_map_get(&parent->map, index), index))
            continue;
        if (lvol_prepare_mark(lvol, index))
            lvol_set_mark(lvol, index);
        else
            rc = lvol_fill_paused(lvol, &index, 1, NULL);
    }
    return rc ?: lvol_table_commit(lvol->store, LVOL_FLUSH_MARKS);
}

static int cut_ancestors(struct lvol *lvol, struct lvol *parent, uint32_t flags)
{
    struct lvol *old_parent = lvol->parent;
    struct lvol_record record;
    int rc = keep_zeros(lvol, parent);

    for (uint32_t number = 0; rc == 0 && number < lvol->map.leaf_count; number++)
        if (lvol_map_owns_leaf(&lvol->map, lvol_map_of(parent), number))
            rc = lvol_own_leaf(lvol, number * LVOL_LEAF_ENTRIES);
    if (rc < 0)
        return rc;
    lvol_set_parent(lvol, parent);
    record = lvol->record;
    record.flags |= flags;
    if ((rc = lvol_commit_record(lvol, &record)) < 0)
        lvol_set_parent(lvol, old_parent);
    return rc;
}

int lvol_flatten_finish(struct lvol_flattening *flattening, struct error *error)
{
    struct lvol *lvol = flattening->lvol;
    struct lvol_store *store = lvol->store;
    uint32_t indexes[LVOL_FILL_MAX];
    int rc = lvol_begin(store, error);

    if (rc < 0)
        return rc;
    if ((rc = plan(flattening, error)) < 0)
        return lvol_end(store, rc, error);
    if (flattening->needs_source ||
        flattening->bytes_left > lvol_offset_of(store, step_clusters(store))) {
        lvol_end(store, 0, error);
        return 1;
    }
    if ((rc = lvol_fill_paused(lvol, indexes, collect(flattening, indexes, LVOL_FILL_MAX), NULL)) <
            0 ||
        (rc = cut_ancestors(lvol, new_parent(flattening),
                            flattening->how == LVOL_INFLATE ? LVOL_THICK : 0)) < 0)
        return lvol_end(store, rc, error);
    return lvol_end_and_merge(store, error);
}
