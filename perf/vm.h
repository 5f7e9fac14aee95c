/* A played VM: its connection, memory and queues, from set-up to stop. One thread uses them all. */
#pragma once

#include "perf/frontend.h"
#include "perf/queue.h"
#include "perf/run.h"

struct vm {
    const char *path;
    unsigned index;
    struct frontend frontend;
    uint64_t features;
    struct inflight_record record;
    struct guest_memory memory;
    struct queue *queues;
    unsigned queue_count; /* of those that carry requests */
    unsigned
        ring_count; /* with SCSI's control and event queues, which follow them, and stay idle */
    bool event_idx, inflight;
    struct stats stats;
};

/* Whatever this returns, call vm_destroy(). */
int vm_connect(struct vm *vm, const struct options *options, unsigned index, struct error *error);

/* Negotiates, and starts the queues, empty and with their interrupts off. */
int vm_start(struct vm *vm, const struct options *options, struct error *error);

/* Waits for a target that has gone, for up to --timeout, and hands it the queues as they are. */
int vm_reconnect(struct vm *vm, const struct options *options, struct error *error);

/* With nothing in flight. Fails if the target has completed anything more. */
int vm_stop(struct vm *vm, const struct options *options, struct error *error);

void vm_destroy(struct vm *vm);
