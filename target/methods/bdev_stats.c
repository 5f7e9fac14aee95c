/* Methods for counters and histograms. */
#include <stdio.h>
#include <string.h>

#include "base/base64.h"
#include "base/clock.h"
#include "target/methods/kinds.h"
#include "target/spdk/queue_depth.h"

/** @section Statistics and health (rpc.md#statistics) */

/* The first three rows are SPDK's names. */
static const struct {
    enum bdev_op op;
    const char *bytes, *ops, *latency;
} fields[] = {
    {BDEV_READ, "bytes_read", "num_read_ops", "read_latency_ticks"},
    {BDEV_WRITE, "bytes_written", "num_write_ops", "write_latency_ticks"},
    {BDEV_DISCARD, "bytes_unmapped", "num_unmap_ops", "unmap_latency_ticks"},
    {BDEV_WRITE_ZEROES, "bytes_zeroed", "num_write_zeroes_ops", "write_zeroes_latency_ticks"},
    {BDEV_FLUSH, NULL, "num_flush_ops", "flush_latency_ticks"},
};

static json_t *json_count(uint64_t count)
{
    return json_integer(count & INT64_MAX);
}

static json_t *counters_of(struct bdev *bdev, unsigned reset)
{
    json_t *entry = json_pack("{ss}", "name", bdev->name), *errors = json_object();
    struct bdev_stats stats;

    bdev_stats_collect(bdev, &stats, reset);
    for (size_t i = 0; i < ARRAY_SIZE(fields); i++) {
        const struct bdev_counters *counters = &stats.op[fields[i].op];

        if (fields[i].bytes)
            json_object_set_new(entry, fields[i].bytes, json_count(counters->bytes));
        json_object_set_new(entry, fields[i].ops, json_count(counters->ops));
        json_object_set_new(entry, fields[i].latency, json_count(counters->latency_ticks));
        if (counters->errors)
            json_object_set_new(errors, bdev_op_name(fields[i].op), json_count(counters->errors));
    }
    json_object_set_new(entry, "num_throttled_ops", json_count(stats.throttled_ops));
    json_object_set_new(entry, "throttled_ticks", json_count(stats.throttled_ticks));
    json_object_set_new(entry, "io_error", errors);
    queue_depth_describe(bdev, entry);
    return entry;
}

static int parse_reset(const char *param, const char *mode, struct error *error)
{
    if (strcmp(mode, "all") == 0)
        return BDEV_STATS_ALL;
    if (strcmp(mode, "error") == 0)
        return BDEV_STATS_ERRORS;
    if (strcmp(mode, "none") == 0 || strcmp(mode, "maxmin") == 0) /* no extremes are kept */
        return 0;
    return fail(error, -EINVAL, "'%s' must be all, error, maxmin or none", param);
}

/* Of all bdevs when `names` is empty. Resets nothing unless every name is good. */
static json_t *list_counters(json_t *names, unsigned reset, struct error *error)
{
    struct bdev *bdev;
    json_t *name;
    size_t index;

    if ((names && !json_is_array(names)) || json_array_size(names) > BDEVS_MAX)
        return rpc_true_unless(fail(error, -EINVAL, "'names' must be a list of bdevs' names"));
    json_array_foreach (names, index, name) {
        if (!json_is_string(name))
            return rpc_true_unless(fail(error, -EINVAL, "'names' must be a list of strings"));
        if (!bdev_find(json_string_value(name), error))
            return NULL;
    }

    json_t *list = json_array();
    json_array_foreach (names, index, name)
        json_array_append_new(list, counters_of(bdev_find(json_string_value(name), NULL), reset));
    if (json_array_size(names) == 0)
        bdev_foreach (bdev)
            if (!bdev->is_cover)
                json_array_append_new(list, counters_of(bdev, reset));
    return list;
}

static json_t *list_counters_of_one(const char *name, unsigned reset, struct error *error)
{
    struct bdev *bdev = bdev_find(name, error);

    return bdev ? json_pack("[o]", counters_of(bdev, reset)) : NULL;
}

/**
 * Return the counters of all bdevs, or of those named.
 *
 * @param name: One bdev
 * @param names (list of strings): Several, in place of `name`
 * @param reset_mode: What to zero afterwards: `none` (the default), `all` or `error`
 * @returns IoStat: tick_rate, ticks, bdevs
 * @python name
 */
RPC_METHOD(bdev_get_iostat)
{
    const char *name = NULL, *mode = "none";
    json_t *names = NULL;
    int reset;

    if (!rpc_parse(params, error, OPTIONAL("name", &name), OPTIONAL("names", &names),
                   OPTIONAL("reset_mode", &mode), ONLY_OFF("per_channel")) ||
        (reset = parse_reset("reset_mode", mode, error)) < 0)
        return NULL;
    if (name && names)
        return rpc_true_unless(fail(error, -EINVAL, "give 'name' or 'names', not both"));

    json_t *list =
        name ? list_counters_of_one(name, reset, error) : list_counters(names, reset, error);
    return list ? json_pack("{sI so so}", "tick_rate", (json_int_t)clock_hz, "ticks",
                            json_count(clock_ticks()), "bdevs", list)
                : NULL;
}

/**
 * Zero the counters of all bdevs, or of one.
 *
 * @param mode: `all` (the default) or `error`
 * @python name
 */
RPC_METHOD_THAT(RPC_LOOKS, bdev_reset_iostat)
{
    const char *name = NULL, *mode = "all";
    int reset;

    if (!rpc_parse(params, error, OPTIONAL("name", &name), OPTIONAL("mode", &mode)) ||
        (reset = parse_reset("mode", mode, error)) < 0)
        return NULL;

    json_t *list =
        name ? list_counters_of_one(name, reset, error) : list_counters(NULL, reset, error);
    if (!list)
        return NULL;
    json_decref(list);
    return json_true();
}

/**
 * Clear a bdev's histogram, so as to measure from now on. The histogram is always on.
 *
 * @python name, enable=True
 */
RPC_METHOD_THAT(RPC_LOOKS, bdev_enable_histogram)
{
    struct bdev_stats stats;
    struct bdev *bdev;
    const char *name;
    bool enable;

    if (!rpc_parse(params, error, REQUIRED("name", &name), REQUIRED("enable", &enable),
                   ONLY_OFF("opc"), ONLY_OFF("granularity"), ONLY_OFF("min_nsec"),
                   ONLY_OFF("max_nsec")) ||
        !(bdev = bdev_find(name, error)))
        return NULL;
    bdev_stats_collect(bdev, &stats, BDEV_STATS_HISTOGRAM);
    return json_true();
}

static json_t *to_base64(const struct histogram *histogram)
{
    char text[howmany(sizeof(histogram->buckets), 3) * 4];

    base64_encode(histogram->buckets, sizeof(histogram->buckets), text);
    return json_stringn(text, sizeof(text));
}

/**
 * Return a bdev's recorded latencies.
 *
 * @returns Histogram: SPDK's histogram, and count, percentiles_us
 */
RPC_METHOD(bdev_get_histogram)
{
    static const double percents[] = {50, 90, 99, 99.9, 99.99};
    struct bdev_stats stats;
    struct bdev *bdev;
    const char *name;

    if (!rpc_parse(params, error, REQUIRED("name", &name)) || !(bdev = bdev_find(name, error)))
        return NULL;
    bdev_stats_collect(bdev, &stats, 0);

    json_t *percentiles = json_object();
    for (size_t i = 0; i < ARRAY_SIZE(percents); i++) {
        uint64_t ns = ticks_to_ns(histogram_percentile(&stats.latency_ticks, percents[i]));
        char key[16];

        snprintf(key, sizeof(key), "p%g", percents[i]);
        json_object_set_new(percentiles, key, json_real((double)ns / NS_PER_US));
    }
    return json_pack("{so si si si si sI so so}", "histogram", to_base64(&stats.latency_ticks),
                     "granularity", HISTOGRAM_SHIFT, "bucket_shift", HISTOGRAM_SHIFT, "min_range",
                     0, "max_range", HISTOGRAM_RANGES, "tsc_rate", (json_int_t)clock_hz, "count",
                     json_count(histogram_count(&stats.latency_ticks)), "percentiles_us",
                     percentiles);
}
