/* A volume's extents. Two layers show the same wherever they read from the same place. */
#include "bdev/core/extents.h"

#include <poll.h>

#include "base/control.h"
#include "bdev/lvol/external.h"

/* Bounds how long one answer holds the store's lock. */
#define STRETCHES_MAX 0x10000
/* Beside the flags of an extent: only the source knows whether it is zeros. */
#define EXTERNAL 0x100U
#define CHECK_TIMEOUT_MS 5000

/* Where a layer reads from, with one number for all zeros. */
static uint32_t place_of(const struct lvol *lvol, struct lvol_source source, uint64_t offset)
{
    return lvol_is_external(lvol, source.cluster, offset) ? LVOL_HOLE
                                                          : MAX(source.cluster, LVOL_ZEROS);
}

static struct bdev_extent stretch_at(const struct lvol *lvol, const struct lvol *since,
                                     uint64_t offset)
{
    const struct lvol_store *store = lvol->store;
    uint32_t index = offset >> store->layout.shift, from = offset % store->super.cluster_bytes;
    struct lvol_source now =
        lvol_resolve(store, lvol_map_get(&lvol->map, index), from, store->super.cluster_bytes);
    struct lvol_source then =
        lvol_resolve(store, lvol_map_get(lvol_map_of(since), index), from, now.end);
    struct bdev_extent stretch = {then.end - from};

    if (lvol_is_lost(lvol, now))
        stretch.flags = BDEV_EXTENT_LOST;
    else if (lvol_is_external(lvol, now.cluster, offset))
        stretch.flags = EXTERNAL;
    else if (now.cluster < LVOL_FIRST_CLUSTER)
        stretch.flags = BDEV_EXTENT_ZEROS;
    if (since && !lvol_is_lost(lvol, now) && !lvol_is_lost(since, then) &&
        place_of(lvol, now, offset) == place_of(since, then, offset))
        stretch.flags |= BDEV_EXTENT_UNCHANGED;
    /* Where a layer has no leaf, its ancestors have none. */
    if (!lvol_map_leaf(&lvol->map, index / LVOL_LEAF_ENTRIES))
        stretch.length = lvol_offset_of(store, align_up(index + 1, LVOL_LEAF_ENTRIES)) - offset;
    if (offset < lvol_external_bytes(lvol))
        stretch.length = MIN(stretch.length, lvol_external_bytes(lvol) - offset);
    return stretch;
}

/* Or a copy that starts while the source is being checked would read all of its zeros. */
static void await_check(struct lvol_external *external)
{
    CONTROL_UNLOCKED("the source of a lazy image");

    for (int ms = 0; ms < CHECK_TIMEOUT_MS && lvol_external_state(external) == LVOL_SOURCE_CHECKING;
         ms++)
        poll(NULL, 0, 1);
}

/* Without the store's lock, as one of the source's askers. An answer with no flag is always right.
 */
static void ask_source(struct lvol_external *external, uint32_t block_size, uint64_t offset,
                       struct bdev_extent *extent)
{
    uint64_t renewals = load_acquire(&external->checked_renewals);
    struct bdev_extent answer;

    if (lvol_external_state(external) != LVOL_SOURCE_GOOD ||
        bdev_extent(external->user.bdev, NULL, offset, extent->length, &answer) < 0 ||
        renewals != load_acquire(external->renewals))
        return;
    if (answer.flags & BDEV_EXTENT_ZEROS && answer.length >= block_size) {
        extent->length = align_down(answer.length, block_size);
        extent->flags |= BDEV_EXTENT_ZEROS;
    } else {
        extent->length = align_up(answer.length, block_size);
    }
}

int lvol_extent(struct bdev *bdev, struct bdev *snapshot, uint64_t offset,
                struct bdev_extent *extent)
{
    const struct lvol *lvol = lvol_of(bdev), *since = NULL;

    lvol_lock(lvol->store);
    for (since = snapshot ? lvol->parent : NULL; since && &since->bdev != snapshot;)
        since = since->parent;

    struct bdev_extent found = stretch_at(lvol, since, offset);
    for (unsigned i = 0; i < STRETCHES_MAX && found.length < extent->length; i++) {
        struct bdev_extent next = stretch_at(lvol, since, offset + found.length);

        if (next.flags != found.flags)
            break;
        found.length += next.length;
    }
    *extent = (struct bdev_extent){MIN(found.length, extent->length), found.flags & ~EXTERNAL};

    struct lvol_external *external = found.flags & EXTERNAL ? lvol->external : NULL;
    if (external)
        __atomic_add_fetch(&external->askers, 1, __ATOMIC_SEQ_CST);
    lvol_unlock(lvol->store, 0, NULL);
    if (external) {
        await_check(external);
        ask_source(external, bdev->block_size, offset, extent);
        __atomic_sub_fetch(&external->askers, 1, __ATOMIC_SEQ_CST);
    }
    return snapshot && !since ? -EINVAL : 0;
}

static bool differs(const struct lvol *lvol, const struct lvol *origin, uint32_t index)
{
    uint32_t entry = lvol_map_get(&lvol->map, index);
    uint32_t before = lvol_map_get(lvol_map_of(origin), index);

    return entry != before && (entry != LVOL_ZEROS || lvol_shows_data(lvol, before, index));
}

uint32_t lvol_next_changes(const struct lvol *lvol, uint32_t *index)
{
    uint32_t end = lvol_clusters_for(lvol->store, lvol->record.size), count = 0;

    lvol_lock(lvol->store);

    const struct lvol *origin = lvol_origin(lvol);
    while (*index < end && !differs(lvol, origin, *index))
        *index = lvol_map_owns_leaf(&lvol->map, lvol_map_of(origin), *index / LVOL_LEAF_ENTRIES)
                     ? *index + 1
                     : align_up(*index + 1, LVOL_LEAF_ENTRIES);
    while (*index + count < end && count < STRETCHES_MAX && differs(lvol, origin, *index + count))
        count++;
    lvol_unlock(lvol->store, 0, NULL);
    return count;
}
