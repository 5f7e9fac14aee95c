/* virtio-blk requests (virtio 1.2, 5.2.6), in any layout of descriptors. On reactors. */
#include <string.h>

#include "base/iov.h"
#include "base/log.h"
#include "vhost/blk/blk.h"

struct blk_request {
    struct vhost_request base;
    uint8_t *status;
    struct bdev_io io;
};

static void answer(struct blk_request *request, uint8_t status, uint32_t data_bytes)
{
    store_relaxed(request->status, status);
    vhost_request_end(&request->base, data_bytes + 1);
}

static COLD void refuse(struct blk_request *request, uint8_t status, const char *reason)
{
    if (!request->base.queue->memory_lost)
        log_input("controller '%s' fails a request: %s", request->base.queue->setup.controller_name,
                  reason);
    answer(request, status, 0);
}

static COLD void io_failed(struct blk_request *request, int status)
{
    if (status != -ECANCELED || !vhost_request_put_back(&request->base))
        refuse(request, VIRTIO_BLK_S_IOERR,
               status == -ERANGE ? "it is outside the disk, or is not in whole blocks"
                                 : strerror(-status));
}

static void io_done(struct bdev_io *io)
{
    struct blk_request *request = container_of(io, struct blk_request, io);

    if (unlikely(io->status)) {
        io_failed(request, io->status);
        return;
    }
    if (likely(io->op == BDEV_READ || io->op == BDEV_WRITE))
        meter_count(request->base.queue->controller->meters, io->op == BDEV_WRITE, io->length);
    answer(request, VIRTIO_BLK_S_OK, io->op == BDEV_READ ? io->length : 0);
}

static ALWAYS_INLINE void submit(const struct vhost_blk *blk, struct blk_request *request,
                                 enum bdev_op op, unsigned flags, uint64_t sector, uint64_t bytes)
{
    struct bdev_io *io = &request->io;

    if (op != BDEV_READ && op != BDEV_FLUSH) {
        if (unlikely(blk->read_only)) {
            refuse(request, VIRTIO_BLK_S_IOERR, "the disk is read-only");
            return;
        }
        /* A driver that cannot flush relies on every write being durable (5.2.6.2). */
        if (op != BDEV_DISCARD &&
            (blk->write_through || !(request->base.queue->features & BIT(VIRTIO_BLK_F_FLUSH))))
            flags |= BDEV_FUA;
    }
    io->op = op;
    io->flags = flags;
    /* A sector that would overflow becomes one that is past the end of every bdev. */
    io->offset = MIN(sector, 2 * BDEV_SIZE_MAX / BLK_SECTOR_BYTES) * BLK_SECTOR_BYTES;
    io->length = bytes;
    io->done = io_done;
    io->unthrottle = &request->base.queue->stopping;
    bdev_submit(load_acquire(&blk->bdev), io);
}

static ALWAYS_INLINE void transfer(const struct vhost_blk *blk, struct blk_request *request,
                                   enum bdev_op op, uint64_t sector)
{
    const struct vhost_request *base = &request->base;
    uint64_t out_bytes = base->out_bytes - sizeof(struct virtio_blk_outhdr);
    uint64_t in_bytes = base->in_bytes - 1, bytes = op == BDEV_READ ? in_bytes : out_bytes;
    struct iovec *iov = base->iov + (op == BDEV_READ ? base->out_count : 0);
    unsigned count = op == BDEV_READ ? base->in_count : base->out_count;

    if (op == BDEV_READ)
        iov_drop_back(iov, &count, 1);
    else
        iov_drop_front(&iov, &count, sizeof(struct virtio_blk_outhdr));

    if (unlikely(op == BDEV_READ ? out_bytes : in_bytes)) {
        refuse(request, VIRTIO_BLK_S_IOERR, "its data buffers go the wrong way");
    } else if (unlikely(bytes > REQUEST_DATA_BYTES_MAX || count > REQUEST_DATA_SEGMENTS_MAX)) {
        refuse(request, VIRTIO_BLK_S_IOERR, "it has more than 256 MiB or 4,096 segments");
    } else {
        request->io.iov = iov;
        request->io.iov_count = count;
        submit(blk, request, op, 0, sector, bytes);
    }
}

static void change_range(const struct vhost_blk *blk, struct blk_request *request, enum bdev_op op)
{
    const struct vhost_request *base = &request->base;
    uint64_t payload_bytes = base->out_bytes - sizeof(struct virtio_blk_outhdr);
    struct virtio_blk_discard_write_zeroes range;
    bool zeroing = op == BDEV_WRITE_ZEROES;

    if (payload_bytes == 0 || payload_bytes % sizeof(range)) {
        refuse(request, VIRTIO_BLK_S_IOERR, "its list of ranges has a bad length");
        return;
    }
    iov_gather(&range, base->iov, base->out_count, sizeof(struct virtio_blk_outhdr), sizeof(range));
    compiler_barrier();

    uint64_t bytes = (uint64_t)range.num_sectors * BLK_SECTOR_BYTES;
    if (payload_bytes > sizeof(range))
        refuse(request, VIRTIO_BLK_S_UNSUPP, "it has more than one range");
    else if (range.flags & ~(zeroing ? VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP : 0))
        refuse(request, VIRTIO_BLK_S_UNSUPP, "its range has an unknown flag");
    else if (bytes > (zeroing ? BLK_ZEROES_BYTES_MAX : BLK_DISCARD_BYTES_MAX))
        refuse(request, VIRTIO_BLK_S_IOERR, "its range is longer than the disk allows");
    else
        submit(blk, request, op, range.flags ? BDEV_MAY_UNMAP : 0, range.sector, bytes);
}

static __attribute__((noinline)) void execute_other(const struct vhost_blk *blk,
                                                    struct blk_request *request, uint32_t type)
{
    const struct vhost_request *base = &request->base;

    request->io.iov_count = 0;
    if (type == VIRTIO_BLK_T_FLUSH)
        submit(blk, request, BDEV_FLUSH, 0, 0, 0);
    else if (type == VIRTIO_BLK_T_DISCARD)
        change_range(blk, request, BDEV_DISCARD);
    else if (type == VIRTIO_BLK_T_WRITE_ZEROES)
        change_range(blk, request, BDEV_WRITE_ZEROES);
    else if (type == VIRTIO_BLK_T_GET_ID)
        answer(request, VIRTIO_BLK_S_OK,
               iov_scatter(base->iov + base->out_count, base->in_count, 0, blk->serial,
                           MIN(sizeof(blk->serial), base->in_bytes - 1)));
    else
        refuse(request, VIRTIO_BLK_S_UNSUPP, "its type is unknown");
}

static __attribute__((noinline)) void execute_any(struct vhost_request *base)
{
    struct blk_request *request = container_of(base, struct blk_request, base);
    const struct vhost_blk *blk = blk_of(base->queue->controller);
    const struct iovec *last = base->iov + base->out_count + base->in_count - 1;
    struct virtio_blk_outhdr header;

    /* To end it with no status would leave the driver with a stale one, which could say "OK". */
    if (unlikely(!base->in_count || !last->iov_base)) {
        vhost_request_abandon(base, "a request has no status byte in guest memory");
        return;
    }
    request->status = (uint8_t *)last->iov_base + last->iov_len - 1;

    bool has_bdev = load_relaxed(&blk->bdev);
    if (unlikely(base->faulty || base->out_bytes < sizeof(header) || !has_bdev)) {
        refuse(request, VIRTIO_BLK_S_IOERR,
               base->faulty ? "a buffer is outside guest memory, or there are too many"
               : has_bdev   ? "its header is too short"
                            : "the bdev has been removed");
        return;
    }
    if (likely(base->iov[0].iov_len >= sizeof(header)))
        memcpy(&header, base->iov[0].iov_base, sizeof(header));
    else
        iov_gather(&header, base->iov, base->out_count, 0, sizeof(header));
    compiler_barrier(); /* from here on, only the copy */

    if (header.type == VIRTIO_BLK_T_IN)
        transfer(blk, request, BDEV_READ, header.sector);
    else if (header.type == VIRTIO_BLK_T_OUT)
        transfer(blk, request, BDEV_WRITE, header.sector);
    else
        execute_other(blk, request, header.type);
}

/* Most requests have one buffer each for the header, the data and the status, and need no cutting.
 */
static void execute(struct vhost_request *base)
{
    struct blk_request *request = container_of(base, struct blk_request, base);
    const struct vhost_blk *blk = blk_of(base->queue->controller);
    const struct iovec *iov = base->inline_iov;
    struct virtio_blk_outhdr header;

    if (unlikely(!base->is_simple) || unlikely(iov[0].iov_len != sizeof(header)) ||
        unlikely(iov[2].iov_len != 1) || unlikely(!load_relaxed(&blk->bdev))) {
        execute_any(base);
        return;
    }
    memcpy(&header, iov[0].iov_base, sizeof(header));
    compiler_barrier(); /* from here on, only the copy; execute_any() makes its own */

    request->status = iov[2].iov_base;
    request->io.iov = &iov[1];
    request->io.iov_count = 1;
    if (header.type == VIRTIO_BLK_T_IN && base->out_count == 1)
        submit(blk, request, BDEV_READ, 0, header.sector, iov[1].iov_len);
    else if (header.type == VIRTIO_BLK_T_OUT && base->out_count == 2)
        submit(blk, request, BDEV_WRITE, 0, header.sector, iov[1].iov_len);
    else
        execute_any(base);
}

const struct queue_handler vhost_blk_handler = {sizeof(struct blk_request), execute};
