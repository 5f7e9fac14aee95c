/*
 * Counts what guests have read and written through one controller, whichever connection it came by.
 * Unlike a bdev's statistics, the counts cannot be reset, and have no backups or copies in them.
 */
#pragma once

#include "base/reactor.h"

/* Each array has reads first, and then writes. Only requests that succeeded count. */
struct traffic {
    uint64_t requests[2], bytes[2];
};

/* A controller has one of these for each reactor. */
struct meter {
    _Alignas(CACHE_LINE) struct traffic traffic;
};

/* It runs on a reactor. */
static inline void meter_count(struct meter *meters, bool is_write, uint64_t bytes)
{
    struct traffic *traffic = &meters[reactor_self->index].traffic;

    counter_add(&traffic->requests[is_write], 1);
    counter_add(&traffic->bytes[is_write], bytes);
}

/* Returns the sum over all reactors, which never falls. Any thread may call it. */
static inline struct traffic meter_read(const struct meter *meters)
{
    struct traffic sum = {0};

    for (unsigned i = 0; i < reactor_count; i++)
        for (int way = 0; way < 2; way++) {
            sum.requests[way] += load_relaxed(&meters[i].traffic.requests[way]);
            sum.bytes[way] += load_relaxed(&meters[i].traffic.bytes[way]);
        }
    return sum;
}
