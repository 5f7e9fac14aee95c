/* An I/O command as its submitter states it, whatever transport carries it. */
#pragma once

#include <sys/uio.h>

#include "nvme/core/spec.h"

struct nvme_request {
    uint8_t opcode; /* enum nvme_io_opcode; Dataset Management deallocates */
    uint32_t nsid;
    uint32_t flags; /* NVME_FUA, NVME_ZEROES_UNMAP */
    uint32_t blocks;
    uint64_t first_block;
    /* Read and write. Without SGLs, segments may meet only at the edges of pages. */
    const struct iovec *iov;
    unsigned iov_count;
};

/* Fills in dwords 10 to 12 of a request's command. */
static inline void nvme_request_encode(const struct nvme_request *request, uint32_t dwords[3])
{
    bool ranged = request->opcode != NVME_FLUSH && request->opcode != NVME_MANAGE_DATASET;

    dwords[0] = ranged ? request->first_block : 0;
    dwords[1] = ranged                          ? request->first_block >> 32
                : request->opcode == NVME_FLUSH ? 0
                                                : NVME_DEALLOCATE;
    dwords[2] = ranged ? request->flags | (request->blocks - 1) : 0;
}
