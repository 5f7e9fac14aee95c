/*
 * A token bucket that all reactors share, with no lock and no refill.
 *
 * What it has earned is a function of the clock, so no fraction is ever lost. Its one variable
 * counts what has been spent. Tokens are handed out in order, ahead of time if need be, and the
 * taker is told when they may be used. Takers that each hold one reservation thus get turns.
 */
#pragma once

#include "base/util.h"

struct bucket {
    uint64_t per_second, burst;
    uint64_t per_tick; /* in units of 2^-48 */
    uint64_t epoch;
    int64_t depth;    /* the most that it saves up */
    uint64_t quantum; /* the least that is reserved at once */
    uint64_t spent CACHE_ALIGNED;
};

struct reservation {
    uint64_t tokens;
    uint64_t due; /* ticks */
};

/*
 * Returns a bucket that takes over what `old`, which may be NULL, has saved. The caller passes it
 * to free(). Reactors must not call it.
 */
struct bucket *bucket_new(uint64_t per_second, uint64_t burst, uint64_t min_quantum,
                          const struct bucket *old, uint64_t now);

/*
 * Reserves a quantum, or up to `wanted` tokens when they are there already. Any thread may call it.
 */
struct reservation bucket_reserve(struct bucket *bucket, uint64_t wanted, uint64_t now);
