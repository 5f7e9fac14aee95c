/* One queue of a played VM: its ring and its requests. */
#pragma once

#include "perf/blk.h"
#include "perf/frontend.h"
#include "perf/ring_packed.h"
#include "perf/ring_split.h"
#include "perf/scsi.h"
#include "perf/workload.h"

/* A request keeps its slot, and with it its descriptors and its buffer, for the whole run. */
struct slot {
    struct io io;
    uint8_t descriptors; /* the places that it takes in the ring; 0 unless it is in flight */
};

struct queue {
    union {
        struct split_ring split;
        struct packed_ring packed;
    };
    unsigned in_flight;
    unsigned depth;
    struct slot *slots;
    union {
        struct blk_requests blk;
        struct scsi_requests scsi;
    };
    uint64_t guest_shift;
    struct workload workload;
    struct stats *stats;

    struct vm *vm;
    struct ring_areas areas;
    void *staging;
    int kick_fd, call_fd;
    uint64_t next_due; /* with --rate: when the next request is to start, in ticks */
    bool awake;        /* with --interrupts: being polled, with its interrupts off */
} CACHE_ALIGNED;

static ALWAYS_INLINE bool queue_has_used(const struct queue *queue, bool packed)
{
    return packed ? packed_has_used(&queue->packed) : split_used_count(&queue->split) != 0;
}

static inline void queue_set_interrupts(struct queue *queue, bool packed, bool on)
{
    if (packed)
        packed_set_interrupts(&queue->packed, on);
    else
        split_set_interrupts(&queue->split, on);
}
