/* virtio-blk (virtio 1.2, section 5.2): the format of a request, and what a disk says of itself. */
#pragma once

#include <linux/virtio_blk.h>
#include <linux/virtio_ring.h>

#include "perf/chain.h"
#include "perf/frontend.h"
#include "perf/workload.h"

/* No device sends this, so a completion that wrote no status is found out. */
#define BLK_STATUS_UNSET 0xff

/* In guest memory: all that the device reads of a request, in one cache line. */
struct blk_request {
    struct descriptor table[CHAIN_MAX_SEGMENTS];
    struct virtio_blk_outhdr header;
} CACHE_ALIGNED;

/*
 * The requests of one queue, by slot. The statuses lie side by side, so that few lines come back.
 */
struct blk_requests {
    struct blk_request *requests;
    uint8_t *statuses;
};

/* Reads the disk's geometry, and adds the virtio-blk features that this run needs. */
int blk_probe(struct frontend *frontend, const struct options *options,
              struct disk_geometry *geometry, uint64_t *features, struct error *error);

COLD int blk_explain_status(uint8_t status, const struct io *io, struct error *error);

static inline size_t blk_requests_bytes(unsigned slots)
{
    return slots * (sizeof(struct blk_request) + sizeof(uint8_t));
}

static inline struct blk_requests blk_requests_at(void *memory, unsigned slots)
{
    struct blk_request *requests = memory;

    return (struct blk_requests){requests, (uint8_t *)(requests + slots)};
}

static inline void blk_prefetch(const struct blk_requests *blk, unsigned slot)
{
    prefetch_write(&blk->statuses[slot]);
    prefetch_write(&blk->requests[slot]);
}

/*
 * Writes the header and status of `io`, and describes its chain. `is_flush` is apart from `io` so
 * that the chain's length can be a constant. `shift` is guest_memory_shift().
 */
static ALWAYS_INLINE void blk_build(const struct blk_requests *blk, unsigned slot,
                                    const struct io *io, bool is_flush, uint32_t bytes,
                                    uint64_t shift, struct chain *chain)
{
    struct blk_request *request = &blk->requests[slot];
    uint8_t *status = &blk->statuses[slot];
    bool is_read = io->kind == IO_READ;
    unsigned count = 0;

    chain->segments[count++] =
        (struct segment){(uintptr_t)&request->header + shift, sizeof(request->header), 0};
    if (!is_flush)
        chain->segments[count++] = (struct segment){(uintptr_t)io->buffer + shift, bytes,
                                                    is_read ? VRING_DESC_F_WRITE : 0};
    chain->segments[count++] = (struct segment){(uintptr_t)status + shift, 1, VRING_DESC_F_WRITE};
    chain->count = count;
    chain->table = request->table;
    chain->table_guest_address = (uintptr_t)request->table + shift;

    if (is_flush)
        request->header = (struct virtio_blk_outhdr){.type = VIRTIO_BLK_T_FLUSH};
    else
        request->header = (struct virtio_blk_outhdr){
            .type = is_read ? VIRTIO_BLK_T_IN : VIRTIO_BLK_T_OUT,
            .sector = io->offset / SECTOR_BYTES,
        };
    *status = BLK_STATUS_UNSET;
}

static inline int blk_check(const struct blk_requests *blk, unsigned slot, const struct io *io,
                            struct error *error)
{
    uint8_t status = load_relaxed(&blk->statuses[slot]);

    return likely(status == VIRTIO_BLK_S_OK) ? 0 : blk_explain_status(status, io, error);
}
