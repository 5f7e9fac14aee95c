/* The pages that were used last are used next, so that they stay in the CPU's cache. */
#include "bdev/backends/nvme/staging.h"

#include <string.h>

#include "base/dma.h"

bool staging_init(struct staging *staging)
{
    staging->first_free = 0;
    staging->free_count = STAGING_PAGES;
    for (unsigned i = 0; i < STAGING_PAGES; i++)
        staging->next[i] = i + 1;
    staging->pages = dma_alloc(STAGING_PAGES * NVME_PAGE);
    return staging->pages;
}

void staging_destroy(struct staging *staging)
{
    if (staging->pages)
        dma_free(staging->pages, STAGING_PAGES * NVME_PAGE);
}

bool staging_take(struct staging *staging, size_t bytes, struct staged *staged,
                  struct iovec iov[STAGING_COMMAND_PAGES])
{
    unsigned count = (bytes + NVME_PAGE - 1) / NVME_PAGE;

    ASSERT(count && count <= STAGING_COMMAND_PAGES);
    if (count > staging->free_count)
        return false;
    *staged = (struct staged){staging->first_free, .count = count};
    for (unsigned i = 0; i < count; i++) {
        staged->last = staging->first_free;
        staging->first_free = staging->next[staged->last];
        iov[i] = (struct iovec){staging->pages + staged->last * NVME_PAGE,
                                MIN(bytes - i * NVME_PAGE, NVME_PAGE)};
    }
    staging->free_count -= count;
    return true;
}

void staging_give_back(struct staging *staging, struct staged *staged)
{
    staging->next[staged->last] = staging->first_free;
    staging->first_free = staged->first;
    staging->free_count += staged->count;
    *staged = (struct staged){0};
}

void staging_copy(const struct staging *staging, struct staged staged, const struct iovec *buffers,
                  unsigned count, bool to_buffers)
{
    unsigned page = staged.first;
    size_t used = 0;

    for (; count--; buffers++)
        for (size_t done = 0, bytes; done < buffers->iov_len; done += bytes, used += bytes) {
            if (used == NVME_PAGE) {
                page = staging->next[page];
                used = 0;
            }
            char *ours = staging->pages + page * NVME_PAGE + used;
            char *theirs = (char *)buffers->iov_base + done;

            bytes = MIN(buffers->iov_len - done, NVME_PAGE - used);
            memcpy(to_buffers ? theirs : ours, to_buffers ? ours : theirs, bytes);
        }
}
