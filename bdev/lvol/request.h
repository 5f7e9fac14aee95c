/*
 * A volume's request that cannot go straight to the base. It is served from its start to its end,
 * by turns on its own reactor (in fragments), by the writer, and by the worker. It is with one of
 * them at a time, and always ends on its own reactor.
 */
#pragma once

#include "bdev/core/cancel.h"
#include "bdev/lvol/internal.h"

#define LVOL_FRAGMENTS 128
#define LVOL_FRAGMENT_SEGMENTS 128

/* Who is to have the request next, once nothing of it is under way. */
enum lvol_next {
    LVOL_NEXT_ORIGIN,
    LVOL_NEXT_WRITER,
    LVOL_NEXT_DISCARD, /* the worker, to free or mark whole clusters */
    LVOL_NEXT_FILL,    /* the worker, to make a cluster whole */
    LVOL_NEXT_ERASE,   /* the worker, so that the intent of a failed write cannot come true later */
    LVOL_NEXT_SPACE,   /* its own reactor, which holds it until there is room */
    LVOL_NEXT_FETCH,   /* its own reactor, to read from the volume's source */
};

/* In the request's scratch. Its first failure is kept in io->status. */
struct lvol_request {
    struct message message;
    struct lvol *lvol;
    struct reactor *origin;
    uint64_t issued;            /* bytes */
    uint64_t stop;              /* how far the writer is to take it; for a flush, in the log */
    struct lvol_fetch *fetched; /* the source's part in which the write goes on, or NULL */
    uint32_t stopping_ms;       /* when its submitter was first seen to be stopping, or 0 */
    uint16_t holds;         /* one for each fragment or step, and one while more may be issued */
    uint8_t next;           /* enum lvol_next */
    bool held : 1;          /* it counts among the volume's held writes */
    bool lacks_memory : 1;  /* rather than space */
    bool writes_zeroes : 1; /* its next cluster could not be marked */
};

struct lvol_fragment {
    struct bdev_io io;
    struct bdev_io *parent;
    struct lvol_fragment *next_free;
    struct iovec iov[LVOL_FRAGMENT_SEGMENTS];
};

/* What one reactor keeps for one store. */
struct lvol_lane {
    struct bdev_backlog backlog; /* requests that wait for a fragment */
    struct lvol_fragment *first_free;
    unsigned touched;
    struct bdev_io_list held;
    struct bdev_holder holder;
    struct timer retry;
    struct lvol_fragment fragments[LVOL_FRAGMENTS];
};

/* Where the next stretch of a request has to go. */
struct lvol_route {
    enum {
        LVOL_ROUTE_BASE,
        LVOL_ROUTE_NOTHING, /* a read gives zeros */
        LVOL_ROUTE_EXTERNAL,
        LVOL_ROUTE_LOST,
        LVOL_ROUTE_WRITER,
        LVOL_ROUTE_WORKER,
    } kind;
    uint64_t length;
    uint64_t base_offset;
};

/*
 * route.c. Returns the route of the stretch that starts `issued` bytes into the request. Any
 * reactor may call it.
 */
struct lvol_route lvol_find_route(const struct lvol *lvol, const struct bdev_io *io,
                                  uint64_t issued, bool writes_zeroes);

/* fragments.c. It runs on the request's own reactor. Serves it from `issued` on. */
void lvol_continue(struct bdev_io *io);
/* Points the fragment at its parent's buffers. Returns how many whole blocks fit, in bytes. */
uint64_t lvol_borrow_buffers(struct lvol_fragment *fragment, uint64_t skip, uint64_t wanted,
                             uint32_t block_size);
/* These run off the reactors. */
int lvol_lanes_start(struct lvol_store *store);
void lvol_lanes_stop(struct lvol_store *store);

/*
 * hand_over.c. Passes a request to its `next`. Any thread that has the request may call it, once
 * none of it is under way.
 */
void lvol_hand_over(struct bdev_io *io);

/* sync.c. It runs on the request's own reactor. Serves a flush. */
void lvol_sync(struct lvol *lvol, struct bdev_io *io);

/*
 * hold.c. It runs on the request's own reactor. Holds a write that has found no room, or fails it.
 */
void lvol_hold_or_fail(struct bdev_io *io);
/* Holds a request whose source is not ready, if it may wait, and says so. */
bool lvol_hold_for_source(struct bdev_io *io, bool is_brief);
/* Stops counting a request as waiting for space or for a source. */
void lvol_end_hold(struct bdev_io *io);

static inline struct lvol_request *lvol_request_of(struct bdev_io *io)
{
    return bdev_io_scratch(io, struct lvol_request);
}

static inline struct bdev_io *lvol_io_of(struct message *message)
{
    return container_of(message, struct bdev_io, scratch);
}

static inline struct lvol_lane *lvol_lane_of(const struct lvol_store *store)
{
    return store->traffic[reactor_self->index].lane;
}

/* traffic.c */
bool lvol_on_return(struct bdev_io *io, void *generation);

/* Sends a request to the base, counted so that lvol_quiesce() waits for it. */
static ALWAYS_INLINE void lvol_forward(struct lvol_store *store, struct bdev_io *io,
                                       uint64_t base_offset)
{
    struct lvol_traffic *traffic = &store->traffic[reactor_self->index];
    struct lvol_generation *generation = &traffic->generations[traffic->current];

    generation->requests++;
    io->offset = base_offset;
    bdev_on_return(io, lvol_on_return, generation);
    bdev_forward(store->base, io);
}
