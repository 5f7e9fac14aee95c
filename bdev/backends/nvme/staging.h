/*
 * Pages that a drive transfers to and from in the place of buffers that it cannot reach. Each
 * reactor has its own for each drive, so a drive that hangs keeps no other's. All of this runs on
 * that reactor.
 */
#pragma once

#include "nvme/pcie/queue.h"

#define STAGING_PAGES 1024
#define STAGING_COMMAND_PAGES (NVME_TRANSFER_BYTES_MAX / NVME_PAGE)

struct staging {
    char *pages;
    uint16_t first_free, free_count;
    uint16_t next[STAGING_PAGES]; /* in its command, or among the free ones */
};

/* One command's pages. It starts as all zeros, which is none. */
struct staged {
    uint16_t first, last, count;
};

/* These run off the reactors. Returns false when there is no memory. */
bool staging_init(struct staging *staging);
void staging_destroy(struct staging *staging);

/*
 * Describes `bytes` of pages in `iov`, one page to an entry. It returns false when too few are
 * free.
 */
bool staging_take(struct staging *staging, size_t bytes, struct staged *staged,
                  struct iovec iov[STAGING_COMMAND_PAGES]);
void staging_give_back(struct staging *staging, struct staged *staged);

/* Copies all of the buffers, which are as long as was taken. */
void staging_copy(const struct staging *staging, struct staged staged, const struct iovec *buffers,
                  unsigned count, bool to_buffers);
