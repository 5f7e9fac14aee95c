#include "perf/report.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/clock.h"

/* Above this many disks, the text names only the slowest and the fastest. */
#define MAX_DISK_ROWS 16

static const struct {
    const char *name;
    double percent;
} percentiles[] = {{"p50", 50}, {"p90", 90}, {"p99", 99}, {"p99.9", 99.9}, {"p99.99", 99.99}};

struct figures {
    uint64_t ios, bytes_read, bytes_written;
    double iops, mib_per_second;
    double mean_us, percentile_us[ARRAY_SIZE(percentiles)], max_us;
};

static double microseconds(double ticks)
{
    return ticks * 1e6 / clock_hz;
}

static struct figures figures_of(const struct run *run, const struct stats *stats)
{
    double per_second = run->seconds > 0 ? 1 / run->seconds : 0;
    struct figures figures = {
        .ios = stats_ios(stats),
        .bytes_read = stats->ios[IO_READ] * run->options->block_bytes,
        .bytes_written = stats->ios[IO_WRITE] * run->options->block_bytes,
        .max_us = microseconds(stats->latency_max_ticks),
    };

    figures.iops = figures.ios * per_second;
    figures.mib_per_second = (figures.bytes_read + figures.bytes_written) * per_second / MIB;
    if (figures.ios)
        figures.mean_us = microseconds(stats->latency_sum_ticks) / figures.ios;
    for (unsigned i = 0; i < ARRAY_SIZE(percentiles); i++) {
        uint64_t ticks = histogram_percentile(&stats->latency_ticks, percentiles[i].percent);
        /* The middle of the last bucket can lie above every value in it. */
        figures.percentile_us[i] = microseconds(MIN(ticks, stats->latency_max_ticks));
    }
    return figures;
}

static void sum_disks(const struct run *run, struct disk_result *total)
{
    *total = (struct disk_result){.event_idx = true, .inflight = true};
    for (const struct disk_result *disk = run->disks; disk < run->disks + run->disk_count; disk++) {
        stats_merge(&total->stats, &disk->stats);
        total->blocks_read_back += disk->blocks_read_back;
        total->event_idx &= disk->event_idx;
        total->inflight &= disk->inflight;
    }
}

static void print_settings(const struct run *run, const struct disk_result *total)
{
    const struct options *options = run->options;

    printf("workload    %s, %" PRIu64 " bytes, %g%% reads, %g%% flushes, depth %" PRIu64 "\n",
           options->sequential ? "sequential" : "random", options->block_bytes,
           options->read_percent, options->flush_percent, options->depth);
    if (options->command != COMMAND_VHOST)
        return;
    printf("rings       %u x %" PRIu64 " %s of %" PRIu64 ", %s, %s%s%s\n", run->disk_count,
           options->queues, options->packed ? "packed" : "split", options->ring_size,
           options->no_indirect ? "direct" : "indirect",
           options->interrupts ? "interrupts" : "polled", total->event_idx ? ", EVENT_IDX" : "",
           total->inflight ? ", in-flight record" : "");
    printf("signals     %" PRIu64 " kicks, %" PRIu64 " interrupts\n", total->stats.kicks,
           total->stats.interrupts);
}

static void print_disk_row(const struct run *run, const char *label, const struct disk_result *disk)
{
    struct figures figures = figures_of(run, &disk->stats);

    printf("%-7s %12.0f %11.1f %10.2f %10.2f  %s\n", label, figures.iops, figures.mib_per_second,
           figures.mean_us, figures.max_us, disk->name);
}

static void print_disk_rows(const struct run *run)
{
    const struct disk_result *slowest = run->disks, *fastest = run->disks;

    printf("\n%20s %11s %10s %10s  %s\n", "IOPS", "MiB/s", "mean us", "max us", "disk");
    for (const struct disk_result *disk = run->disks; disk < run->disks + run->disk_count; disk++) {
        if (run->disk_count <= MAX_DISK_ROWS)
            print_disk_row(run, "", disk);
        if (stats_ios(&disk->stats) < stats_ios(&slowest->stats))
            slowest = disk;
        if (stats_ios(&disk->stats) > stats_ios(&fastest->stats))
            fastest = disk;
    }
    if (run->disk_count > MAX_DISK_ROWS) {
        print_disk_row(run, "slowest", slowest);
        print_disk_row(run, "fastest", fastest);
    }
}

void report_text(const struct run *run)
{
    struct disk_result total;

    sum_disks(run, &total);
    struct figures figures = figures_of(run, &total.stats);
    const uint64_t *ios = total.stats.ios;
    print_settings(run, &total);
    printf("requests    %" PRIu64 " reads, %" PRIu64 " writes, %" PRIu64 " flushes in %.3f s%s\n",
           ios[IO_READ], ios[IO_WRITE], ios[IO_FLUSH], run->seconds,
           run->interrupted ? " (interrupted)" : "");
    printf("rate        %.0f IOPS, %.1f MiB/s\n", figures.iops, figures.mib_per_second);
    printf("latency us  mean %.2f", figures.mean_us);
    for (unsigned i = 0; i < ARRAY_SIZE(percentiles); i++)
        printf(", %s %.2f", percentiles[i].name, figures.percentile_us[i]);
    printf(", max %.2f\n", figures.max_us);
    if (run->options->verify)
        printf("verified    every read, and %" PRIu64 " written blocks at the end\n",
               total.blocks_read_back);
    if (run->disk_count > 1)
        print_disk_rows(run);
}

static const char *json_bool(bool value)
{
    return value ? "true" : "false";
}

static void print_json_string(const char *text)
{
    putchar('"');
    for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
        if (*c < ' ' || *c == '"' || *c == '\\')
            printf("\\u%04x", *c);
        else
            putchar(*c);
    }
    putchar('"');
}

static void print_json_settings(const struct options *options)
{
    printf("\"depth\": %" PRIu64 ", \"block_size\": %" PRIu64 ", \"read_percent\": %g, "
           "\"flush_percent\": %g, \"sequential\": %s, \"verify\": %s, \"seed\": %" PRIu64,
           options->depth, options->block_bytes, options->read_percent, options->flush_percent,
           json_bool(options->sequential), json_bool(options->verify), options->seed);
    if (options->command == COMMAND_VHOST)
        printf(", \"queues\": %" PRIu64 ", \"ring_size\": %" PRIu64 ", \"packed\": %s, "
               "\"indirect\": %s, \"polled\": %s",
               options->queues, options->ring_size, json_bool(options->packed),
               json_bool(!options->no_indirect), json_bool(!options->interrupts));
}

static void print_json_result(const struct run *run, const struct disk_result *disk)
{
    const struct stats *stats = &disk->stats;
    struct figures figures = figures_of(run, stats);

    printf("\"ios\": %" PRIu64 ", \"reads\": %" PRIu64 ", \"writes\": %" PRIu64
           ", \"flushes\": %" PRIu64 ", \"bytes_read\": %" PRIu64 ", \"bytes_written\": %" PRIu64
           ", \"blocks_read_back\": %" PRIu64 ", \"iops\": %.1f, \"mib_per_second\": %.3f",
           figures.ios, stats->ios[IO_READ], stats->ios[IO_WRITE], stats->ios[IO_FLUSH],
           figures.bytes_read, figures.bytes_written, disk->blocks_read_back, figures.iops,
           figures.mib_per_second);
    if (run->options->command == COMMAND_VHOST)
        printf(", \"kicks\": %" PRIu64 ", \"interrupts\": %" PRIu64
               ", \"event_idx\": %s, \"inflight\": %s",
               stats->kicks, stats->interrupts, json_bool(disk->event_idx),
               json_bool(disk->inflight));
    printf(", \"latency_us\": {\"mean\": %.3f", figures.mean_us);
    for (unsigned i = 0; i < ARRAY_SIZE(percentiles); i++)
        printf(", \"%s\": %.3f", percentiles[i].name, figures.percentile_us[i]);
    printf(", \"max\": %.3f}", figures.max_us);
}

static void print_json_histogram(const struct histogram *histogram)
{
    const char *separator = "";

    for (unsigned bucket = 0; bucket < HISTOGRAM_BUCKETS; bucket++) {
        if (!histogram->buckets[bucket])
            continue;
        printf("%s[%.4f, %" PRIu64 "]", separator, microseconds(histogram_bucket_start(bucket)),
               histogram->buckets[bucket]);
        separator = ", ";
    }
}

void report_json(const struct run *run)
{
    struct disk_result total;

    sum_disks(run, &total);
    printf("{\n  \"command\": \"%s\",\n  \"settings\": {", run->options->command_name);
    print_json_settings(run->options);
    printf("},\n  \"seconds\": %.6f,\n  \"cpu_seconds\": %.6f,\n  \"interrupted\": %s,\n",
           run->seconds, run->cpu_seconds, json_bool(run->interrupted));
    printf("  \"warmup_ios\": %" PRIu64 ",\n", run->warmup_ios);
    if (run->options->watched_pid)
        printf("  \"watched_cpu_seconds\": %.6f,\n", run->watched_cpu_seconds);
    printf("  \"total\": {");
    print_json_result(run, &total);
    printf("},\n  \"latency_histogram_us\": [");
    print_json_histogram(&total.stats.latency_ticks);
    printf("],\n  \"disks\": [\n");
    for (unsigned i = 0; i < run->disk_count; i++) {
        printf("    {\"name\": ");
        print_json_string(run->disks[i].name);
        printf(", ");
        print_json_result(run, &run->disks[i]);
        printf("}%s\n", i + 1 < run->disk_count ? "," : "");
    }
    printf("  ]\n}\n");
}
