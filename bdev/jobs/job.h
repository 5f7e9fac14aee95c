/*
 * Jobs are the daemon's long work: a copy, a rebuild, a check. A job is a blocking function on a
 * thread of its own, which holds neither the control lock nor a claim while it works. It has
 * progress and a rate limit, and can be cancelled. The newest that have ended are kept, with their
 * results.
 *
 * To start one, with the control lock: job_create(), job_use() for each bdev, and job_start().
 * Under a manual reactor there are no threads, and job_start() returns when the job has ended.
 */
#pragma once

#include "bdev/core/bdev.h"

#define JOBS_RUNNING_MAX 256
#define JOBS_ENDED_KEPT 256
#define JOB_OBJECTS_MAX 4
#define JOB_RATE_MAX (1000000 * MIB)

struct job;

struct job_ops {
    const char *kind; /* "copy" */
    /*
     * The work, without the control lock. It returns 0, or a negative errno with `error` filled.
     * When it has been cancelled it returns -ECANCELED soon, and need not fill `error` then.
     */
    int (*run)(struct job *job, void *context, struct error *error);
    /*
     * Optional. Follows `run`, with the control lock and no claim, while the job's bdevs are still
     * open. It frees `context`, and must not wait for storage. `rc` is the result of `run`.
     */
    void (*finish)(struct job *job, void *context, int rc);
    /* Optional. The job has been cancelled: wakes a `run` that waits for something of its own. */
    void (*interrupt)(struct job *job, void *context);
};

enum job_state {
    JOB_RUNNING,
    JOB_CANCELLING,
    JOB_DONE,
    JOB_FAILED,
    JOB_CANCELLED,
};

struct job_info {
    uint64_t id; /* from 1 in each process */
    const char *kind;
    enum job_state state;
    unsigned object_count;
    char objects[JOB_OBJECTS_MAX][NAME_BYTES];
    uint64_t done_bytes, total_bytes;
    uint64_t bytes_per_second; /* the limit; 0 for none */
    uint64_t started_ms;       /* since 1970 */
    uint64_t elapsed_ns;
    uint64_t idle_ns;   /* since it last made progress */
    struct error error; /* if it has failed or was cancelled */
};

/* These need the control lock. */

/*
 * Makes a job that is not started yet. It returns NULL, with `error` filled, at the limit of jobs
 * or while the daemon stops.
 */
struct job *job_create(const struct job_ops *ops, void *context, struct error *error);
/*
 * Opens a bdev until the job ends, and lists it among the job's objects. If the bdev is removed,
 * the job is cancelled, and the removal waits for it. BDEV_CLAIM_NONE lets others use the bdev too.
 */
int job_use(struct job *job, struct bdev *bdev, enum bdev_claim claim, struct error *error);
/* Closes one of those bdevs early. The job itself calls it, between job_lock() and job_unlock(). */
void job_release(struct job *job, struct bdev *bdev);
/* Lists an object that is no bdev, such as a store. Whoever removes that calls job_stop(). */
void job_name_object(struct job *job, const char *name);
/*
 * Starts the job's thread, or discards the job if that fails. Without job_hold(), the pointer is
 * valid only until the lock is next given up.
 */
int job_start(struct job *job, struct error *error);
/* Frees a job that was not started. `finish` is not called. */
void job_discard(struct job *job);

/* Keeps the pointer good, even after the job has ended, until job_put(). */
void job_hold(struct job *job);
void job_put(struct job *job);
/* Finds a job by id. If there is none it returns NULL, and fills `error` unless that is NULL. */
struct job *job_find(uint64_t id, struct error *error);
/* Returns the job with the next higher id, or the first if `job` is NULL. */
struct job *job_next(const struct job *job);
void job_describe(struct job *job, struct job_info *info);
bool job_has_ended(const struct job *job);
/* Asks it to end, and does not wait. `why` ends the sentence "it was cancelled because". */
void job_cancel(struct job *job, const char *why);
/* Cancels it, makes its job_lock() fail, and gives the lock up until it has ended. */
void job_stop(struct job *job, const char *why);
/* Cancels all jobs, waits for them, and refuses new ones. It is called outside a task. */
void jobs_stop(void);

/* These are for any thread but a reactor, until `finish` returns. */

uint64_t job_id(const struct job *job);
bool job_cancelled(const struct job *job);
void job_set_total(struct job *job, uint64_t bytes);
/* Sets the rate limit, or lifts it with 0. It applies at once, to a job that is waiting too. */
void job_set_rate(struct job *job, uint64_t bytes_per_second);
uint64_t job_rate(const struct job *job);
/* Counts progress that costs nothing, such as a hole. */
void job_advance(struct job *job, uint64_t bytes);
/* Counts progress, and waits until the rate limit allows it. Returns 0 or -ECANCELED. */
int job_pace(struct job *job, uint64_t bytes);
/* Returns 0 after that time, or -ECANCELED as soon as the job is cancelled. */
int job_sleep(struct job *job, uint64_t ns);

/*
 * For work that others do, such as the client of an NBD export, who calls job_pace() meanwhile.
 * job_await_outcome() is a `run`, or a part of one. It returns what job_set_outcome() is first
 * given, which is NULL for success, or else -ECANCELED.
 */
int job_await_outcome(struct job *job, void *context, struct error *error);
void job_set_outcome(struct job *job, const struct error *failure);

/*
 * For `run`, to change objects. Takes the control lock, and becomes a task with claims on the
 * stacks of the job's bdevs, for which it waits its turn. It works after a cancel, so that a job
 * can clean up. It fails with -ECANCELED, and without the lock, once one of those bdevs is going.
 */
int job_lock(struct job *job);
/* Has what was changed recorded and saved, and gives up the claims and the lock. */
void job_unlock(struct job *job);
/* Set by whoever keeps records. job_unlock() calls it. */
extern void (*job_commit_hook)(void);
