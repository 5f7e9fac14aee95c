#include "perf/stats.h"

void stats_merge(struct stats *sum, const struct stats *part)
{
    for (unsigned kind = 0; kind < IO_KINDS; kind++)
        sum->ios[kind] += load_relaxed(&part->ios[kind]);
    sum->latency_sum_ticks += load_relaxed(&part->latency_sum_ticks);
    sum->latency_max_ticks = MAX(sum->latency_max_ticks, load_relaxed(&part->latency_max_ticks));
    sum->kicks += load_relaxed(&part->kicks);
    sum->interrupts += load_relaxed(&part->interrupts);
    histogram_merge(&sum->latency_ticks, &part->latency_ticks);
}

uint64_t stats_ios(const struct stats *stats)
{
    uint64_t ios = 0;

    for (unsigned kind = 0; kind < IO_KINDS; kind++)
        ios += load_relaxed(&stats->ios[kind]);
    return ios;
}
