#include "perf/run.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"

static volatile sig_atomic_t signalled;

static void note_signal(int number)
{
    signalled = 1;
}

static double cpu_seconds(clockid_t clock)
{
    struct timespec used = {0};

    clock_gettime(clock, &used);
    return used.tv_sec + (double)used.tv_nsec / NS_PER_S;
}

static double watched_cpu_seconds(const struct options *options)
{
    return options->watched_pid ? cpu_seconds(options->watched_clock) : 0;
}

static double seconds_between(uint64_t start_ticks, uint64_t end_ticks)
{
    return end_ticks > start_ticks ? (double)(end_ticks - start_ticks) / clock_hz : 0;
}

uint64_t ticks_from_seconds(double seconds)
{
    return (uint64_t)(seconds * clock_hz);
}

void run_add_disks(struct run *run, unsigned count)
{
    run->disks = must_alloc(count * sizeof(*run->disks));
    run->disk_count = count;
}

void run_destroy(struct run *run)
{
    if (run->progress_line_open)
        fputs("\r\033[K", stderr);
    for (unsigned i = 0; i < run->disk_count; i++)
        free(run->disks[i].name);
    free(run->disks);
}

static void enter_phase(struct run *run, enum run_phase phase)
{
    run->phase = phase;
    run->cpu_start_seconds = cpu_seconds(CLOCK_PROCESS_CPUTIME_ID);
    run->watched_start_seconds = watched_cpu_seconds(run->options);
    run->phase_start_ticks = run->progress_ticks = clock_ticks();
    run->progress_ios = 0;
}

void run_start(struct run *run)
{
    /* A second signal is fatal, for when the target does not let us drain. */
    struct sigaction action = {.sa_handler = note_signal, .sa_flags = SA_RESETHAND | SA_RESTART};

    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    enter_phase(run, run->options->warmup_seconds > 0 ? RUN_WARMING_UP : RUN_MEASURING);
}

static void show_progress(struct run *run, uint64_t ios, uint64_t now)
{
    static const char *const phases[] = {"warming up", "measuring", "draining"};
    double interval = seconds_between(run->progress_ticks, now);

    if (interval < 1 || run->options->quiet)
        return;
    run->progress_line_open = isatty(STDERR_FILENO);
    fprintf(stderr, "%s%s: %.0f s, %.0f IOPS, %" PRIu64 " requests%s",
            run->progress_line_open ? "\r\033[K" : "", phases[run->phase],
            seconds_between(run->phase_start_ticks, now), (ios - run->progress_ios) / interval, ios,
            run->progress_line_open ? "" : "\n");
    run->progress_ticks = now;
    run->progress_ios = ios;
}

enum run_order run_tick(struct run *run, uint64_t ios)
{
    const struct options *options = run->options;
    uint64_t now = clock_ticks();
    double elapsed = seconds_between(run->phase_start_ticks, now);

    show_progress(run, ios, now);
    if (run->phase == RUN_WARMING_UP && (signalled || elapsed >= options->warmup_seconds)) {
        run->warmup_ios = ios;
        enter_phase(run, RUN_MEASURING);
        return RUN_RESET_STATS;
    }
    bool time_is_up = options->seconds > 0 && elapsed >= options->seconds;
    if (run->phase == RUN_MEASURING && (signalled || time_is_up)) {
        run->interrupted = !time_is_up;
        run->phase = RUN_DRAINING;
        return RUN_DRAIN;
    }
    return RUN_GO_ON;
}

void run_finish(struct run *run, uint64_t end_ticks)
{
    run->seconds = seconds_between(run->phase_start_ticks, end_ticks);
    run->cpu_seconds = cpu_seconds(CLOCK_PROCESS_CPUTIME_ID) - run->cpu_start_seconds;
    run->watched_cpu_seconds = watched_cpu_seconds(run->options) - run->watched_start_seconds;
    if (run->progress_line_open)
        fputs("\r\033[K", stderr);
    run->progress_line_open = false;
}

int run_check_deadline(const struct run *run, const struct io *io, uint64_t now,
                       struct error *error)
{
    if (seconds_between(io->start_ticks, now) <= run->options->timeout_seconds)
        return 0;
    return fail(error, -ETIMEDOUT, "stalled: a %s at offset %" PRIu64 " got no answer in %g s",
                io_kind_name(io->kind), io->offset, run->options->timeout_seconds);
}

int blame(struct error *error, const char *name)
{
    struct error cause = *error;

    return fail(error, cause.code, "%.200s: %s", name, cause.text);
}
