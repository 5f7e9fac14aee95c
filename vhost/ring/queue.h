/*
 * A running virtqueue, and its requests. The virtqueue is the unit that is placed on a reactor.
 *
 * A queue lives from a start to a stop, and its setup is fixed meanwhile: to change anything but
 * the call descriptor, the session stops it and starts another.
 */
#pragma once

#include <sys/uio.h>

#include "base/reactor.h"
#include "vhost/ring/dirty_log.h"
#include "vhost/ring/iotlb.h"
#include "vhost/ring/ring.h"

#define QUEUE_REQUESTS_MAX 256
#define REQUEST_INLINE_SEGMENTS 6
#define REQUEST_DATA_SEGMENTS_MAX 4096
#define REQUEST_DATA_BYTES_MAX (256 * MIB)
/* Longer lists come from an area of each queue's own, in chunks. */
#define OVERFLOW_CHUNKS 256
#define OVERFLOW_CHUNK_SEGMENTS 32

struct vhost_controller;

/* A request that was taken from a ring. A device's own request type starts with this. */
struct vhost_request {
    struct ring_item item; /* first */
    struct vhost_queue *queue;
    const void *table; /* the indirect table of item.first, if it is in one piece */

    /* The buffers: those to read, then those to write. None is empty. The device may edit them. */
    struct iovec *iov;
    uint16_t out_count, in_count;
    uint8_t overflow_first, overflow_chunks;
    /*
     * Some buffer is outside guest memory, and has a NULL base, or there are too many, and some
     * were left out from the middle of each direction. The request is to be failed.
     */
    bool faulty;
    /*
     * It is not faulty, and has three buffers, in `inline_iov`, of no more than
     * REQUEST_DATA_BYTES_MAX together. The first is to be read, and the last to be written.
     */
    bool is_simple;
    uint64_t out_bytes, in_bytes;
    struct iovec inline_iov[REQUEST_INLINE_SEGMENTS];
};

/* What a kind of device does with a queue. */
struct queue_handler {
    size_t request_bytes;
    /* On the reactor. Leads to vhost_request_end() or vhost_request_abandon(), now or later. */
    void (*execute)(struct vhost_request *request);
    /* The answer is the first writable buffer, as in SCSI, and not the last. For prefetching. */
    bool answer_comes_first;
    /* For queue 0, if its requests are about the others': it starts only when those can run. */
    bool starts_last;
    /*
     * Optional, on the reactor. For a queue of buffers that the device fills when it has something
     * to say: how many it wants now. After a rise from 0, call vhost_controller_poke().
     */
    unsigned (*wanted)(struct vhost_queue *queue);
    /*
     * Optional, off the reactors. True before a queue leaves for another reactor, and false once
     * it runs again or never will. Each start says false too.
     */
    void (*set_moving)(struct vhost_controller *controller, bool moving);
};

/* The settings for interrupt coalescing. Any thread may change them at any time. */
struct coalescing {
    uint32_t delay_base_us; /* 0: off */
    uint32_t iops_threshold;
};

/*
 * A stop lets throttled requests pass. The controller's queues then start no sooner than those are
 * paid for, or a guest could get round its limit by resetting its disk again and again.
 */
struct queue_hold {
    uint64_t until; /* ticks */
    uint64_t qos_changes;
};

struct queue_setup {
    struct ring_setup ring;
    const struct queue_handler *handler;
    struct vhost_controller *controller;
    const char *controller_name;
    unsigned index;
    const struct mapping *record_mapping;
    const struct dirty_log *log; /* NULL unless the guest is being migrated */
    const struct coalescing *coalescing;
    struct queue_hold hold;
    bool *guest_runs; /* NULL, or see vhost/ring/hold.h */
    uint64_t
        memory_grace_end; /* ticks. Until then, memory that is missing may be about to return */
    const struct iotlb *iotlb; /* NULL without an IOMMU. The reactor's, and replaced there */
    int miss_fd;               /* with an IOMMU: an eventfd to signal after setting `miss` */
    int kick_fd, call_fd;      /* borrowed; may be -1 */
};

struct vhost_queue {
    /* The reactor owns these while the queue runs. What an idle poll needs comes first. */
    bool needs_attention; /* the poller must take its slow path */
    bool draining;        /* takes no more requests */
    bool stopping;        /* it drains with no throttling: its requests' `unthrottle` */
    bool memory_lost;     /* so it publishes nothing */
    bool broken, answer_comes_first, is_logged;
    bool was_used, wants_kicks, kicks_watched;
    bool was_interrupted; /* its driver wanted that after the last publish, and so is not polling */
    uint16_t free_count, batch_limit;
    uint32_t debt; /* see vhost_queue_weigh() */
    struct ring ring;
    struct vhost_request **free_end; /* of a stack that grows downward */
    void (*execute)(struct vhost_request *request);
    const struct guest_memory *direct_memory; /* empty if addresses have to be translated */
    struct vhost_controller *controller;
    uint64_t features;

    /* Ended, and waiting for this turn's publish phase. */
    struct ring_item *ended, **ended_tail;
    struct vhost_queue *next_ended;
    uint64_t requests; /* published; any thread may read it */
    unsigned place;    /* in the poll set */

    struct {
        const struct coalescing *settings;
        int fd;
        struct timer timer;
        uint64_t not_before, delay; /* ticks */
        uint64_t window_start, window_requests;
    } interrupt;

    struct ring_item *deferred,
        **deferred_tail; /* waiting for overflow chunks, or for an address */
    bool may_retry;      /* something has changed since the last try */
    bool lacks_address;  /* the first deferred request does */
    struct {
        bool pending; /* the IOMMU is to be asked; any thread may read this */
        struct iotlb_miss wanted;
        unsigned step;    /* of the chain's walk */
        unsigned refused; /* before this step, an address that is lacking will not come */
    } miss;
    struct iovec *overflow;
    bool chunk_taken[OVERFLOW_CHUNKS];

    /* These are fixed while the queue runs. */
    struct queue_setup setup;
    struct reactor *reactor;
    uint16_t request_count;
    void *pages;
    size_t page_bytes;

    struct timer hold_timer; /* see vhost/ring/hold.h */
    bool awaits_guest;
    unsigned first_backlog;
    struct queue_hold hold_after_stop;
    bool cut_off;   /* see vhost/session/cut_off.h */
    bool puts_back; /* it has stopped with requests that it never began */
    struct event stopped;
    uint64_t stop_waited_ns; /* since the last warning */

    /* See poller_has_caught_up(). `order` is what ring.order has to reach. */
    struct {
        uint64_t ticket, order;
    } backlog;
};

/* An odd number of lines spreads the same field of all requests over the cache's sets. */
static inline size_t queue_request_stride(const struct queue_setup *setup)
{
    return align_up(setup->handler->request_bytes, CACHE_LINE) | CACHE_LINE;
}

/* The rest runs on the queue's reactor. */

/*
 * Completes a request whose answer is in its buffers. The next publish phase gives it to the driver
 * and frees it. `written_bytes` is the length for the used entry.
 */
void vhost_request_end(struct vhost_request *request, uint32_t written_bytes);
/* Frees a request that cannot even be answered, and breaks its queue. */
void vhost_request_abandon(struct vhost_request *request, const char *reason);
/*
 * A device calls this for a request that its bdev has cancelled. If it returns true, the request is
 * freed and will be put back into the ring. Otherwise the device must still answer it.
 */
bool vhost_request_put_back(struct vhost_request *request);
/* Logs the reason, and makes the queue take no more requests until it is set up again. */
void vhost_queue_break(struct vhost_queue *queue, const char *reason);
/* During a migration, these mark the ring's pages in the dirty log after a store to them. */
void vhost_queue_log_ring(const struct vhost_queue *queue);
void vhost_queue_log_part(const struct vhost_queue *queue, const void *start, enum ring_part part);
/* Returns whether `test` holds for any request that has its buffers, and has not been published. */
bool vhost_queue_any_begun(const struct vhost_queue *queue,
                           bool (*test)(const struct vhost_request *request, void *context),
                           void *context);
/* Counts a costly request, in bytes, against its queue's next turns. */
void vhost_queue_weigh(struct vhost_queue *queue, uint64_t cost);

/* Returns how many requests the queue may take now. */
static inline unsigned vhost_queue_wanted(struct vhost_queue *queue)
{
    if (timer_is_set(&queue->hold_timer))
        return 0;
    return queue->setup.handler->wanted ? queue->setup.handler->wanted(queue) : QUEUE_REQUESTS_MAX;
}

static inline struct vhost_request *request_of(struct ring_item *item)
{
    return container_of(item, struct vhost_request, item);
}
