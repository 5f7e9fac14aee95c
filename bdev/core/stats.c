#include "bdev/core/stats.h"

#include <string.h>

#include "bdev/core/device.h"

struct collection {
    struct bdev_stats *part, *sum;
    unsigned reset;
};

static void add_part(struct bdev_stats *sum, const struct bdev_stats *part)
{
    for (int op = 0; op < BDEV_OPS; op++) {
        sum->op[op].ops += load_relaxed(&part->op[op].ops);
        sum->op[op].bytes += load_relaxed(&part->op[op].bytes);
        sum->op[op].latency_ticks += load_relaxed(&part->op[op].latency_ticks);
        sum->op[op].errors += load_relaxed(&part->op[op].errors);
    }
    sum->throttled_ops += load_relaxed(&part->throttled_ops);
    sum->throttled_ticks += load_relaxed(&part->throttled_ticks);
    histogram_merge(&sum->latency_ticks, &part->latency_ticks);
}

/* On the reactor that owns the part, so that nothing is counted between the sum and the reset. */
static void add_and_reset(void *argument)
{
    struct collection *collection = argument;
    struct bdev_stats *part = collection->part;

    add_part(collection->sum, part);
    for (int op = 0; op < BDEV_OPS; op++) {
        /* The thread that judges health reads these two meanwhile. */
        if (collection->reset & BDEV_STATS_ERRORS)
            store_relaxed(&part->op[op].errors, 0);
        if (collection->reset & BDEV_STATS_COUNTERS) {
            store_relaxed(&part->op[op].ops, 0);
            part->op[op].bytes = part->op[op].latency_ticks = 0;
        }
    }
    if (collection->reset & BDEV_STATS_COUNTERS)
        part->throttled_ops = part->throttled_ticks = 0;
    if (collection->reset & BDEV_STATS_HISTOGRAM)
        memset(&part->latency_ticks, 0, sizeof(part->latency_ticks));
}

void bdev_stats_collect(struct bdev *bdev, struct bdev_stats *sum, unsigned reset)
{
    memset(sum, 0, sizeof(*sum));
    for (unsigned i = 0; i < reactor_count; i++) {
        if (reset)
            reactor_call(reactors[i], add_and_reset,
                         &(struct collection){&bdev->stats[i], sum, reset});
        else
            add_part(sum, &bdev->stats[i]);
    }
}
