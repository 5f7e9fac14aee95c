/* Which reactor serves which queue: the decisions alone. All of this runs off the reactors. */
#pragma once

#include "base/reactor.h"

/*
 * Returns those of the `allowed` reactors, by index, that are on `numa_nodes`; or all of them, if
 * none is.
 */
uint64_t placement_near(uint64_t allowed, uint64_t numa_nodes);
/* Returns one of the `allowed` reactors that has the fewest queues. */
struct reactor *placement_choose(uint64_t allowed);

/* Counts a queue against its reactor's limit. */
int placement_reserve(struct reactor *reactor, struct error *error);
void placement_release(struct reactor *reactor);
unsigned placement_queue_count(const struct reactor *reactor);

/* What a queue did in the last period. */
struct queue_load {
    unsigned reactor; /* its index */
    uint64_t allowed; /* 0 for a queue that is to stay */
    uint64_t requests;
};

struct queue_move {
    unsigned queue, reactor;
};

/* Finds the move that evens out the reactors most. `busy` has the share of time for each. */
bool placement_find_move(const double *busy, unsigned busy_count, const struct queue_load *queues,
                         unsigned queue_count, struct queue_move *move);
