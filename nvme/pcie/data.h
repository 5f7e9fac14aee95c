/*
 * Describes a command's buffers to the drive, as PRP entries or an SGL. All of this runs on a
 * reactor.
 */
#pragma once

#include "nvme/core/request.h"

#define NVME_LIST_BYTES 2048 /* of PRP entries or SGL descriptors, for each command */
#define NVME_SEGMENTS_MAX (NVME_LIST_BYTES / sizeof(struct nvme_sgl))
#define NVME_TRANSFER_BYTES_MAX (NVME_LIST_BYTES / sizeof(uint64_t) * NVME_PAGE)
#define NVME_ALIGNMENT 4 /* of each segment's address and length */

/* NVME_LIST_BYTES that do not cross a page. */
struct nvme_list {
    void *memory;
    uint64_t address;
};

/* Sets the command's data pointer and flags. Fails as nvme_queue_submit() does. */
int nvme_data_describe(struct nvme_command *command, struct nvme_list list, const struct iovec *iov,
                       unsigned count, bool sgl);
