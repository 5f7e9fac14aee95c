/* What both kinds of NVMe bdev share: a namespace's limits, its commands, and their retries. */
#pragma once

#include "bdev/backends/nvme.h"

struct namespace_bdev {
    struct bdev bdev;
    uint32_t nsid;
    uint8_t block_shift;
    uint8_t needless_ops; /* a bit for each operation that the drive need not hear of */
    bool zeroes_refused;  /* Write Zeroes, though it was advertised. Any reactor may store it */
    uint32_t zeroes_unmap_flag;
};

/* Sets all but the operations and the limits on buffers. It runs off the reactors. */
void namespace_bdev_init(struct namespace_bdev *disk, const struct nvme_identity *identity,
                         const struct nvme_geometry *geometry, uint32_t max_transfer_bytes,
                         int numa_node);

/* The rest is for reactors. */

/* Only for namespace_request(). */
void namespace_adapt_zeroes(const struct namespace_bdev *disk, struct bdev_io *io,
                            struct iovec *zeros, struct nvme_request *request);

/* `zeros` starts empty and lives as long as the request. It is used if zeros have to be written. */
static ALWAYS_INLINE struct nvme_request namespace_request(const struct namespace_bdev *disk,
                                                           struct bdev_io *io, struct iovec *zeros)
{
    static const uint8_t opcodes[BDEV_OPS] = {NVME_READ, NVME_WRITE, NVME_FLUSH,
                                              NVME_MANAGE_DATASET, NVME_WRITE_ZEROES};
    struct nvme_request request = {.opcode = opcodes[io->op],
                                   .nsid = disk->nsid,
                                   .flags = io->flags & BDEV_FUA ? NVME_FUA : 0,
                                   .blocks = io->length >> disk->block_shift,
                                   .first_block = io->offset >> disk->block_shift,
                                   .iov = io->iov,
                                   .iov_count = io->iov_count};

    if (unlikely(io->op == BDEV_WRITE_ZEROES))
        namespace_adapt_zeroes(disk, io, zeros, &request);
    return request;
}

/* Returns whether a command that failed is a Write Zeroes that is to be sent again, as a write. */
bool namespace_gives_up_zeroes(struct namespace_bdev *disk, const struct bdev_io *io,
                               const struct iovec *zeros, int status);

/* One reactor's requests that are not at the drive. It starts as all zeros. */
struct backlog {
    struct bdev_io_list ready;   /* waiting for room */
    struct bdev_io_list resting; /* failed, and to be sent again at `due_ticks` */
    uint64_t due_ticks;
};

void backlog_retry_later(struct backlog *backlog, struct bdev_io *io);
/* Returns whether a command that ended with `status` may succeed if it is sent again. */
bool status_is_transient(int status);
/* Logs the status, and completes the request with its errno. */
void namespace_fail(const struct namespace_bdev *disk, struct bdev_io *io, int status);
/*
 * Returns how long the reactor may sleep, for prepare_sleep(). `must_poll` says that commands are
 * in flight whose end would wake nobody.
 */
uint64_t backlog_sleep_ticks(const struct backlog *backlog, bool must_poll);

static inline void backlog_wake(struct backlog *backlog)
{
    if (unlikely(backlog->resting.first) && backlog->due_ticks <= reactor_self->now)
        while (backlog->resting.first)
            bdev_io_list_push(&backlog->ready, bdev_io_list_pop(&backlog->resting));
}
