/* What was measured on one disk. One thread counts; any thread may merge it into its own. */
#pragma once

#include "base/histogram.h"
#include "perf/io.h"

struct stats {
    uint64_t ios[IO_KINDS];
    uint64_t latency_sum_ticks, latency_max_ticks;
    uint64_t kicks, interrupts;
    struct histogram latency_ticks;
};

static inline void stats_count(struct stats *stats, const struct io *io, uint64_t now)
{
    uint64_t latency = now - io->start_ticks;

    counter_add(&stats->ios[io->kind], 1);
    counter_add(&stats->latency_sum_ticks, latency);
    if (unlikely(latency > stats->latency_max_ticks))
        store_relaxed(&stats->latency_max_ticks, latency);
    histogram_add(&stats->latency_ticks, latency);
}

void stats_merge(struct stats *sum, const struct stats *part);
uint64_t stats_ios(const struct stats *stats);
