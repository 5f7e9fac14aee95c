/*
 * One reactor's load on one bdev: each completion submits the next request. The main thread
 * creates and destroys a job, and reaches a running one through reactor_call().
 */
#pragma once

#include "bdev/core/bdev.h"
#include "perf/run.h"
#include "perf/workload.h"

struct job_request;

struct job {
    struct bdev *bdev;
    struct reactor *reactor;
    struct workload workload;
    struct job_request *requests;
    unsigned depth;
    unsigned in_flight; /* any thread may load it; at 0 the whole job is the main thread's */
    uint64_t last_completion_ticks;
    struct stats stats;
    struct error error; /* the first failure, after which the job drains */

    const struct run *run;
    void *buffers;
    size_t buffers_bytes;
} CACHE_ALIGNED;

/* Whatever this returns, call job_destroy(). */
int job_init(struct job *job, const struct run *run, struct bdev *bdev, unsigned disk,
             struct reactor *reactor, size_t buffers_bytes, struct error *error);
void job_destroy(struct job *job);

/* For reactor_call(), with a job as the argument. */
void job_fill(void *job);
void job_reset_stats(void *job);
void job_drain(void *job);
/* Sets `error` if a request has outlived the time-out. */
void job_check_stalls(void *job);
