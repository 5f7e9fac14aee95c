/* Where a volume's requests arrive: its bdev's operations. */
#include "base/iov.h"
#include "bdev/lvol/external.h"

static __attribute__((noinline)) void dispatch(struct lvol *lvol, struct bdev_io *io)
{
    struct lvol_store *store = lvol->store;

    if (io->op == BDEV_FLUSH) {
        lvol_sync(lvol, io);
        return;
    }

    struct lvol_route route = lvol_find_route(lvol, io, 0, false);
    if (route.length == io->length && route.kind == LVOL_ROUTE_BASE) {
        lvol_forward(store, io, route.base_offset);
    } else if (route.length == io->length && route.kind == LVOL_ROUTE_NOTHING) {
        if (io->op == BDEV_READ)
            iov_zero(io->iov, io->iov_count, 0, io->length);
        bdev_complete(io, 0);
    } else {
        io->status = 0;
        *lvol_request_of(io) = (struct lvol_request){.lvol = lvol, .origin = reactor_self};
        lvol_continue(io);
    }
}

/* Spares the general route for a read within a partial cluster, as most are after snapshots. */
static __attribute__((noinline, flatten)) void read_partial(struct lvol *lvol, struct bdev_io *io,
                                                            uint32_t entry, uint32_t from)
{
    struct lvol_store *store = lvol->store;
    uint32_t to = from + io->length;
    struct lvol_source source = lvol_resolve(store, entry, from, to);

    if (likely(source.end == to && source.cluster >= LVOL_FIRST_CLUSTER && !source.may_be_dropped))
        lvol_forward(store, io, lvol_offset_of(store, source.cluster) + from);
    else
        dispatch(lvol, io);
}

static void lvol_submit(struct bdev *bdev, struct bdev_io *io)
{
    struct lvol *lvol = lvol_of(bdev);
    struct lvol_store *store = lvol->store;
    unsigned shift = store->layout.shift;
    uint64_t offset = io->offset, within = offset & (BIT(shift) - 1);
    uint32_t entry = lvol_map_entry(&lvol->map, offset >> shift);
    uint32_t cluster = io->op == BDEV_READ ? entry & ~LVOL_IN_PLACE : entry ^ LVOL_IN_PLACE;
    uint32_t plain = load_acquire(io->op == BDEV_READ ? &lvol->plain_reads : &lvol->plain_writes);

    if (likely(io->op <= BDEV_WRITE && cluster - LVOL_FIRST_CLUSTER < plain &&
               within + io->length <= BIT(shift)))
        lvol_forward(store, io, (uint64_t)cluster << shift | within);
    else if (io->op == BDEV_READ && plain && entry & LVOL_PARTIAL &&
             within + io->length <= BIT(shift))
        read_partial(lvol, io, entry, within);
    else
        dispatch(lvol, io);
}

/* The layer may outlive its bdev, and is its store's to free. */
static void lvol_destroy(struct bdev *bdev)
{
    lvol_of(bdev)->registered = false;
    lvol_of(bdev)->joined = NULL;
}

static void probe_source(const struct lvol *lvol, struct bdev_finding *finding)
{
    const struct lvol_external *external = load_acquire(&lvol->external);
    enum lvol_source_state state = external ? load_acquire(&external->state) : LVOL_SOURCE_GOOD;

    if (state == LVOL_SOURCE_CHANGED)
        bdev_finding_raise(finding, BDEV_FAILED, "source_changed",
                           "bdev '%s' is not the image that it was cloned from, so reads of what "
                           "it has not written fail; put that image back",
                           external->name);
    else if (state < LVOL_SOURCE_CHECKING)
        bdev_finding_raise(finding, BDEV_MISSING, "source_missing",
                           "it was cloned from bdev '%s', which %s, so reads of what it has not "
                           "written wait",
                           external->name,
                           state == LVOL_SOURCE_ABSENT ? "is not there or is being written"
                                                       : "cannot be read");
}

static void lvol_probe(struct bdev *bdev, struct bdev_finding *finding)
{
    const struct lvol *lvol = lvol_of(bdev);
    const struct lvol_store *store = lvol->store;
    bool is_full = load_relaxed(&store->is_full);
    uint32_t held = load_relaxed(&lvol->held_writes);
    bool is_at_quota = load_relaxed(&lvol->is_at_quota) && !load_relaxed(&bdev->read_only);

    finding->room = is_full || is_at_quota ? BDEV_ROOM_NONE : finding->room ?: BDEV_ROOM_SOME;
    if (load_relaxed(&lvol->is_held))
        bdev_finding_raise(finding, BDEV_HUNG, "in_transit",
                           "its requests wait until its migration has been resolved");
    if (load_relaxed(&store->failed))
        bdev_finding_raise(finding, BDEV_FAILED, "store_failed",
                           "its store could not write its metadata, and allocates nothing until it "
                           "is opened again");
    if (load_relaxed(&lvol->doubt_floor))
        bdev_finding_raise(finding, BDEV_FAILED, "volume_damaged",
                           "damage to its store may have cost it data, and reads of what is in "
                           "doubt fail; restore it, or accept the loss with `ringway store check`");
    probe_source(lvol, finding);
    if (is_at_quota &&
        load_relaxed(&lvol->owned) < howmany(bdev_size(bdev), BIT(store->layout.shift)))
        bdev_finding_raise(finding, BDEV_FULL, "quota_full",
                           "its quota is used up; delete a volume or a snapshot under that quota, "
                           "or raise it");
    if (held)
        bdev_finding_raise(finding, BDEV_FULL, "waiting_for_space", "%u of its writes wait for %s",
                           held,
                           is_full ? "space in its store; delete a volume or a snapshot, or grow "
                                     "the store"
                                   : "the daemon to have memory for its map");
    if (is_full && !load_relaxed(&bdev->read_only) && !load_relaxed(&lvol->keeps_space) &&
        load_relaxed(&lvol->owned) < howmany(bdev_size(bdev), BIT(store->layout.shift)))
        bdev_finding_raise(finding, BDEV_FULL, "store_full",
                           "its store has no free cluster; delete a volume or a snapshot, or grow "
                           "the store");
}

const struct bdev_ops lvol_ops = {"lvol",       "Logical Volume", lvol_submit,
                                  lvol_destroy, lvol_probe,       lvol_extent};
