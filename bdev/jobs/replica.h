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

/* Returns a replica in FOLLOWING mode, or NULL if there is no memory for its buffers. */
struct replica *replica_new(struct error *error);
/* Returns a replica that is HALTED from the start, to hold a bdev's I/O. It has no targets. */
struct replica *replica_new_halted(void);
/*
 * Waits, with no deadline, until no request to a target is in flight. The targets may be closed
 * after that. The mode must no longer be FOLLOWING or BOUND. It does not wait for the sources.
 */
void replica_await_quiet(struct replica *replica);
/*
 * Takes the filters off and frees a replica that is quiet and holds no request back. Requests that
 * are still at a source end as they would have in its last mode. It needs the control lock.
 */
void replica_free(struct replica *replica);

/*
 * Adds a pair, which drains the source for a moment. It needs the control lock and a claim on the
 * source. The target must be no smaller, and its blocks no larger. The caller keeps both bdevs
 * until replica_free().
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

/* Enters BOUND mode, once every pair has been copied. It fails as replica_check() does. */
int replica_bind(struct replica *replica, struct error *error);
/* Does what a failure of a target would. When it returns, no request goes to a target any more. */
void replica_break(struct replica *replica, const char *why);
/* These two end the requests that wait, and are final. */
void replica_release(struct replica *replica);
void replica_refuse(struct replica *replica);
