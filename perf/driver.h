/*
 * The guest driver's I/O path: reaps completions from many queues, checks them, and submits a new
 * request in the place of each, unless --rate decides when. It belongs to one thread. An error
 * names the VM.
 */
#pragma once

#include "perf/vm.h"

struct driver {
    const struct options *options;
    struct queue **queues; /* those that driver_poll() looks at */
    unsigned queue_count;
    uint64_t in_flight;
    uint64_t last_completion_ticks;

    /* Queues with new requests, for which the decision to kick is still to be made. */
    struct queue *published[MAX_BATCH];
    unsigned published_count;
};

/* Submits as many as `most` requests, within the depth, and returns how many. */
unsigned driver_fill(struct driver *driver, struct queue *queue, uint64_t most);

/* Goes round the queues `laps` times, or until nothing is in flight. No kick is left pending. */
int driver_poll(struct driver *driver, unsigned laps, struct error *error);
