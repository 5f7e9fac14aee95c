/*
 * Pieces and bounce buffers are preallocated. A bdev may hold only so many on each reactor, and its
 * further requests wait for those, never for another bdev's.
 *
 * - They come from a pool on the reactor, so that all bdevs use the same few pages.
 * - Bdevs that hang can empty the pool. So each also has a whole share of its own, whose pages are
 *   not touched until then.
 * - Bounce buffers come in two sizes, so that a bdev which copies all of its data still keeps a
 *   deep queue of small requests.
 */
#include "bdev/core/splitter.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "base/dma.h"
#include "base/iov.h"
#include "bdev/core/cancel.h"

#define PIECE_SEGMENTS 128
#define SHARE_PIECES 64
#define SHARE_BOUNCES 12
#define BOUNCE_BYTES (128 * KIB)
#define SMALL_BOUNCE_BYTES (8 * KIB)

struct piece {
    struct bdev_io io;
    struct bdev_io *parent;
    void *bounce;
    unsigned parent_index; /* where in the parent's list the bounced bytes start */
    size_t parent_skip;
    struct iovec iov[PIECE_SEGMENTS];
};

enum stock {
    PIECES,
    BOUNCES,
    SMALL_BOUNCES,
    STOCKS
};

static const size_t slot_bytes[STOCKS] = {sizeof(struct piece), BOUNCE_BYTES, SMALL_BOUNCE_BYTES};

/* Hands out equal slots, the most recently used first, so that few pages are ever touched. */
struct slots {
    char *start, *never_used, *end;
    void *freed;
};

struct pool {
    struct slots stocks[STOCKS];
} CACHE_ALIGNED;

/* What one bdev has on one reactor. */
struct splitter_share {
    struct bdev *bdev;
    struct pool *common;
    unsigned pieces, bounces;    /* held; small bounce buffers are not counted */
    struct bdev_backlog backlog; /* requests with pieces still to be issued */
    struct pool own;
} CACHE_ALIGNED;

/* In the parent's scratch. */
struct progress {
    struct splitter_share *share;
    uint64_t issued; /* bytes */
    size_t skip;     /* with `index`, the same place in the parent's list */
    unsigned index;
    unsigned holds; /* one for each piece, and one until the last is issued */
};

static struct pool pools[REACTORS_MAX];
static void *zeros;

static void *slot_take(struct slots *slots, size_t bytes)
{
    void *slot = slots->freed;

    if (slot) {
        slots->freed = *(void **)slot;
    } else if (slots->never_used != slots->end) {
        slot = slots->never_used;
        slots->never_used += bytes;
    }
    return slot;
}

static void *take(struct splitter_share *share, enum stock stock)
{
    return slot_take(&share->common->stocks[stock], slot_bytes[stock])
               ?: slot_take(&share->own.stocks[stock], slot_bytes[stock]);
}

static void give(struct splitter_share *share, enum stock stock, void *slot)
{
    struct slots *slots = &share->common->stocks[stock];

    if (unlikely((uintptr_t)slot - (uintptr_t)slots->start >= (size_t)(slots->end - slots->start)))
        slots = &share->own.stocks[stock];
    *(void **)slot = slots->freed;
    slots->freed = slot;
}

static void *bounce_take(struct splitter_share *share, uint64_t bytes)
{
    if (bytes <= SMALL_BOUNCE_BYTES)
        return take(share, SMALL_BOUNCES);
    if (share->bounces == SHARE_BOUNCES)
        return NULL;

    void *bounce = take(share, BOUNCES);
    share->bounces += bounce != NULL;
    return bounce;
}

static void bounce_give(struct splitter_share *share, void *bounce, uint64_t bytes)
{
    give(share, bytes <= SMALL_BOUNCE_BYTES ? SMALL_BOUNCES : BOUNCES, bounce);
    share->bounces -= bytes > SMALL_BOUNCE_BYTES;
}

static bool has_data(const struct bdev_io *io)
{
    return io->op == BDEV_READ || io->op == BDEV_WRITE;
}

/* Those of a layer can be held below it. */
static bool has_child_pieces(const struct bdev *bdev)
{
    return bdev->remote || load_relaxed(&bdev->base);
}

static bool must_copy(const struct bdev *bdev, const struct bdev_io *io)
{
    return bdev->limits.private_buffers && !(io->flags & BDEV_INTERNAL);
}

/* The most bytes that one piece starting at `offset` may have. */
static uint64_t piece_limit(const struct bdev_limits *limits, enum bdev_op op, uint64_t offset)
{
    uint64_t bytes = op == BDEV_DISCARD        ? limits->max_discard_bytes
                     : op == BDEV_WRITE_ZEROES ? limits->max_zeroes_bytes
                                               : limits->max_transfer_bytes;

    if (limits->boundary_bytes && !(op == BDEV_DISCARD && limits->discards_cross_boundary))
        bytes = MIN(bytes, limits->boundary_bytes - (offset & (limits->boundary_bytes - 1)));
    return bytes;
}

bool splitter_fits_fully(const struct bdev *bdev, const struct bdev_io *io)
{
    const struct bdev_limits *limits = &bdev->limits;
    uintptr_t addresses = 0, lengths = 0, joints = 0;

    if (io->length > piece_limit(limits, io->op, io->offset))
        return false;
    if (!has_data(io))
        return io->op != BDEV_WRITE_ZEROES || !limits->zeroes_by_writing;
    if (must_copy(bdev, io))
        return false;
    for (unsigned i = 0; i < io->iov_count; i++) {
        addresses |= (uintptr_t)io->iov[i].iov_base;
        lengths |= io->iov[i].iov_len;
        if (i > 0)
            joints |= ((uintptr_t)io->iov[i - 1].iov_base + io->iov[i - 1].iov_len) |
                      (uintptr_t)io->iov[i].iov_base;
    }
    return io->iov_count <= limits->max_segments &&
           !((addresses & (limits->address_alignment - 1)) |
             (lengths & (limits->length_alignment - 1)) | (joints & (limits->joint_alignment - 1)));
}

/* Points the piece at as many whole blocks of the parent's buffers as the bdev takes directly. */
static uint64_t borrow_buffers(struct piece *piece, const struct bdev *bdev,
                               const struct progress *progress, uint64_t wanted)
{
    const struct bdev_limits *limits = &bdev->limits;
    const struct iovec *source = &piece->parent->iov[progress->index];
    unsigned count = 0, max_count = MIN(limits->max_segments, PIECE_SEGMENTS);
    size_t skip = progress->skip;
    uint64_t bytes = 0;

    for (; bytes < wanted && count < max_count; source++, skip = 0) {
        char *start = (char *)source->iov_base + skip;
        size_t length = MIN(source->iov_len - skip, wanted - bytes);

        if ((uintptr_t)start & (limits->address_alignment - 1) ||
            (count && (uintptr_t)start & (limits->joint_alignment - 1)))
            break;
        piece->iov[count++] = (struct iovec){start, length};
        bytes += length;
        if (length & (limits->length_alignment - 1) ||
            (uintptr_t)(start + length) & (limits->joint_alignment - 1))
            break;
    }

    uint64_t whole = align_down(bytes, bdev->block_size);
    iov_drop_back(piece->iov, &count, bytes - whole);
    piece->io.iov_count = count;
    return whole;
}

static uint64_t use_one_buffer(struct piece *piece, void *buffer, uint64_t wanted)
{
    piece->iov[0] = (struct iovec){buffer, MIN(wanted, BOUNCE_BYTES)};
    piece->io.iov_count = 1;
    return piece->iov[0].iov_len;
}

/* Returns 0 when no bounce buffer is to be had. */
static uint64_t bounce_buffers(struct piece *piece, const struct progress *progress,
                               uint64_t wanted)
{
    struct splitter_share *share = progress->share;
    const struct bdev_io *parent = piece->parent;

    if (!(piece->bounce = bounce_take(share, wanted)))
        return 0;
    piece->parent_index = progress->index;
    piece->parent_skip = progress->skip;

    uint64_t bytes = use_one_buffer(piece, piece->bounce, wanted);
    if (parent->op == BDEV_WRITE)
        iov_gather(piece->bounce, parent->iov + progress->index,
                   parent->iov_count - progress->index, progress->skip, bytes);
    return bytes;
}

static void advance(const struct bdev_io *parent, struct progress *progress, uint64_t bytes)
{
    progress->issued += bytes;
    if (!has_data(parent))
        return;
    progress->skip += bytes;
    while (progress->index < parent->iov_count &&
           progress->skip >= parent->iov[progress->index].iov_len)
        progress->skip -= parent->iov[progress->index++].iov_len;
}

static void piece_done(struct bdev_io *io);

/* Returns false when it has to wait for room. */
static bool issue_piece(struct splitter_share *share, struct bdev_io *parent)
{
    struct progress *progress = bdev_io_scratch(parent, struct progress);
    struct bdev *bdev = share->bdev;

    if (share->pieces == bdev->limits.max_pieces)
        return false;
    struct piece *piece = take(share, PIECES);
    if (!piece)
        return false;

    struct bdev_io *io = &piece->io;
    *io = (struct bdev_io){.op = parent->op,
                           .flags = parent->flags,
                           .paid = parent->paid,
                           .iov = piece->iov,
                           .offset = parent->offset + progress->issued,
                           .done = piece_done,
                           .unthrottle = parent->unthrottle,
                           .start_ticks = parent->start_ticks,
                           .released_ticks = parent->released_ticks};
    piece->parent = parent;
    piece->bounce = NULL;
    if (io->op == BDEV_WRITE_ZEROES && bdev->limits.zeroes_by_writing)
        io->op = BDEV_WRITE;

    uint64_t wanted =
        MIN(parent->length - progress->issued, piece_limit(&bdev->limits, io->op, io->offset));
    if (!has_data(parent))
        io->length = has_data(io) ? use_one_buffer(piece, zeros, wanted) : wanted;
    else if (must_copy(bdev, parent) ||
             !(io->length = borrow_buffers(piece, bdev, progress, wanted)))
        io->length = bounce_buffers(piece, progress, wanted);
    if (!io->length) {
        give(share, PIECES, piece);
        return false;
    }

    advance(parent, progress, io->length);
    progress->holds++;
    share->pieces++;
    /* Only as a child can it be cut off with its parent. */
    if (unlikely(has_child_pieces(bdev)))
        bdev_on_return(io, bdev_child_mark, parent);
    bdev_io_track(io);
    bdev->ops->submit(bdev, io);
    return true;
}

static void drop_hold(struct bdev_io *parent)
{
    if (--bdev_io_scratch(parent, struct progress)->holds == 0)
        bdev_complete(parent, parent->status);
}

/* Returns false when it has to wait, for room that one of the share's pieces will make. */
static bool issue_rest(struct splitter_share *share, struct bdev_io *parent)
{
    while (!parent->status && bdev_io_scratch(parent, struct progress)->issued < parent->length)
        if (!issue_piece(share, parent))
            return false;
    return true;
}

static void cancel_rest(struct bdev_io *parent)
{
    parent->status = parent->status ?: -ECANCELED;
    drop_hold(parent);
}

static void piece_done(struct bdev_io *io)
{
    struct piece *piece = container_of(io, struct piece, io);
    struct bdev_io *parent = piece->parent;
    struct splitter_share *share = bdev_io_scratch(parent, struct progress)->share;

    if (io->status && !parent->status)
        parent->status = io->status;
    if (parent->op == BDEV_WRITE_ZEROES && (io->op == BDEV_WRITE || !has_child_pieces(share->bdev)))
        parent->zeros_written += io->op == BDEV_WRITE ? io->length : io->zeros_written;
    if (piece->bounce) {
        if (io->op == BDEV_READ && !io->status)
            iov_scatter(parent->iov + piece->parent_index, parent->iov_count - piece->parent_index,
                        piece->parent_skip, piece->bounce, io->length);
        bounce_give(share, piece->bounce, io->length);
    }
    give(share, PIECES, piece);
    share->pieces--;
    drop_hold(parent);
    while (share->backlog.waiting.first && issue_rest(share, share->backlog.waiting.first))
        drop_hold(bdev_backlog_pop(&share->backlog));
}

void splitter_submit(struct bdev *bdev, struct bdev_io *io)
{
    struct splitter_share *share = &bdev->shares[reactor_self->index];

    io->status = 0;
    *bdev_io_scratch(io, struct progress) = (struct progress){.share = share, .holds = 1};
    if (!share->backlog.waiting.first && issue_rest(share, io))
        drop_hold(io);
    else
        bdev_backlog_push(&share->backlog, io);
}

/* The stocks lie in one mapping, the buffers first. */
static void pool_init(struct pool *pool, const unsigned counts[STOCKS], bool for_dma)
{
    size_t buffer_bytes =
        counts[BOUNCES] * BOUNCE_BYTES + counts[SMALL_BOUNCES] * SMALL_BOUNCE_BYTES;
    size_t bytes = buffer_bytes + counts[PIECES] * sizeof(struct piece);
    char *memory = pages_alloc(bytes);

    ASSERT(memory);
    /* Or a touch of a neighbouring mapping would bring much of this one in. */
    if (counts[PIECES] == SHARE_PIECES)
        madvise(memory, bytes, MADV_NOHUGEPAGE);
    if (for_dma)
        dma_register(memory, buffer_bytes, -1, 0, NULL);
    for (int stock = STOCKS; stock-- > 0; memory = pool->stocks[stock].end)
        pool->stocks[stock] =
            (struct slots){memory, memory, memory + counts[stock] * slot_bytes[stock]};
}

static void pool_free(struct pool *pool, bool for_dma)
{
    char *memory = pool->stocks[STOCKS - 1].start;

    if (memory && for_dma)
        dma_unregister(memory);
    pages_free(memory, pool->stocks[0].end - memory);
    *pool = (struct pool){0};
}

static void make_shares(struct bdev *bdev)
{
    static const unsigned common[STOCKS] = {1024, 96, 512};
    static const unsigned whole[STOCKS] = {SHARE_PIECES, SHARE_BOUNCES, SHARE_PIECES};
    static const unsigned few_buffers[STOCKS] = {SHARE_PIECES, 1, 8};

    bdev->shares = must_alloc(reactor_count * sizeof(*bdev->shares));
    for (unsigned i = 0; i < reactor_count; i++) {
        struct splitter_share *share = &bdev->shares[i];

        if (!pools[i].stocks[PIECES].start)
            pool_init(&pools[i], common, true);
        *share = (struct splitter_share){bdev, &pools[i], .backlog.cancel = cancel_rest};
        pool_init(&share->own, bdev->limits_buffers ? whole : few_buffers, false);
    }
}

void splitter_attach(struct bdev *bdev)
{
    struct bdev_limits *limits = &bdev->limits;

    bdev->limits_buffers = limits->private_buffers || limits->max_segments ||
                           limits->address_alignment || limits->length_alignment ||
                           limits->joint_alignment;
    bdev->has_limits = bdev->limits_buffers || limits->max_transfer_bytes ||
                       limits->boundary_bytes || limits->max_discard_bytes ||
                       limits->max_zeroes_bytes || limits->zeroes_by_writing;
    if (!bdev->has_limits)
        return;
    limits->max_transfer_bytes = limits->max_transfer_bytes ?: GIB;
    limits->max_pieces = MIN(limits->max_pieces ?: SHARE_PIECES, SHARE_PIECES);
    limits->max_segments = limits->max_segments ?: UINT32_MAX;
    limits->address_alignment = limits->address_alignment ?: 1;
    limits->length_alignment = limits->length_alignment ?: 1;
    limits->joint_alignment = limits->joint_alignment ?: 1;
    limits->max_discard_bytes = limits->max_discard_bytes ?: BDEV_SIZE_MAX;
    limits->max_zeroes_bytes = limits->max_zeroes_bytes ?: BDEV_SIZE_MAX;
    ASSERT(limits->length_alignment <= bdev->block_size && limits->address_alignment <= 4096);
    ASSERT(!((limits->max_transfer_bytes | limits->boundary_bytes | limits->max_discard_bytes |
              limits->max_zeroes_bytes) &
             (bdev->block_size - 1)));
    make_shares(bdev);
}

void splitter_detach(struct bdev *bdev)
{
    for (unsigned i = 0; bdev->shares && i < reactor_count; i++)
        pool_free(&bdev->shares[i].own, false);
    free(bdev->shares);
}

void splitter_start(void)
{
    zeros = dma_alloc(BOUNCE_BYTES);
    ASSERT(zeros);
}

void splitter_stop(void)
{
    for (unsigned i = 0; i < REACTORS_MAX; i++)
        pool_free(&pools[i], true);
    dma_free(zeros, BOUNCE_BYTES);
}
