/* A bdev's counters and latency histogram. Each reactor counts in a copy of its own. */
#pragma once

#include "base/histogram.h"
#include "bdev/core/request.h"

/* Requests that failed count in `errors` alone. */
struct bdev_counters {
    uint64_t ops, bytes, latency_ticks, errors;
};

struct bdev_stats {
    struct bdev_counters op[BDEV_OPS];
    uint64_t throttled_ops, throttled_ticks; /* that waited for a rate limit; their waits, summed */

    struct gate *gate; /* NULL unless the bdev has had a rate limit */

    /* For bdev/core/health.c. */
    uint64_t last_error_ticks;
    int last_error;                           /* errno * BDEV_OPS + the operation */
    uint64_t survey, in_flight, oldest_ticks; /* the last survey that found any, and what it did */

    struct histogram latency_ticks;
} CACHE_ALIGNED;

struct bdev_latency {
    uint64_t ticks;
    size_t bucket; /* of a histogram */
};

/* On the reactor that owns `stats`. */
static inline void bdev_stats_count(struct bdev_stats *stats, const struct bdev_io *io,
                                    const struct bdev_latency *latency)
{
    struct bdev_counters *counters = &stats->op[io->op];
    uint64_t length = io->length;

    if (unlikely(io->status)) {
        counter_add(&counters->errors, 1);
        /* Those are the submitter's doing, and say nothing of the storage. */
        if (io->status != -ERANGE && io->status != -ECANCELED) {
            store_relaxed(&stats->last_error, -io->status * BDEV_OPS + io->op);
            store_release(&stats->last_error_ticks, reactor_self->now);
        }
        return;
    }
    counter_add(&counters->ops, 1);
    counter_add(&counters->bytes, length);
    counter_add(&counters->latency_ticks, latency->ticks);
    counter_add(&stats->latency_ticks.buckets[latency->bucket], 1);
}

enum bdev_stats_part {
    BDEV_STATS_COUNTERS = 1,
    BDEV_STATS_ERRORS = 2,
    BDEV_STATS_HISTOGRAM = 4,
    BDEV_STATS_ALL = 7,
};

/*
 * Sums all copies, and clears the parts in `reset` with no request missed. It runs off the
 * reactors.
 */
void bdev_stats_collect(struct bdev *bdev, struct bdev_stats *sum, unsigned reset);
