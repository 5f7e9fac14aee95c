#include "base/histogram.h"

#include <math.h>

uint64_t histogram_bucket_start(unsigned bucket)
{
    unsigned range = bucket >> HISTOGRAM_SHIFT;
    uint64_t step = bucket & (BIT(HISTOGRAM_SHIFT) - 1);

    return range ? (BIT(HISTOGRAM_SHIFT) + step) << (range - 1) : step;
}

void histogram_merge(struct histogram *sum, const struct histogram *part)
{
    for (unsigned i = 0; i < HISTOGRAM_BUCKETS; i++)
        sum->buckets[i] += load_relaxed(&part->buckets[i]);
}

uint64_t histogram_count(const struct histogram *histogram)
{
    uint64_t count = 0;

    for (unsigned i = 0; i < HISTOGRAM_BUCKETS; i++)
        count += histogram->buckets[i];
    return count;
}

uint64_t histogram_percentile(const struct histogram *histogram, double percent)
{
    uint64_t rank = MAX(1, ceil(histogram_count(histogram) * percent / 100));
    uint64_t seen = 0;

    for (unsigned i = 0; i < HISTOGRAM_BUCKETS; i++) {
        seen += histogram->buckets[i];
        if (seen >= rank)
            return (histogram_bucket_start(i) + histogram_bucket_start(i + 1)) / 2;
    }
    return 0;
}
