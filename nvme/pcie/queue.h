/*
 * A submission queue and its completion queue. One thread at a time may use a pair: an I/O pair
 * belongs to a reactor. Nothing here locks, waits or allocates, but for creating and freeing.
 */
#pragma once

#include "base/error.h"
#include "nvme/core/request.h"
#include "nvme/pcie/data.h"

#define NVME_QUEUE_ENTRIES_MAX 1024
#define NVME_QUEUE_DEPTH_MAX 512 /* commands in flight; a power of two */

/*
 * `status` is as in nvme/core/status.h. -ECANCELED means that a reset took the command away through
 * no fault of its own, and -ETIMEDOUT that it was overdue or under suspicion. Either may have been
 * carried out in part. In every case the drive is done with the buffers. This may submit,
 * but not ring.
 */
typedef void nvme_done_fn(void *context, int status, uint32_t result);

/* The hot half of a command's record, four to a cache line. The cold half is its list. */
struct nvme_tracker {
    union {
        void *context;
        struct nvme_tracker *next_idle;
    };
    /* Its index, and above that a count that tells its uses apart. Bit 16 is set while it is idle.
     */
    uint32_t id;
    uint32_t age_ms : 31, overdue : 1;
};

struct nvme_doorbell {
    volatile uint32_t *bell;
    uint32_t *shadow;      /* always kept, whether or not the controller reads it */
    const uint32_t *event; /* NULL: the bell is rung every time */
};

struct nvme_queue {
    /* One line holds all that a command needs. */
    struct nvme_command *tail, *commands_end;
    struct nvme_completion *head, *completions_end;
    struct nvme_tracker *idle; /* a stack */
    nvme_done_fn *done;        /* set by the user */
    uint32_t phase;
    uint32_t in_flight; /* other threads may load it */
    uint32_t limit;     /* `depth`, or 0 while the queue is stopped */
    int refusal;        /* what a submission gets at the limit */

    struct nvme_doorbell sq CACHE_ALIGNED, cq;
    struct nvme_command *commands, *announced_tail;
    struct nvme_completion *completions;
    uint32_t entries;
    uint32_t unreleased; /* completions taken that the controller has not been told of */
    uint64_t doorbell_writes;
    bool sgl;
    bool confused; /* a completion named no command in flight; other threads may load it */
    uint16_t id, depth;
    char *lists;
    uint64_t commands_address, completions_address, lists_address;
    size_t memory_bytes;

    struct nvme_tracker trackers[NVME_QUEUE_DEPTH_MAX] CACHE_ALIGNED;
};

/*
 * Queues a command, which the drive learns of in nvme_queue_ring(). It returns -EAGAIN if there is
 * no room or the controller is being reset, -EFAULT if a buffer is not mapped for DMA, -EINVAL if
 * the buffers break the limits of data.h, and -ENODEV if the controller has failed.
 */
int nvme_queue_submit(struct nvme_queue *queue, const struct nvme_request *request, void *context);
/* Announces all that was queued, with one doorbell write at most in most calls. */
void nvme_queue_ring(struct nvme_queue *queue);
/* Calls `done` for a batch of the commands that have ended, and returns how many. */
unsigned nvme_queue_reap(struct nvme_queue *queue);

/* The rest is for nvme/pcie/. A new queue is stopped, and its doorbells are still to be set. */
int nvme_queue_new(uint16_t id, uint32_t entries, struct nvme_queue **created, struct error *error);
void nvme_queue_free(struct nvme_queue *queue);
int nvme_queue_submit_raw(struct nvme_queue *queue, struct nvme_command command, void *context);
void nvme_queue_start(struct nvme_queue *queue);
/* After this no doorbell is written, and submissions get `refusal`. */
void nvme_queue_stop(struct nvme_queue *queue, int refusal);
/* Ends every command, and empties the queue. The controller must be unable to reach memory. */
void nvme_queue_recall(struct nvme_queue *queue, bool suspect_all);

struct nvme_overdue {
    uint32_t elapsed_ms, timeout_ms;
    bool hopeless; /* a command has been overdue for another time-out */
    unsigned count;
    uint16_t ids[NVME_QUEUE_DEPTH_MAX]; /* newly overdue */
};

/* Ages the commands in flight, which spares the I/O path any reading of the clock. */
void nvme_queue_age(struct nvme_queue *queue, struct nvme_overdue *overdue);
