/* virtio-scsi (virtio 1.2, section 5.6): the format of a request, and of its answer. */
#pragma once

#include <endian.h>
#include <linux/virtio_ring.h>
#include <linux/virtio_scsi.h>
#include <string.h>

#include "perf/chain.h"
#include "perf/workload.h"

#define SCSI_FIRST_REQUEST_QUEUE 2 /* after the control and event queues */
#define SCSI_PROBE_BYTES 256
#define SCSI_CHECK_CONDITION 0x02
/* No device sends this, so a completion that wrote no response is found out. */
#define SCSI_RESPONSE_UNSET 0xff

/* In guest memory. The status shares a cache line with the table. */
struct scsi_request {
    struct descriptor table[CHAIN_MAX_SEGMENTS];
    struct virtio_scsi_cmd_resp response;
    struct virtio_scsi_cmd_req header CACHE_ALIGNED;
};

/* The requests of one queue, by slot. */
struct scsi_requests {
    struct scsi_request *requests;
    uint8_t address[8];
    unsigned sector_shift;
};

/* Returns the sense key, the code and its qualifier, from either format. */
uint32_t scsi_sense_of(const struct virtio_scsi_cmd_resp *response);
/* These two fill `error` with why the command failed. */
int scsi_explain_command(const struct virtio_scsi_cmd_resp *response, const char *what,
                         struct error *error);
COLD int scsi_explain(const struct virtio_scsi_cmd_resp *response, const struct io *io,
                      struct error *error);

/* After the requests comes room for the data of a probe. */
static inline size_t scsi_requests_bytes(unsigned slots)
{
    return slots * sizeof(struct scsi_request) + SCSI_PROBE_BYTES;
}

static inline struct scsi_requests scsi_requests_at(void *memory, const struct options *options)
{
    return (struct scsi_requests){memory, {1, options->scsi_target, 0x40, options->scsi_lun}};
}

static inline void scsi_prefetch(const struct scsi_requests *scsi, unsigned slot)
{
    prefetch_write(&scsi->requests[slot]);
    prefetch_write(&scsi->requests[slot].header);
}

/* Sets up all of a request but its CDB. With no `data`, the chain has two segments. */
static ALWAYS_INLINE void scsi_frame(const struct scsi_requests *scsi, unsigned slot,
                                     const struct segment *data, uint64_t shift,
                                     struct chain *chain)
{
    struct scsi_request *request = &scsi->requests[slot];
    struct segment response = {(uintptr_t)&request->response + shift, sizeof(request->response),
                               VRING_DESC_F_WRITE};

    chain->segments[0] =
        (struct segment){(uintptr_t)&request->header + shift, sizeof(request->header), 0};
    chain->segments[1] = !data || data->flags ? response : *data;
    if (data)
        chain->segments[2] = data->flags ? *data : response;
    chain->count = data ? 3 : 2;
    chain->table = request->table;
    chain->table_guest_address = (uintptr_t)request->table + shift;

    memcpy(request->header.lun, scsi->address, sizeof(scsi->address));
    request->header.tag = (uintptr_t)request;
    request->response.response = SCSI_RESPONSE_UNSET;
}

/* As blk_build(). Like Linux, it uses the 10-byte commands where they reach. */
static ALWAYS_INLINE void scsi_build(const struct scsi_requests *scsi, unsigned slot,
                                     const struct io *io, bool is_flush, uint32_t bytes,
                                     uint64_t shift, struct chain *chain)
{
    bool is_read = io->kind == IO_READ;
    struct segment data = {(uintptr_t)io->buffer + shift, bytes, is_read ? VRING_DESC_F_WRITE : 0};
    uint64_t lba = io->offset >> scsi->sector_shift, blocks = bytes >> scsi->sector_shift;
    uint64_t opcode = is_read ? 0x28 : 0x2a, high, low;

    if (is_flush) {
        high = 0x35ULL << 56;
        low = 0;
    } else if (likely(lba <= UINT32_MAX && blocks <= UINT16_MAX)) {
        high = opcode << 56 | lba << 16 | blocks >> 8;
        low = blocks << 56;
    } else {
        high = (opcode + 0x60) << 56 | lba >> 16;
        low = lba << 48 | blocks << 16;
    }
    memcpy(scsi->requests[slot].header.cdb, (uint64_t[]){htobe64(high), htobe64(low)}, 16);
    scsi_frame(scsi, slot, is_flush ? NULL : &data, shift, chain);
}

static inline int scsi_check(const struct scsi_requests *scsi, unsigned slot, const struct io *io,
                             struct error *error)
{
    const struct virtio_scsi_cmd_resp *response = &scsi->requests[slot].response;

    compiler_barrier();
    if (likely(!(response->response | response->status | response->resid)))
        return 0;
    return scsi_explain(response, io, error);
}
