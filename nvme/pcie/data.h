/* Describes a command's buffers to the drive, as PRP entries or an SGL. On a reactor. */
#pragma once

#include "nvme/pcie/queue.h"

/* NVME_LIST_BYTES that do not cross a page. */
struct nvme_list {
    void *memory;
    uint64_t address;
};

/* Sets the command's data pointer and flags. Fails as nvme_queue_submit() does. */
int nvme_data_describe(struct nvme_command *command, struct nvme_list list, const struct iovec *iov,
                       unsigned count, bool sgl);
