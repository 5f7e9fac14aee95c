/*
 * The copy engine, for a job's `run`. It walks the source's extents, and copies one window at a
 * time: a few requests, which have all ended before the next window begins. Holes stay holes, and
 * blocks of zeros become holes.
 *
 * While guests have requests in flight, a window is one small request, and the engine rests after
 * each for twice as long as it took. So a guest's request seldom finds a copy ahead of it, and
 * never more than that one.
 */
#pragma once

#include "bdev/jobs/job.h"

/* The most that is in flight while guests are busy. */
#define COPY_POLITE_BYTES (128 * KIB)

struct copy {
    struct job *job;
    /* The caller keeps them open. Their block sizes may differ. */
    struct bdev *source, *target;
    /* The same range of both, in whole blocks of both. */
    uint64_t offset, length;
    /* Optional. What has not changed since this snapshot is left out; see bdev_extent(). */
    struct bdev *since;
    /* The target reads as zeros, so zeros need not be written. */
    bool target_is_blank;
    /* Zeros are written like any data, so that the target holds all of the range as its own. */
    bool writes_everything;
    /* The caller flushes the target itself. */
    bool skips_flush;

    /*
     * Optional, for a source that is being written. `lock` keeps writes out of a range, and may
     * fail with a negative errno. `unlock` follows each success, and says how many bytes from
     * `offset` on are now the same on both sides. Windows ascend, and no rest falls between the
     * two.
     */
    int (*lock)(struct copy *copy, uint64_t offset, uint64_t length);
    void (*unlock)(struct copy *copy, uint64_t offset, uint64_t copied);

    /* Set by copy_run(): the bdev whose request failed, or NULL. */
    struct bdev *culprit;
};

/* Checks that all of `source` could be copied onto `target`. */
int copy_check_pair(const struct bdev *source, const struct bdev *target, struct error *error);
/*
 * Copies the range and flushes the target. It adds `length` to the job's progress as it goes, and
 * leaves the total to the caller. Only data counts against the rate limit. It returns -ECANCELED
 * after a cancel, and no request is in flight when it returns.
 */
int copy_run(struct copy *copy, struct error *error);

/*
 * For other work on a job's thread that should spare guests likewise. If they have been busy
 * lately, it rests for twice `worked_ns`. Returns 0 or -ECANCELED.
 */
int copy_yield(struct job *job, uint64_t worked_ns);
/* Returns whether a guest has had a request in flight lately. Reactors must not call it. */
bool copy_guests_are_busy(void);
