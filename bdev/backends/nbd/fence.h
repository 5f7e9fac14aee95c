/*
 * Keeps a stale write from landing after a newer one. It is for a disk's worker only.
 *
 * A write that was in flight on a lost connection may still be carried out, and NBD has no way to
 * ask. Sending it again is harmless, since both have the same data. A newer write to its range is
 * not. So such ranges are fenced: newer writes to them wait until every retry has been answered,
 * which shows that the server's storage works there, and for `fence_ms` more.
 */
#pragma once

#include "bdev/core/remote.h"

#define FENCE_RANGES 512

/* It starts as all zeros. */
struct fence {
    uint64_t until_ns; /* UINT64_MAX until fence_count_down() */
    unsigned count;
    struct fence_range {
        uint64_t start, end;
    } ranges[FENCE_RANGES];
};

void fence_add(struct fence *fence, uint64_t offset, uint64_t length);
/*
 * Starts the last `fence_ms`, once there is a connection and no retry is left. Later calls do
 * nothing.
 */
void fence_count_down(struct fence *fence, uint32_t fence_ms);
bool fence_holds(const struct fence *fence, const struct remote_io *io);
