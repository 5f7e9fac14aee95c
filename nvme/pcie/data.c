#include "nvme/pcie/data.h"

#include "base/dma.h"

#define PRP_ENTRIES_MAX (NVME_LIST_BYTES / sizeof(uint64_t))
/* A descriptor is twice the size of a PRP entry, and drives take longer over one. */
#define SGL_MEAN_BYTES_MIN (32 * KIB)

static int describe_as_prps(struct nvme_command *command, struct nvme_list list,
                            const struct iovec *iov, unsigned count)
{
    uint64_t *entries = list.memory, first = 0, end = 0;
    unsigned listed = 0;

    for (; count--; iov++) {
        if (!iov->iov_len)
            continue;
        uint64_t page = dma_address(iov->iov_base, iov->iov_len);
        if (!page)
            return -EFAULT;
        if (first && (end | page) % NVME_PAGE)
            return -EINVAL;
        end = page + iov->iov_len;
        if (!first) {
            first = page;
            page = align_down(page, NVME_PAGE) + NVME_PAGE;
        }
        for (; page < end; page += NVME_PAGE) {
            if (listed == PRP_ENTRIES_MAX)
                return -EINVAL;
            entries[listed++] = page;
        }
    }
    command->data.prp[0] = first;
    command->data.prp[1] = listed > 1 ? list.address : listed ? entries[0] : 0;
    return 0;
}

static int describe_as_sgl(struct nvme_command *command, struct nvme_list list,
                           const struct iovec *iov, unsigned count)
{
    struct nvme_sgl *descriptors = list.memory;
    unsigned listed = 0;

    for (; count--; iov++) {
        if (!iov->iov_len)
            continue;
        uint64_t address = dma_address(iov->iov_base, iov->iov_len);
        if (!address)
            return -EFAULT;
        if (listed == NVME_SEGMENTS_MAX)
            return -EINVAL;
        descriptors[listed++] = (struct nvme_sgl){address, iov->iov_len, .type = NVME_SGL_DATA};
    }
    command->flags = NVME_FLAG_SGL;
    command->data.sgl = listed == 1 ? descriptors[0]
                                    : (struct nvme_sgl){list.address, listed * sizeof(*descriptors),
                                                        .type = NVME_SGL_LAST_SEGMENT};
    return 0;
}

int nvme_data_describe(struct nvme_command *command, struct nvme_list list, const struct iovec *iov,
                       unsigned count, bool sgl)
{
    uint64_t bytes = 0, edges = 0;

    for (unsigned i = 0; i < count; i++) {
        bytes += iov[i].iov_len;
        edges |= (uintptr_t)iov[i].iov_base | iov[i].iov_len;
    }
    if (!bytes || bytes > NVME_TRANSFER_BYTES_MAX || edges % NVME_ALIGNMENT)
        return -EINVAL;
    if (!sgl || bytes < count * SGL_MEAN_BYTES_MIN) {
        int rc = describe_as_prps(command, list, iov, count);

        if (!sgl || rc != -EINVAL)
            return rc;
    }
    return describe_as_sgl(command, list, iov, count);
}
