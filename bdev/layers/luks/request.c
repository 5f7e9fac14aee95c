/*
 * A read or a write is served by one child request, on a buffer of the layer's own. The splitter
 * has cut it to fit, and has turned write-zeroes into writes: zeros in the base would not decrypt
 * to zeros.
 */
#include "bdev/layers/luks/internal.h"

#define PAGE_BYTES 4096
#define SMALL_BYTES (8 * KIB)
/* On each reactor. Only those that are used cost memory. */
#define SMALL_SLOTS 256
#define LARGE_SLOTS 32

/* It follows its buffer, since the pool links a free slot through the slot's first bytes. */
struct child {
    struct bdev_io io;
    struct iovec iov;
    struct luks_stock *stock;
};

_Static_assert(sizeof(struct child) <= PAGE_BYTES, "a slot has one page for it");

static struct bdev *base_of(const struct luks *luks)
{
    return (struct bdev *)load_acquire(&luks->bdev.base);
}

static void child_done(struct bdev_io *io)
{
    struct child *child = container_of(io, struct child, io);
    struct bdev_io *parent = io->frames[0].context;

    if (io->op == BDEV_READ && likely(io->status == 0))
        luks_decrypt(child->stock->luks, parent, child->iov.iov_base);
    bdev_complete(parent, io->status);
    bdev_pool_give(&child->stock->pool, child->iov.iov_base);
}

static void start(struct bdev_pool *pool, struct bdev_io *parent, void *buffer)
{
    struct luks_stock *stock = container_of(pool, struct luks_stock, pool);
    struct child *child = (struct child *)((char *)buffer + stock->buffer_bytes);
    struct luks *luks = stock->luks;

    if (parent->op == BDEV_WRITE)
        luks_encrypt(luks, parent, buffer);
    child->stock = stock;
    child->iov = (struct iovec){buffer, parent->length};
    bdev_child_init(&child->io, parent, child_done);
    child->io.is_whole = false;
    child->io.iov = &child->iov;
    child->io.iov_count = 1;
    child->io.offset += luks->geometry.offset;
    /* A limit took a long write-zeroes to be cheap. Its pieces pay as the writes that they are. */
    child->io.paid &= !(parent->flags & BDEV_PART_PAID);
    child->io.flags &= ~(BDEV_PART_PAID | BDEV_MAY_UNMAP);
    bdev_submit_child(base_of(luks), &child->io);
}

void luks_submit(struct bdev *bdev, struct bdev_io *io)
{
    struct luks *luks = luks_of(bdev);

    if (likely(io->op == BDEV_READ || io->op == BDEV_WRITE)) {
        struct bdev_pool *pool = io->length <= SMALL_BYTES ? &luks->small.pool : &luks->large.pool;
        void *buffer = bdev_pool_take(pool, io);

        if (likely(buffer))
            start(pool, io, buffer);
    } else if (io->op == BDEV_FLUSH) {
        bdev_forward(base_of(luks), io);
    } else if (load_relaxed(&luks->settings.allow_discards)) {
        ASSERT(io->op == BDEV_DISCARD);
        io->offset += luks->geometry.offset;
        bdev_forward(base_of(luks), io);
    } else {
        bdev_complete(io, 0);
    }
}

static void stock_init(struct luks_stock *stock, struct luks *luks, size_t bytes, unsigned count)
{
    *stock = (struct luks_stock){{start}, luks, bytes};
    bdev_pool_init(&stock->pool, bytes + PAGE_BYTES, count);
}

void luks_stocks_init(struct luks *luks)
{
    stock_init(&luks->small, luks, SMALL_BYTES, SMALL_SLOTS);
    stock_init(&luks->large, luks, LUKS_TRANSFER_BYTES, LARGE_SLOTS);
}

void luks_stocks_free(struct luks *luks)
{
    bdev_pool_free(&luks->small.pool);
    bdev_pool_free(&luks->large.pool);
}
