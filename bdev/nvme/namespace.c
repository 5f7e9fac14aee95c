#include "bdev/nvme/namespace.h"

#include "base/clock.h"
#include "base/log.h"
#include "nvme/status.h"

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
    uint64_t zeroes_bytes = align_down(MIN(identity->max_zeroes_bytes, command_bytes), BIT(shift));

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
        .max_transfer_bytes = align_down(MIN(max_transfer_bytes, command_bytes), BIT(shift)),
        .address_alignment = NVME_ALIGNMENT,
        .length_alignment = NVME_ALIGNMENT,
        .boundary_bytes = geometry->boundary_blocks << shift,
        .discards_cross_boundary = true, /* it is only a hint about speed */
        .max_discard_bytes =
            MIN((uint64_t)identity->max_discard_blocks << shift, DISCARD_BYTES_MAX),
        .max_zeroes_bytes = zeroes_bytes,
        .zeroes_by_writing = !zeroes_bytes,
    };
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
