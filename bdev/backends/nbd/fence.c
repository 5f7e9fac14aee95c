#include "bdev/backends/nbd/fence.h"

#include "base/clock.h"

void fence_add(struct fence *fence, uint64_t offset, uint64_t length)
{
    if (fence->count == FENCE_RANGES) {
        fence->ranges[0] = (struct fence_range){0, UINT64_MAX};
        fence->count = 1;
    }
    fence->ranges[fence->count++] = (struct fence_range){offset, offset + length};
    fence->until_ns = UINT64_MAX;
}

void fence_count_down(struct fence *fence, uint32_t fence_ms)
{
    if (!fence->count)
        return;
    if (fence->until_ns == UINT64_MAX)
        fence->until_ns = clock_ns() + fence_ms * NS_PER_MS;
    if (clock_ns() >= fence->until_ns)
        fence->count = 0;
}

bool fence_holds(const struct fence *fence, const struct remote_io *io)
{
    for (unsigned i = 0; i < fence->count; i++)
        if (io->offset < fence->ranges[i].end && fence->ranges[i].start < io->offset + io->length)
            return true;
    return false;
}
