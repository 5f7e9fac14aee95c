/*
 * A block request. bdev/core/io.h starts one. On reactors only, and a request
 * stays on the reactor that submitted it. Offsets and lengths are bytes.
 *
 * One object serves the whole way: a layer changes `offset` in place and passes it on. What has
 * to happen on the way back is kept in a small stack of frames. Where a tall stack of bdevs has
 * used those up, a child request (bdev/core/pool.h) carries on.
 */
#pragma once

#include <sys/uio.h>

#include "base/reactor.h"

#define BDEV_IO_FRAMES 10
/* A bdev may use this many frames: one for statistics, one for a filter, and one for itself. */
#define BDEV_FRAMES_EACH 3

enum bdev_op {
    BDEV_READ,
    BDEV_WRITE,
    BDEV_FLUSH,   /* makes every completed write durable; offset and length are 0 */
    BDEV_DISCARD, /* leaves the range with its old contents, zeros, or a mix */
    BDEV_WRITE_ZEROES,
    BDEV_OPS,
};

enum bdev_io_flag {
    BDEV_FUA = 1,       /* write, write-zeroes: durable before it completes */
    BDEV_MAY_UNMAP = 2, /* write-zeroes: may free the space */
    BDEV_INTERNAL = 4,  /* the daemon's own, such as metadata: no rate limit applies */
    BDEV_PART_PAID = 8, /* write-zeroes: set by a rate limit, to charge for `zeros_written` */
    /* The submitter can vanish unnoticed, so the request must not wait for space or a source. */
    BDEV_NEVER_HELD = 16,
};

struct bdev;
struct bdev_io;

/*
 * Runs on the way back, with io->status set. Returns true to let the request go on upward, or
 * false to keep it, and then pass it down again or call bdev_complete().
 */
typedef bool bdev_return_fn(struct bdev_io *io, void *context);

struct bdev_frame {
    bdev_return_fn *function; /* NULL: `context` is the statistics to count the request in */
    void *context;
};

struct bdev_link {
    struct bdev_link *next, *previous;
};

struct bdev_io {
    /* The submitter sets these. Layers change `offset`, and leave the rest and the iovecs alone. */
    uint8_t op;
    uint8_t flags;
    uint8_t depth; /* frames in use; set by the core */
    bool paid;     /* it is past the rate limits of all bdevs below; set by the core */
    uint32_t iov_count;
    const struct iovec *iov; /* read, write: exactly `length` bytes, at any alignment */
    uint64_t offset, length;
    void (*done)(struct bdev_io *io);
    const bool *unthrottle; /* may be NULL. True while the submitter stops: skip rate limits */

    int status;    /* 0 or a negative errno */
    bool is_whole; /* it came through bdev_submit(), and is no piece of another */
    uint64_t start_ticks;
    struct bdev_io *next; /* for whoever holds the request */
    struct bdev_link flight;
    struct bdev_frame frames[BDEV_IO_FRAMES];

    /* The layer that holds the request may use this. It is lost when the request is passed on. */
    uint64_t scratch[8];
    /*
     * This is when a rate limit or a drain last let the request pass, or UINT64_MAX while one holds
     * it. It starts as 0.
     */
    uint64_t released_ticks;
    /* A back end that serves write-zeroes by writing data sets this to the bytes written. */
    uint64_t zeros_written;
    /* For bdev/core/qos/share.c, while it stands in for `done`. */
    struct {
        struct share_flow *flow;
        void (*done)(struct bdev_io *io);
    } share;
};

/* The holder's view of io->scratch. */
#define bdev_io_scratch(io, type)                                                                  \
    ({                                                                                             \
        _Static_assert(sizeof(type) <= sizeof((io)->scratch), "scratch is too small");             \
        (type *)(io)->scratch;                                                                     \
    })

/* A first-in, first-out list of requests. It starts as all zeros. */
struct bdev_io_list {
    struct bdev_io *first, *last;
};

static inline void bdev_io_list_push(struct bdev_io_list *list, struct bdev_io *io)
{
    io->next = NULL;
    if (list->first)
        list->last->next = io;
    else
        list->first = io;
    list->last = io;
}

static inline struct bdev_io *bdev_io_list_pop(struct bdev_io_list *list)
{
    struct bdev_io *io = list->first;

    if (io)
        list->first = io->next;
    return io;
}

/* A child request has this function in its first frame, and its parent as the context. */
bool bdev_child_mark(struct bdev_io *child, void *parent);

/* Returns the topmost parent of a child request, or the request itself if it is no child. */
static inline const struct bdev_io *bdev_io_root(const struct bdev_io *io)
{
    while (io->depth && io->frames[0].function == bdev_child_mark && io->frames[0].context)
        io = io->frames[0].context;
    return io;
}

/*
 * Cuts a child loose, so that a layer can complete the parent while the child is in flight. The
 * child must have buffers of its own.
 */
static inline void bdev_child_orphan(struct bdev_io *child)
{
    child->frames[0].context = NULL;
    child->unthrottle = NULL;
}

/* Has `function` called when the request completes below. A layer may do this once a request. */
static inline void bdev_on_return(struct bdev_io *io, bdev_return_fn *function, void *context)
{
    ASSERT(io->depth < BDEV_IO_FRAMES);
    io->frames[io->depth++] = (struct bdev_frame){function, context};
}

/*
 * A layer or a back end calls this to end a request, with 0 or a negative errno. The request goes
 * back up in the reactor's next completion phase, never from inside this call.
 */
void bdev_complete(struct bdev_io *io, int status);
/* Completes a request with -ECANCELED. It suits a backlog's `cancel` (bdev/core/cancel.h). */
void bdev_complete_cancelled(struct bdev_io *io);

const char *bdev_op_name(enum bdev_op op);

/* What bdev/core/ keeps in each reactor's `bdev_state`. */
struct bdev_local {
    struct bdev_link flight;
    /*
     * Ended requests wait here for the completion phase. So a callback never runs inside a submit,
     * and one reading of the clock serves a batch.
     */
    struct bdev_io *first_ended, **last_link;
    struct poller poller;
};

_Static_assert(sizeof(struct bdev_local) <= sizeof(reactor_self->bdev_state),
               "bdev_state is too small");

static ALWAYS_INLINE struct bdev_local *bdev_local_of(struct reactor *reactor)
{
    return (struct bdev_local *)reactor->bdev_state;
}

/*
 * Returns the head of a circular list of this reactor's requests and fragments in flight, from
 * their submission until their `done`. It is for bdev/ only.
 */
static ALWAYS_INLINE struct bdev_link *bdev_flight(void)
{
    return &bdev_local_of(reactor_self)->flight;
}

/* Adds a request to that list. Its completion takes it off again. */
static ALWAYS_INLINE void bdev_io_track(struct bdev_io *io)
{
    struct bdev_link *head = bdev_flight(), *newest = head->next;

    io->flight = (struct bdev_link){newest, head};
    newest->previous = &io->flight;
    store_relaxed(&head->next, &io->flight);
}

/* Returns whether a reactor has requests in flight. Any thread may ask, and it wakes nobody. */
bool bdev_io_any_in_flight(unsigned reactor_index);

/* Returns for how many ticks a request has waited for storage, since any throttling or drain. */
static inline uint64_t bdev_io_waited(const struct bdev_io *io, uint64_t now)
{
    return now - MIN(now, MAX(io->start_ticks, io->released_ticks));
}
