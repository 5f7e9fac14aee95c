/* Reads a lazy image's source for a request, which has nothing else under way meanwhile. */
#include <poll.h>
#include <string.h>

#include "base/iov.h"
#include "base/log.h"
#include "bdev/lvol/external.h"

#define FETCHES 128
#define RECALL_PERIOD_MS 10

enum lvol_source_state lvol_external_state(struct lvol_external *external)
{
    uint64_t checked = load_acquire(&external->checked_renewals);
    enum lvol_source_state state = __atomic_load_n(&external->state, __ATOMIC_SEQ_CST);

    if (state < LVOL_SOURCE_GOOD || checked == load_acquire(external->renewals))
        return state;
    sem_post(&external->wake);
    return LVOL_SOURCE_CHECKING;
}

static void release(struct lvol_fetch *fetch)
{
    LIST_REMOVE(fetch, link);
    bdev_pool_give(&fetch->external->pool, fetch);
}

void lvol_fetch_end(struct bdev_io *io)
{
    struct lvol_request *request = lvol_request_of(io);
    struct lvol_fetch *fetch = request->fetched;

    request->fetched = NULL;
    release(fetch);
}

const char *lvol_fetched_part(struct bdev_io *io, uint64_t offset)
{
    const struct lvol_request *request = lvol_request_of(io);
    const struct lvol_fetch *fetch = request->fetched;

    if (!fetch || fetch->external != load_acquire(&request->lvol->external) ||
        (offset - fetch->offset) >> request->lvol->store->part_shift)
        return NULL;
    return fetch->part + (offset - fetch->offset);
}

static void fetch_done(struct bdev_io *child)
{
    struct lvol_fetch *fetch = container_of(child, struct lvol_fetch, fragment.io);
    struct bdev_io *io = fetch->fragment.parent;
    struct lvol_request *request = lvol_request_of(io);
    /* What came over a new connection may be another image's, and is read again after its check. */
    bool counts = !fetch->is_recalled &&
                  fetch->renewals == load_acquire(fetch->external->renewals) &&
                  lvol_external_state(fetch->external) == LVOL_SOURCE_GOOD;

    fetch->is_out = false;
    request->next = LVOL_NEXT_ORIGIN;
    if (counts || (child->status == -ECANCELED && !fetch->is_recalled))
        io->status = child->status;
    if (counts && !io->status && io->op != BDEV_READ) {
        request->fetched = fetch;
        request->next = LVOL_NEXT_WRITER;
        request->stop =
            MIN(io->length, fetch->offset + BIT(request->lvol->store->part_shift) - io->offset);
    } else {
        if (counts && !io->status && child->iov[0].iov_base == fetch->part)
            iov_scatter(io->iov, io->iov_count, request->issued, fetch->part, child->length);
        request->issued += counts ? child->length : 0;
        release(fetch);
    }
    lvol_hand_over(io);
}

static void use_own_buffer(struct lvol_fetch *fetch, uint64_t length)
{
    struct lvol_fragment *fragment = &fetch->fragment;

    fragment->iov[0] = (struct iovec){fetch->part, length};
    fragment->io.iov = fragment->iov;
    fragment->io.iov_count = 1;
    fragment->io.length = length;
}

/* Returns false if the request no longer needs this source. */
static bool aim(struct lvol_fetch *fetch, struct bdev_io *io)
{
    struct lvol_request *request = lvol_request_of(io);
    struct lvol_external *external = fetch->external;
    struct bdev_io *child = &fetch->fragment.io;
    uint64_t part_bytes = BIT(request->lvol->store->part_shift);
    struct lvol_route route = lvol_find_route(request->lvol, io, request->issued, true);

    fetch->offset = io->offset + request->issued;
    if (io->op != BDEV_READ)
        fetch->offset = align_down(fetch->offset, part_bytes);
    if (external != load_acquire(&request->lvol->external) || fetch->offset >= external->size ||
        lvol_external_state(external) != LVOL_SOURCE_GOOD ||
        (io->op == BDEV_READ && route.kind != LVOL_ROUTE_EXTERNAL))
        return false;
    bdev_child_init(child, io, fetch_done);
    child->op = BDEV_READ;
    child->flags &= BDEV_INTERNAL;
    child->offset = fetch->offset;
    if (io->op != BDEV_READ) {
        use_own_buffer(fetch, MIN(part_bytes, external->size - fetch->offset));
        memset(fetch->part + child->length, 0, part_bytes - child->length);
    } else if (!(child->length =
                     lvol_borrow_buffers(&fetch->fragment, request->issued, route.length,
                                         external->user.bdev->block_size))) {
        use_own_buffer(fetch, MIN(part_bytes, route.length));
    }
    return true;
}

static void start(struct bdev_pool *pool, struct bdev_io *io, void *slot)
{
    struct lvol_external *external = container_of(pool, struct lvol_external, pool);
    struct lvol_fetch *fetch = slot;

    fetch->fragment.parent = io;
    fetch->external = external;
    fetch->renewals = load_acquire(external->renewals);
    if (!aim(fetch, io)) {
        bdev_pool_give(pool, slot);
        lvol_continue(io);
        return;
    }
    fetch->is_out = true;
    fetch->is_recalled = false;
    LIST_INSERT_HEAD(&external->fetches[reactor_self->index], fetch, link);
    if (!load_relaxed(&external->was_read))
        store_relaxed(&external->was_read, true);
    bdev_submit_child(external->user.bdev, &fetch->fragment.io);
}

void lvol_fetch(struct bdev_io *io)
{
    struct lvol *lvol = lvol_request_of(io)->lvol;
    struct lvol_external *external = load_acquire(&lvol->external);
    enum lvol_source_state state = external ? lvol_external_state(external) : LVOL_SOURCE_GOOD;
    void *slot;

    if (state < LVOL_SOURCE_GOOD && lvol_hold_for_source(io, state == LVOL_SOURCE_CHECKING))
        return;
    lvol_end_hold(io);
    if (state != LVOL_SOURCE_GOOD) {
        log_limited(LOG_LEVEL_ERROR, "a %s of volume '%s' has failed, since its source '%s' %s",
                    bdev_op_name(io->op), lvol->bdev.name, external->name,
                    state == LVOL_SOURCE_CHANGED ? "has changed" : "is not there");
        bdev_complete(io, -EIO);
    } else if (!external) {
        lvol_continue(io);
    } else if ((slot = bdev_pool_take(&external->pool, io))) {
        start(&external->pool, io, slot);
    }
}

void lvol_fetches_start(struct lvol_external *external)
{
    external->pool = (struct bdev_pool){start};
    bdev_pool_init(&external->pool, sizeof(struct lvol_fetch) + BIT(external->store->part_shift),
                   FETCHES);
}

struct recall {
    struct lvol_external *external;
    bool found_any;
};

/* As an orphan, a read is cut off alone, and not with all else that its submitter has asked for. */
static void recall(void *argument)
{
    struct recall *recall = argument;
    struct lvol_fetch *fetch;

    LIST_FOREACH (fetch, &recall->external->fetches[reactor_self->index], link) {
        struct bdev_io *child = &fetch->fragment.io;

        recall->found_any = true;
        if (!fetch->is_out)
            continue;
        fetch->is_recalled = true;
        bdev_child_orphan(child);
        bdev_cut_off((struct bdev_span){child, sizeof(*child)});
    }
}

void lvol_fetches_stop(struct lvol_external *external)
{
    for (struct recall round = {external, true}; round.found_any;) {
        round.found_any = false;
        for (unsigned i = 0; i < reactor_count; i++)
            reactor_call(reactors[i], recall, &round);
        if (round.found_any)
            poll(NULL, 0, RECALL_PERIOD_MS);
    }
    bdev_pool_free(&external->pool);
}
