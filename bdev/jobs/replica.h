/*
 * A replica is a copy of bdevs that are being written, which is made once and then kept current.
 *
 * It is a filter on each source. A write goes to the source first. If the copy has reached its
 * range by then, it goes to the target too before it completes. Nothing is ever copied twice, so
 * the copy ends however fast the guest writes. The target gets a private copy of the data, so a
 * guest's request never has to wait for a target that hangs.
 *
 * What a failure of a target means depends on the mode:
 *
 *     FOLLOWING --- replica_bind() --> BOUND
 *         |                             |       a target fails, or is silent for too long
 *         v                             v
 *     RELEASED <-- replica_release() - HALTED -- replica_refuse() --> REFUSING
 *
 * From replica_bind() until replica_release(), the targets have every write that was acknowledged,
 * and every flush. In that time either side may be declared the real one, with no pause.
 *
 * These functions are for any thread but a reactor, and need no lock unless they say so.
 */
#pragma once

#include "bdev/jobs/copy.h"

#define REPLICA_TIMEOUT_MS 5000

enum replica_mode {
    REPLICA_FOLLOWING, /* the sources are the truth */
    REPLICA_RELEASED,  /* the targets are given up, and requests go to the sources alone */
    REPLICA_BOUND,     /* no write completes unless both sides have it */
    REPLICA_HALTED,    /* every request waits, and can be cut off (bdev/core/cancel.h) */
    REPLICA_REFUSING,  /* every request fails */
};

struct replica;
struct replica_pair;

/* It starts as FOLLOWING. NULL, with `error` filled, when there is no memory for its buffers. */
struct replica *replica_new(struct error *error);
/* One that is HALTED from the start, to keep all I/O off a bdev. Its pairs have no target. */
struct replica *replica_new_halted(void);
/*
 * For one that is no longer FOLLOWING or BOUND. Waits until no request to a target is in flight,
 * for as long as the targets take. They may be closed after that. It does not wait for the sources.
 */
void replica_await_quiet(struct replica *replica);
/*
 * With the control lock. It is quiet, and holds no request back. This takes the filters off.
 * Requests that are still at a source end as they would have in its last mode.
 */
void replica_free(struct replica *replica);

/*
 * With the control lock and a claim on the source, which it drains for a moment. The target is no
 * smaller, and its blocks are no larger. The caller keeps both until replica_free().
 */
int replica_add(struct replica *replica, struct bdev *source, struct bdev *target,
                struct replica_pair **added, struct error *error);
/*
 * Runs `copy`, which covers all of the pair's source, and flushes the target. It sets the copy's
 * hooks itself. After a success the pair is in step, for as long as replica_check() passes.
 */
int replica_copy(struct replica_pair *pair, const struct copy *copy, struct error *error);
/* Returns 0 while it is FOLLOWING or BOUND. Otherwise it gives the first failure. */
int replica_check(struct replica *replica, struct error *error);
enum replica_mode replica_mode(const struct replica *replica);

/* Every pair has been copied. It fails as replica_check() does. */
int replica_bind(struct replica *replica, struct error *error);
/* Does what a failure of a target would. When it returns, no request goes to a target any more. */
void replica_break(struct replica *replica, const char *why);
/* These two end the requests that wait, and are final. */
void replica_release(struct replica *replica);
void replica_refuse(struct replica *replica);
