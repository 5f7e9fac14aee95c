/* Scatter lists. Any thread may use this. */
#pragma once

#include <sys/uio.h>

#include "base/util.h"

uint64_t iov_bytes(const struct iovec *iov, unsigned count);

/* These start `skip` bytes into the list, and return how many of `bytes` it had room for. */
size_t iov_gather(void *to, const struct iovec *iov, unsigned count, size_t skip, size_t bytes);
size_t iov_scatter(const struct iovec *iov, unsigned count, size_t skip, const void *from,
                   size_t bytes);
size_t iov_zero(const struct iovec *iov, unsigned count, size_t skip, size_t bytes);

/* These shorten a list in place. It holds at least `bytes`. */
static inline void iov_drop_front(struct iovec **iov, unsigned *count, size_t bytes)
{
    while (bytes && bytes >= (*iov)->iov_len) {
        bytes -= (*iov)->iov_len;
        ++*iov;
        --*count;
    }
    if (bytes) {
        (*iov)->iov_base = (char *)(*iov)->iov_base + bytes;
        (*iov)->iov_len -= bytes;
    }
}

static inline void iov_drop_back(struct iovec *iov, unsigned *count, size_t bytes)
{
    while (bytes && bytes >= iov[*count - 1].iov_len)
        bytes -= iov[--*count].iov_len;
    if (bytes)
        iov[*count - 1].iov_len -= bytes;
}
