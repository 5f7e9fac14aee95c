/*
 * One run of any command: its course in time (warm-up, measuring, draining), its progress line
 * and its results. Used by the main thread alone.
 */
#pragma once

#include "perf/options.h"
#include "perf/stats.h"

/* How often a command calls run_tick(). */
#define RUN_TICK_MS 10
/* Looking at every request for a stall is too slow to do on each tick. */
#define RUN_TICKS_PER_STALL_CHECK 25

enum run_phase {
    RUN_WARMING_UP,
    RUN_MEASURING,
    RUN_DRAINING,
};

enum run_order {
    RUN_GO_ON,
    RUN_RESET_STATS,
    RUN_DRAIN, /* start no more requests */
};

struct disk_result {
    char *name;
    struct stats stats;
    uint64_t blocks_read_back; /* by --verify, after the measurement */
    bool event_idx, inflight;  /* vhost: as negotiated */
};

struct run {
    const struct options *options;
    struct disk_result *disks;
    unsigned disk_count;

    enum run_phase phase;
    bool interrupted;
    uint64_t phase_start_ticks, progress_ticks, progress_ios;
    bool progress_line_open;
    double cpu_start_seconds, watched_start_seconds;
    uint64_t warmup_ios;

    double seconds, cpu_seconds, watched_cpu_seconds; /* set by run_finish() */
};

/* The command names each disk, with memory that the run frees. */
void run_add_disks(struct run *run, unsigned count);
void run_destroy(struct run *run);

/* Starts the clock. From now on SIGINT and SIGTERM end the run in order. */
void run_start(struct run *run);

/* `ios` counts the completions since the start, or since RUN_RESET_STATS. */
enum run_order run_tick(struct run *run, uint64_t ios);

/* Stops the clock. `end_ticks` is the time of the last completion. */
void run_finish(struct run *run, uint64_t end_ticks);

uint64_t ticks_from_seconds(double seconds);

/* Returns -ETIMEDOUT if this request, which is in flight, has outlived --timeout. */
int run_check_deadline(const struct run *run, const struct io *io, uint64_t now,
                       struct error *error);

/* Puts the name of a disk before the message, and returns the error's code. */
int blame(struct error *error, const char *name);
