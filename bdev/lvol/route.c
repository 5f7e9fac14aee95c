/*
 * Decides what becomes of the next stretch of a request. A discard never reaches the base while
 * the cluster is a volume's: what a drive returns afterwards could be anyone's old data.
 */
#include "bdev/lvol/external.h"

/* These bound the work of one turn of a reactor. */
#define ZERO_FILL_BYTES_MAX MIB
#define LOOK_AHEAD_MAX 1024

/* The rest of a request within one cluster. */
struct place {
    uint32_t entry, from, to;
    uint64_t offset; /* of `from`, in the volume */
    bool is_whole;   /* it covers all that the volume has of the cluster */
};

static struct lvol_route to_base(const struct lvol_store *store, uint32_t cluster, uint32_t from,
                                 uint32_t to)
{
    if ((from | to) & (store->super.block_size - 1))
        return (struct lvol_route){LVOL_ROUTE_WRITER, to - from};
    return (struct lvol_route){LVOL_ROUTE_BASE, to - from, lvol_offset_of(store, cluster) + from};
}

static struct lvol_route read_route(const struct lvol *lvol, struct place place)
{
    struct lvol_source source = lvol_resolve(lvol->store, place.entry, place.from, place.to);

    if (unlikely(lvol_is_lost(lvol, source)))
        return (struct lvol_route){LVOL_ROUTE_LOST};
    if (lvol_is_external(lvol, source.cluster, place.offset))
        return (struct lvol_route){
            LVOL_ROUTE_EXTERNAL,
            MIN(source.end - place.from, lvol_external_bytes(lvol) - place.offset)};
    if (source.cluster < LVOL_FIRST_CLUSTER)
        return (struct lvol_route){LVOL_ROUTE_NOTHING,
                                   MIN(source.end - place.from, ZERO_FILL_BYTES_MAX)};
    return to_base(lvol->store, source.cluster, place.from, source.end);
}

static struct lvol_route write_route(const struct lvol *lvol, struct place place)
{
    const struct lvol_store *store = lvol->store;
    bool checkpointed = place.entry & LVOL_IN_PLACE && load_acquire(&lvol->plain_writes);

    if (checkpointed && place.entry & LVOL_PARTIAL) {
        const struct lvol_slot *slot = lvol_slot_of(store, place.entry);
        unsigned overlay = load_acquire(&slot->overlay);
        unsigned end = howmany(place.to, BIT(store->part_shift));

        if (lvol_parts_run(overlay ? &store->overlays[overlay].writable : &slot->bits,
                           place.from >> store->part_shift, end, &checkpointed) != end)
            checkpointed = false;
    }
    if (!checkpointed)
        return (struct lvol_route){LVOL_ROUTE_WRITER, place.to - place.from};
    return to_base(store, lvol_cluster_of(store, place.entry), place.from, place.to);
}

static bool can_be_dropped(const struct lvol *lvol, struct place place)
{
    return place.is_whole &&
           lvol_shows_data(lvol, place.entry, place.offset >> lvol->store->layout.shift);
}

static struct lvol_route discard_route(const struct lvol *lvol, struct place place)
{
    if (can_be_dropped(lvol, place) && !load_relaxed(&lvol->doubt_floor))
        return (struct lvol_route){LVOL_ROUTE_WORKER};
    return (struct lvol_route){LVOL_ROUTE_NOTHING, place.to - place.from};
}

static struct lvol_route zeroes_route(const struct lvol *lvol, struct place place, bool may_unmap,
                                      bool writes_zeroes)
{
    const struct lvol_store *store = lvol->store;

    /* In a failed store, the log may still have the intent of a write that failed here. */
    if (load_relaxed(&lvol->doubt_floor) || load_relaxed(&store->failed))
        return write_route(lvol, place);

    bool is_own_and_whole = (place.entry & ~LVOL_NUMBER_MASK) == LVOL_IN_PLACE;
    if (can_be_dropped(lvol, place) && !writes_zeroes && (may_unmap || !is_own_and_whole))
        return (struct lvol_route){LVOL_ROUTE_WORKER};

    struct lvol_source source = lvol_resolve(store, place.entry, place.from, place.to);
    if (source.cluster < LVOL_FIRST_CLUSTER &&
        !lvol_is_external(lvol, source.cluster, place.offset))
        return (struct lvol_route){LVOL_ROUTE_NOTHING, source.end - place.from};
    return write_route(lvol, place);
}

static ALWAYS_INLINE struct lvol_route route_in_cluster(const struct lvol *lvol,
                                                        const struct bdev_io *io, uint64_t issued,
                                                        bool writes_zeroes)
{
    uint64_t cluster_bytes = BIT(lvol->store->layout.shift), offset = io->offset + issued;
    struct place place = {lvol_map_entry(&lvol->map, offset >> lvol->store->layout.shift),
                          offset & (cluster_bytes - 1), .offset = offset};

    place.to = MIN(cluster_bytes, place.from + io->length - issued);
    if (io->op == BDEV_READ)
        return read_route(lvol, place);
    if (io->op == BDEV_WRITE)
        return write_route(lvol, place);
    place.is_whole =
        !place.from && (place.to == cluster_bytes || offset + place.to == bdev_size(&lvol->bdev));
    if (io->op == BDEV_DISCARD)
        return discard_route(lvol, place);
    return zeroes_route(lvol, place, io->flags & BDEV_MAY_UNMAP, writes_zeroes);
}

struct lvol_route lvol_find_route(const struct lvol *lvol, const struct bdev_io *io,
                                  uint64_t issued, bool writes_zeroes)
{
    struct lvol_route route = route_in_cluster(lvol, io, issued, writes_zeroes);
    bool joins = route.kind == LVOL_ROUTE_BASE || route.kind == LVOL_ROUTE_EXTERNAL ||
                 (route.kind == LVOL_ROUTE_NOTHING && io->op != BDEV_READ);

    for (unsigned i = 0; joins && issued + route.length < io->length && i < LOOK_AHEAD_MAX; i++) {
        struct lvol_route next = route_in_cluster(lvol, io, issued + route.length, false);

        joins = next.kind == route.kind && (route.kind != LVOL_ROUTE_BASE ||
                                            next.base_offset == route.base_offset + route.length);
        route.length += joins ? next.length : 0;
    }
    return route;
}
