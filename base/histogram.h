/*
 * A histogram of durations. One thread adds to it; any thread may merge it into its own.
 *
 * Values below 32 have a bucket each. Above that, each power of two is cut into 16 buckets, so a
 * bucket is at most 6% wide. The last bucket takes everything from about 2^40 up.
 */
#pragma once

#include "base/util.h"

#define HISTOGRAM_SHIFT 4
#define HISTOGRAM_RANGES 37
#define HISTOGRAM_BUCKETS (HISTOGRAM_RANGES << HISTOGRAM_SHIFT)

struct histogram {
    uint64_t buckets[HISTOGRAM_BUCKETS];
};

static inline unsigned histogram_bucket(uint64_t value)
{
    unsigned scale = 63 - __builtin_clzll(value | BIT(HISTOGRAM_SHIFT)) - HISTOGRAM_SHIFT;
    unsigned bucket = (scale << HISTOGRAM_SHIFT) + (value >> scale);

    return MIN(bucket, HISTOGRAM_BUCKETS - 1);
}

static inline void histogram_add(struct histogram *histogram, uint64_t value)
{
    uint64_t *bucket = &histogram->buckets[histogram_bucket(value)];

    counter_add(bucket, 1);
}

/* Returns the smallest value that falls in `bucket`. */
uint64_t histogram_bucket_start(unsigned bucket);
void histogram_merge(struct histogram *sum, const struct histogram *part);
uint64_t histogram_count(const struct histogram *histogram);
/*
 * Returns the middle of the bucket that holds the given percentile (0 to 100); 0 when it is empty.
 */
uint64_t histogram_percentile(const struct histogram *histogram, double percent);
