/* Serves a request whose stretches lie in several places, with one fragment for each. */
#include "base/iov.h"
#include "bdev/core/pool.h"
#include "bdev/lvol/request.h"

/* After so many a request lets the next one have its turn. */
#define FRAGMENTS_AT_ONCE 16

static void drop_hold(struct bdev_io *io)
{
    if (--lvol_request_of(io)->holds == 0)
        lvol_hand_over(io);
}

uint64_t lvol_borrow_buffers(struct lvol_fragment *fragment, uint64_t skip, uint64_t wanted,
                             uint32_t block_size)
{
    const struct iovec *source = fragment->parent->iov;
    unsigned count = 0;
    uint64_t bytes = 0;

    for (; skip >= source->iov_len; source++)
        skip -= source->iov_len;
    for (; bytes < wanted && count < LVOL_FRAGMENT_SEGMENTS; source++, skip = 0) {
        size_t length = MIN(source->iov_len - skip, wanted - bytes);

        fragment->iov[count++] = (struct iovec){(char *)source->iov_base + skip, length};
        bytes += length;
    }
    iov_drop_back(fragment->iov, &count, bytes % block_size);
    fragment->io.iov = fragment->iov;
    fragment->io.iov_count = count;
    return align_down(bytes, block_size);
}

static void fragment_done(struct bdev_io *io);

static bool has_fragment(const struct lvol_lane *lane)
{
    return lane->first_free || lane->touched < LVOL_FRAGMENTS;
}

/* Even a stretch that needs no I/O takes a fragment, which spreads a large request over turns. */
static void issue(struct lvol_lane *lane, struct bdev_io *parent, struct lvol_route *route)
{
    struct lvol_request *request = lvol_request_of(parent);
    struct lvol_store *store = request->lvol->store;
    struct lvol_fragment *fragment = lane->first_free ?: &lane->fragments[lane->touched];
    struct bdev_io *io = &fragment->io;

    fragment->parent = parent;
    bdev_child_init(io, parent, fragment_done);
    io->length = route->length;
    io->start_ticks = reactor_self->now;
    if (route->kind == LVOL_ROUTE_BASE && io->op <= BDEV_WRITE)
        io->length =
            lvol_borrow_buffers(fragment, request->issued, io->length, store->super.block_size);
    if (!io->length) {
        route->kind = LVOL_ROUTE_WRITER; /* it copies, and so takes any number of segments */
        return;
    }
    if (lane->first_free)
        lane->first_free = fragment->next_free;
    else
        lane->touched++;
    if (route->kind == LVOL_ROUTE_NOTHING && io->op == BDEV_READ)
        iov_zero(parent->iov, parent->iov_count, request->issued, io->length);
    request->issued += io->length;
    request->holds++;
    bdev_io_track(io);
    if (route->kind == LVOL_ROUTE_BASE)
        lvol_forward(store, io, route->base_offset);
    else
        bdev_complete(io, 0);
}

/* Returns false when there is more to issue here, later. */
static bool issue_some(struct lvol_lane *lane, struct bdev_io *io, bool may_take)
{
    struct lvol_request *request = lvol_request_of(io);

    for (unsigned count = 0; !io->status && request->issued < io->length; count++) {
        struct lvol_route route =
            lvol_find_route(request->lvol, io, request->issued, request->writes_zeroes);

        if (route.kind == LVOL_ROUTE_BASE || route.kind == LVOL_ROUTE_NOTHING) {
            if (!may_take || !has_fragment(lane) || count == FRAGMENTS_AT_ONCE)
                return false;
            issue(lane, io, &route);
        }
        request->writes_zeroes = false;
        if (route.kind == LVOL_ROUTE_LOST) {
            io->status = -EIO;
        } else if (route.kind == LVOL_ROUTE_WORKER || route.kind == LVOL_ROUTE_EXTERNAL) {
            request->next = route.kind == LVOL_ROUTE_WORKER ? LVOL_NEXT_DISCARD : LVOL_NEXT_FETCH;
            break;
        } else if (route.kind == LVOL_ROUTE_WRITER) {
            request->next = LVOL_NEXT_WRITER;
            request->stop =
                io->op == BDEV_WRITE_ZEROES ? request->issued + route.length : io->length;
            break;
        }
    }
    return true;
}

/* A backlog that is left has a fragment under way, whose end comes here again. */
static void serve_backlog(struct lvol_lane *lane)
{
    while (lane->backlog.waiting.first && has_fragment(lane)) {
        struct bdev_io *io = bdev_backlog_pop(&lane->backlog);

        if (issue_some(lane, io, true))
            drop_hold(io);
        else
            bdev_backlog_push(&lane->backlog, io);
    }
}

static void fragment_done(struct bdev_io *io)
{
    struct lvol_fragment *fragment = container_of(io, struct lvol_fragment, io);
    struct bdev_io *parent = fragment->parent;
    struct lvol_lane *lane = lvol_lane_of(lvol_request_of(parent)->lvol->store);

    parent->status = parent->status ?: io->status;
    fragment->next_free = lane->first_free;
    lane->first_free = fragment;
    drop_hold(parent);
    serve_backlog(lane);
}

void lvol_continue(struct bdev_io *io)
{
    struct lvol_request *request = lvol_request_of(io);
    struct lvol_lane *lane = lvol_lane_of(request->lvol->store);

    request->holds = 1;
    request->next = LVOL_NEXT_ORIGIN;
    if (issue_some(lane, io, !lane->backlog.waiting.first)) {
        drop_hold(io);
    } else {
        bdev_backlog_push(&lane->backlog, io);
        serve_backlog(lane);
    }
}

static void cancel_rest(struct bdev_io *io)
{
    io->status = io->status ?: -ECANCELED;
    drop_hold(io);
}

int lvol_lanes_start(struct lvol_store *store)
{
    for (unsigned i = 0; i < reactor_count; i++) {
        if (!(store->traffic[i].lane = pages_alloc(sizeof(struct lvol_lane))))
            return -ENOMEM;
        store->traffic[i].lane->backlog.cancel = cancel_rest;
    }
    return 0;
}

void lvol_lanes_stop(struct lvol_store *store)
{
    for (unsigned i = 0; i < reactor_count && store->traffic[i].lane; i++)
        pages_free(store->traffic[i].lane, sizeof(struct lvol_lane));
}
