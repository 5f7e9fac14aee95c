#include "perf/report.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>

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

/* JSON has only Unicode, and a path can be any bytes. */
static json_t *name_to_json(const char *name)
{
    json_t *text = json_string(name);

    if (text)
        return text;

    char *ascii = must_strdup(name);
    for (char *c = ascii; *c; c++)
        if (*c & 0x80)
            *c = '?';
    text = json_string(ascii);
    free(ascii);
    return text;
}

static json_t *settings_to_json(const struct options *options)
{
    json_t *settings =
        json_pack("{sI sI sf sf sb sb sI}", "depth", (json_int_t)options->depth, "block_size",
                  (json_int_t)options->block_bytes, "read_percent", options->read_percent,
                  "flush_percent", options->flush_percent, "sequential", options->sequential,
                  "verify", options->verify, "seed", (json_int_t)options->seed);

    if (options->command == COMMAND_VHOST)
        json_object_update_new(settings,
                               json_pack("{sI sI sb sb sb}", "queues", (json_int_t)options->queues,
                                         "ring_size", (json_int_t)options->ring_size, "packed",
                                         options->packed, "indirect", !options->no_indirect,
                                         "polled", !options->interrupts));
    return settings;
}

/* Adds a disk's figures to `result`, and returns that. */
static json_t *with_figures(json_t *result, const struct run *run, const struct disk_result *disk)
{
    const struct stats *stats = &disk->stats;
    struct figures figures = figures_of(run, stats);
    json_t *latency = json_pack("{sf}", "mean", figures.mean_us);

    json_object_update_new(result,
                           json_pack("{sI sI sI sI sI sI sI sf sf}", "ios", (json_int_t)figures.ios,
                                     "reads", (json_int_t)stats->ios[IO_READ], "writes",
                                     (json_int_t)stats->ios[IO_WRITE], "flushes",
                                     (json_int_t)stats->ios[IO_FLUSH], "bytes_read",
                                     (json_int_t)figures.bytes_read, "bytes_written",
                                     (json_int_t)figures.bytes_written, "blocks_read_back",
                                     (json_int_t)disk->blocks_read_back, "iops", figures.iops,
                                     "mib_per_second", figures.mib_per_second));
    if (run->options->command == COMMAND_VHOST)
        json_object_update_new(result,
                               json_pack("{sI sI sb sb}", "kicks", (json_int_t)stats->kicks,
                                         "interrupts", (json_int_t)stats->interrupts, "event_idx",
                                         disk->event_idx, "inflight", disk->inflight));
    for (unsigned i = 0; i < ARRAY_SIZE(percentiles); i++)
        json_object_set_new(latency, percentiles[i].name, json_real(figures.percentile_us[i]));
    json_object_set_new(latency, "max", json_real(figures.max_us));
    json_object_set_new(result, "latency_us", latency);
    return result;
}

static json_t *histogram_to_json(const struct histogram *histogram)
{
    json_t *list = json_array();

    for (unsigned bucket = 0; bucket < HISTOGRAM_BUCKETS; bucket++)
        if (histogram->buckets[bucket])
            json_array_append_new(list,
                                  json_pack("[f I]", microseconds(histogram_bucket_start(bucket)),
                                            (json_int_t)histogram->buckets[bucket]));
    return list;
}

void report_json(const struct run *run)
{
    json_t *disks = json_array();
    struct disk_result total;

    sum_disks(run, &total);
    for (const struct disk_result *disk = run->disks; disk < run->disks + run->disk_count; disk++)
        json_array_append_new(
            disks, with_figures(json_pack("{so}", "name", name_to_json(disk->name)), run, disk));

    json_t *report =
        json_pack("{ss so sf sf sb sI so* so so so}", "command", run->options->command_name,
                  "settings", settings_to_json(run->options), "seconds", run->seconds,
                  "cpu_seconds", run->cpu_seconds, "interrupted", run->interrupted, "warmup_ios",
                  (json_int_t)run->warmup_ios, "watched_cpu_seconds",
                  run->options->watched_pid ? json_real(run->watched_cpu_seconds) : NULL, "total",
                  with_figures(json_object(), run, &total), "latency_histogram_us",
                  histogram_to_json(&total.stats.latency_ticks), "disks", disks);
    ASSERT(report);
    json_dumpf(report, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(10));
    putchar('\n');
    json_decref(report);
}
