#include "base/iov.h"

#include <string.h>

enum direction {
    GATHER,
    SCATTER,
    ZERO,
};

static ALWAYS_INLINE size_t copy(enum direction direction, const struct iovec *iov, unsigned count,
                                 size_t skip, char *flat, size_t bytes)
{
    size_t done = 0;

    for (unsigned i = 0; i < count && done < bytes; i++) {
        if (skip >= iov[i].iov_len) {
            skip -= iov[i].iov_len;
            continue;
        }
        char *piece = (char *)iov[i].iov_base + skip;
        size_t length = MIN(iov[i].iov_len - skip, bytes - done);

        if (direction == GATHER)
            memcpy(flat + done, piece, length);
        else if (direction == SCATTER)
            memcpy(piece, flat + done, length);
        else
            memset(piece, 0, length);
        done += length;
        skip = 0;
    }
    return done;
}

uint64_t iov_bytes(const struct iovec *iov, unsigned count)
{
    uint64_t bytes = 0;

    for (unsigned i = 0; i < count; i++)
        bytes += iov[i].iov_len;
    return bytes;
}

size_t iov_gather(void *to, const struct iovec *iov, unsigned count, size_t skip, size_t bytes)
{
    return copy(GATHER, iov, count, skip, to, bytes);
}

size_t iov_scatter(const struct iovec *iov, unsigned count, size_t skip, const void *from,
                   size_t bytes)
{
    return copy(SCATTER, iov, count, skip, (char *)from, bytes);
}

size_t iov_zero(const struct iovec *iov, unsigned count, size_t skip, size_t bytes)
{
    return copy(ZERO, iov, count, skip, NULL, bytes);
}
