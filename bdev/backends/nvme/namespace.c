#include "bdev/backends/nvme/namespace.h"

#include "base/clock.h"
#include "base/log.h"
#include "nvme/core/status.h"

#define RETRY_DELAY_NS (100 * NS_PER_MS)
/* The reactor has already polled in vain for much longer than this. */
#define NAP_NS (100 * NS_PER_US)
/* A drive can take long over a large one, and would run into the time-out. */
#define DISCARD_BYTES_MAX GIB

uint32_t bdev_nvme_retries = NVME_RETRIES_DEFAULT;

void namespace_bdev_init(struct namespace_bdev *disk, const struct nvme_identity *identity,
                         const struct nvme_geometry *geometry, uint32_t max_transfer_bytes,
                         int numa_node)
{
    struct bdev *bdev = &disk->bdev;
    unsigned shift = geometry->block_shift;
    uint64_t command_bytes = (uint64_t)NVME_BLOCKS_MAX << shift;
    uint64_t transfer_bytes = align_down(MIN(max_transfer_bytes, command_bytes), BIT(shift));
    /* No more than one write can take its place. */
    uint64_t zeroes_bytes = align_down(MIN(identity->max_zeroes_bytes, transfer_bytes), BIT(shift));

    disk->nsid = geometry->nsid;
    disk->block_shift = shift;
    disk->needless_ops = (identity->volatile_cache ? 0 : BIT(BDEV_FLUSH)) |
                         (identity->max_discard_blocks ? 0 : BIT(BDEV_DISCARD));
    disk->zeroes_unmap_flag = geometry->zeroes_may_unmap ? NVME_ZEROES_UNMAP : 0;

    bdev->size = load_relaxed(&geometry->blocks) << shift;
    bdev->block_size = BIT(shift);
    bdev->physical_block_size = geometry->physical_block_bytes;
    bdev->read_only |= geometry->read_only;
    bdev->numa_nodes = numa_node >= 0 && numa_node < 64 ? BIT(numa_node) : 0;
    bdev->limits = (struct bdev_limits){
        .max_transfer_bytes = transfer_bytes,
        .boundary_bytes = geometry->boundary_blocks << shift,
        .discards_cross_boundary = true, /* it is only a hint about speed */
        .max_discard_bytes =
            MIN((uint64_t)identity->max_discard_blocks << shift, DISCARD_BYTES_MAX),
        .max_zeroes_bytes = zeroes_bytes,
        .zeroes_by_writing = !zeroes_bytes,
    };
}

void namespace_adapt_zeroes(const struct namespace_bdev *disk, struct bdev_io *io,
                            struct iovec *zeros, struct nvme_request *request)
{
    static char never_written[NVME_TRANSFER_BYTES_MAX] __attribute__((aligned(NVME_PAGE)));

    if (load_relaxed(&disk->zeroes_refused)) {
        ASSERT(io->length <= sizeof(never_written));
        *zeros = (struct iovec){never_written, io->length};
        request->opcode = NVME_WRITE;
        request->iov = zeros;
        request->iov_count = 1;
    } else if (io->flags & BDEV_MAY_UNMAP) {
        request->flags |= disk->zeroes_unmap_flag;
    }
    io->zeros_written = request->flags & NVME_ZEROES_UNMAP ? 0 : io->length;
}

bool namespace_gives_up_zeroes(struct namespace_bdev *disk, const struct bdev_io *io,
                               const struct iovec *zeros, int status)
{
    int code = status > 0 ? NVME_STATUS_CODE(status) : status;
    char text[NVME_STATUS_TEXT_BYTES];

    if (io->op != BDEV_WRITE_ZEROES || zeros->iov_len ||
        (code != NVME_STATUS_INVALID_OPCODE && code != NVME_STATUS_INVALID_FIELD &&
         code != -EACCES))
        return false;
    if (!__atomic_exchange_n(&disk->zeroes_refused, true, __ATOMIC_RELAXED))
        log_limited(LOG_LEVEL_WARNING, "bdev '%s': Write Zeroes is refused: %s. Zeros are written",
                    disk->bdev.name, nvme_status_text(status, text));
    return true;
}

void backlog_retry_later(struct backlog *backlog, struct bdev_io *io)
{
    if (!backlog->resting.first)
        backlog->due_ticks = reactor_self->now + ticks_from_ns(RETRY_DELAY_NS);
    bdev_io_list_push(&backlog->resting, io);
}

bool status_is_transient(int status)
{
    return status == -ETIMEDOUT || (status > 0 && !(status & NVME_STATUS_FINAL));
}

void namespace_fail(const struct namespace_bdev *disk, struct bdev_io *io, int status)
{
    char text[NVME_STATUS_TEXT_BYTES];

    log_limited(LOG_LEVEL_ERROR, "bdev '%s': a %s of %lu bytes at %lu failed: %s", disk->bdev.name,
                bdev_op_name(io->op), io->length, io->offset, nvme_status_text(status, text));
    bdev_complete(io, nvme_status_errno(status));
}

uint64_t backlog_sleep_ticks(const struct backlog *backlog, bool must_poll)
{
    if (must_poll)
        return ticks_from_ns(NAP_NS);
    return backlog->resting.first ? backlog->due_ticks - MIN(backlog->due_ticks, reactor_self->now)
                                  : SLEEP_FOREVER;
}
