/*
 * The cost of a request is the cache lines that come over from the guest's core: ring entry,
 * descriptor, indirect table, header and status. Each names the next, so one request at a time
 * would wait for them in turn. Instead a batch, gathered from as many queues as it takes, goes
 * through each stage together, and each stage prefetches for the one after it.
 */
#include "vhost/ring/poller.h"

#include <string.h>

#include "bdev/core/qos.h"
#include "vhost/ring/chain.h"
#include "vhost/ring/hold.h"
#include "vhost/ring/interrupt.h"
#include "vhost/ring/poll_set.h"

/* Small enough that a guest refills one half of its ring while we serve the other. */
#define QUEUE_BATCH 32
/* A turn takes from more queues until it has this many, which is enough to overlap their waits. */
#define TURN_ENOUGH 10
#define TURN_BATCH (TURN_ENOUGH - 1 + QUEUE_BATCH)
/* With many shallow queues, the wait is for each ring's own lines. They are fetched this early. */
#define QUEUES_AHEAD 6

/* What a queue may cost its neighbours in one turn, in bytes. */
#define TURN_COST (128 * KIB)

_Static_assert(2 * REACTOR_QUEUES_MAX <= TIMERS_MAX / 4, "each queue has two timers");

static __thread struct {
    struct poller harvest, publish;
    struct poll_set poll_set;
    unsigned cursor, draining_count;
    unsigned queues_seen;      /* by this turn's harvest */
    struct vhost_queue *ended; /* queues with requests to publish */
    uint64_t faults_seen;
} self;

/*
 * Deficit round robin. A queue of large requests gets smaller batches, which keeps turns short,
 * and sits out turns until it has paid for them.
 */
void vhost_queue_weigh(struct vhost_queue *queue, uint64_t cost)
{
    cost = MIN(cost, REQUEST_DATA_BYTES_MAX);
    queue->debt = MIN(queue->debt + cost, GIB);
    queue->batch_limit = MIN(queue->batch_limit, howmany(2 * TURN_COST, cost));
}

/* Frees the requests of a list, and returns how many. */
static ALWAYS_INLINE unsigned release_all(struct vhost_queue *queue, struct ring_item *items)
{
    struct vhost_request **old_top = queue->free_end - queue->free_count, **top = old_top;

    for (struct ring_item *item = items, *next; item; item = next) {
        next = item->next;
        if (unlikely(request_of(item)->overflow_chunks))
            chain_release(request_of(item));
        *--top = request_of(item);
    }
    queue->free_count += old_top - top;
    return old_top - top;
}

static void release(struct vhost_queue *queue, struct vhost_request *request)
{
    request->item.next = NULL;
    release_all(queue, &request->item);
}

void vhost_request_end(struct vhost_request *request, uint32_t written_bytes)
{
    struct vhost_queue *queue = request->queue;

    if (!queue->ended) {
        queue->next_ended = self.ended;
        self.ended = queue;
    }
    request->item.written = written_bytes;
    request->item.next = NULL;
    *queue->ended_tail = &request->item;
    queue->ended_tail = &request->item.next;
}

COLD void vhost_request_abandon(struct vhost_request *request, const char *reason)
{
    vhost_queue_break(request->queue, reason);
    release(request->queue, request);
}

COLD bool vhost_request_put_back(struct vhost_request *request)
{
    if (request->queue->cut_off)
        release(request->queue, request);
    return request->queue->cut_off;
}

static COLD void defer(struct vhost_request *request)
{
    struct vhost_queue *queue = request->queue;

    request->item.next = NULL;
    *queue->deferred_tail = &request->item;
    queue->deferred_tail = &request->item.next;
    queue->needs_attention = true;
}

static void retry_deferred(struct vhost_queue *queue)
{
    for (struct ring_item *item; (item = queue->deferred);) {
        struct ring_item *next = item->next;
        enum chain_result result = chain_resolve(request_of(item));

        if (result == CHAIN_LATER)
            break;
        queue->miss.refused = 0;
        queue->lacks_address = false;
        if (!(queue->deferred = next))
            queue->deferred_tail = &queue->deferred;
        if (result == CHAIN_READY)
            queue->execute(request_of(item));
    }
}

static unsigned take_recovered(struct vhost_queue *queue, struct vhost_request **batch,
                               unsigned max)
{
    struct ring *ring = &queue->ring;
    unsigned count = 0;

    for (; count < max && ring->recovered_count && queue->free_count; count++) {
        batch[count] = queue->free_end[-queue->free_count--];
        batch[count]->item.head = ring->recovered[--ring->recovered_count];
        ring_call(load_first, ring, &batch[count]->item);
    }
    return count;
}

/* A stop cannot wait for an address or for the guest: the front end is waiting for the stop. */
static bool has_drained(struct vhost_queue *queue)
{
    bool gives_up = queue->lacks_address || queue->awaits_guest;
    unsigned idle = queue->free_count;

    for (const struct ring_item *item = queue->deferred; item && gives_up; item = item->next)
        idle++;
    if (idle < queue->request_count || !gives_up)
        return idle == queue->request_count && (queue->broken || !queue->ring.recovered_count);
    release_all(queue, queue->deferred);
    queue->deferred = NULL;
    queue->puts_back = true;
    return true;
}

static ALWAYS_INLINE unsigned take_new(struct vhost_queue *queue, struct vhost_request **batch,
                                       unsigned max)
{
    struct ring *ring = &queue->ring;

    if (!ring_call(has_work, ring) || unlikely(!max))
        return 0;
    queue->was_used = true;
    if (unlikely(queue->debt)) {
        queue->debt -= MIN(queue->debt, TURN_COST);
        if (queue->debt)
            return 0;
    }
    max = MIN(MIN(max, queue->batch_limit), queue->free_count);
    queue->batch_limit = QUEUE_BATCH;

    struct vhost_request **top = queue->free_end - queue->free_count;
    unsigned count = ring_call(take, ring, (struct ring_item **)top, max);
    if (count == 1)
        batch[0] = top[0];
    else
        memcpy(batch, top, count * sizeof(*batch));
    queue->free_count -= count;
    /* A driver that polls would only take these lines back. */
    if (queue->was_interrupted)
        ring_call(prefetch_used, ring, count);
    if (unlikely(ring->fault))
        vhost_queue_break(queue, ring->fault);
    return count;
}

/* Stands in for take_new() while a queue is not simply running. */
static COLD unsigned take_slow_path(struct vhost_queue *queue, struct vhost_request **batch,
                                    unsigned max)
{
    if (queue->may_retry) {
        queue->may_retry = false;
        retry_deferred(queue);
    }
    if (queue->deferred || queue->broken || queue->awaits_guest)
        return 0;
    if (queue->ring.recovered_count)
        return take_recovered(queue, batch, max);
    if (queue->draining)
        return 0;
    queue->needs_attention = queue->setup.handler->wanted || timer_is_set(&queue->hold_timer);
    return take_new(queue, batch, MIN(max, vhost_queue_wanted(queue)));
}

/* Goes once round the busy queues at most, starting after the last one that had its turn. */
static ALWAYS_INLINE unsigned gather(struct vhost_request **batch)
{
    unsigned count = 0, cursor = self.cursor, busy_count = self.poll_set.busy_count;
    unsigned left = busy_count;

    for (; left && count < TURN_ENOUGH; left--) {
        cursor = cursor + 1 < busy_count ? cursor + 1 : 0;
        if (busy_count > QUEUES_AHEAD) {
            unsigned ahead = cursor + QUEUES_AHEAD;

            ahead -= ahead < busy_count ? 0 : busy_count;
            ring_call(prefetch, &self.poll_set.queues[ahead]->ring);
        }

        struct vhost_queue *queue = self.poll_set.queues[cursor];
        if (unlikely(queue->needs_attention))
            count += take_slow_path(queue, batch + count, QUEUE_BATCH);
        else
            count += take_new(queue, batch + count, QUEUE_BATCH);
    }
    self.cursor = cursor;
    self.queues_seen = busy_count - left;
    return count;
}

static void break_if_memory_is_lost(struct vhost_queue *queue)
{
    if (guest_memory_is_lost(queue->setup.ring.memory) ||
        mapping_is_lost(queue->setup.record_mapping) ||
        (queue->setup.log && mapping_is_lost(queue->setup.log->mapping))) {
        queue->memory_lost = true;
        vhost_queue_break(queue, "its shared memory has shrunk or run out of pages");
    }
}

static COLD void break_queues_with_lost_memory(void)
{
    self.faults_seen = load_acquire(&mapping_faults);
    for (unsigned i = 0; i < self.poll_set.count; i++)
        break_if_memory_is_lost(self.poll_set.queues[i]);
}

static __attribute__((flatten)) unsigned harvest(struct poller *poller)
{
    struct vhost_request *batch[TURN_BATCH];

    if (reactor_self->now >= self.poll_set.next_review)
        poll_set_review(&self.poll_set, reactor_self->now);

    unsigned count = gather(batch);
    if (!count)
        return 0;
    for (unsigned i = 0; i < count; i++)
        chain_prefetch(batch[i]);

    unsigned ready = chain_resolve_simple(batch, count);
    for (unsigned i = ready; i < count; i++) {
        enum chain_result result = chain_resolve(batch[i]);

        if (likely(result == CHAIN_READY))
            batch[ready++] = batch[i];
        else if (result == CHAIN_LATER)
            defer(batch[i]);
    }
    for (unsigned i = 0; i < ready; i++)
        batch[i]->queue->execute(batch[i]);
    return count;
}

static COLD void remove_drained_queues(void)
{
    for (unsigned i = 0; i < self.poll_set.count;) {
        struct vhost_queue *queue = self.poll_set.queues[i];

        if (!queue->draining || !has_drained(queue)) {
            i++;
            continue;
        }
        interrupt_flush(queue);
        timer_cancel(&queue->hold_timer);
        poll_set_remove(&self.poll_set, queue);
        self.draining_count--;
        event_signal(&queue->stopped);
    }
}

static COLD void publish_and_log(struct vhost_queue *queue)
{
    for (struct ring_item *item = queue->ended; item; item = item->next)
        chain_log(request_of(item));
    ring_call(publish, &queue->ring, queue->ended);
    vhost_queue_log_ring(queue);
}

static __attribute__((flatten)) unsigned publish(struct poller *poller)
{
    struct vhost_queue *first = self.ended;
    unsigned work = 0;

    if (unlikely(load_relaxed(&mapping_faults) != self.faults_seen))
        break_queues_with_lost_memory();
    /* A request that met a missing page has moved zeros, and must not be reported as done. */
    for (struct vhost_queue *queue = first; queue; queue = queue->next_ended)
        if (unlikely(queue->is_logged) && !queue->memory_lost)
            publish_and_log(queue);
        else if (likely(!queue->memory_lost))
            ring_call(publish, &queue->ring, queue->ended);
    if (first) {
        full_barrier(); /* one for all rings: see wants_interrupt in ring.h */
        store_relaxed(&reactor_self->guest_ticks, reactor_self->now);
    }
    for (struct vhost_queue *queue = first; queue; queue = queue->next_ended) {
        unsigned count = release_all(queue, queue->ended);

        queue->ended = NULL;
        queue->ended_tail = &queue->ended;
        interrupt_after_publish(queue, count);
        counter_add(&queue->requests, count);
        work += count;
    }
    self.ended = NULL;
    interrupts_end_turn(self.queues_seen, self.poll_set.busy_count);

    if (unlikely(self.draining_count))
        remove_drained_queues();
    return work;
}

static uint64_t prepare_sleep(struct poller *poller)
{
    return !self.ended && !interrupts_are_held() && poll_set_prepare_sleep(&self.poll_set)
               ? SLEEP_FOREVER
               : 0;
}

static void resume(struct poller *poller)
{
    poll_set_resume(&self.poll_set);
}

void poller_add_queue(void *argument)
{
    struct vhost_queue *queue = argument;

    queue->needs_attention = true;
    queue->batch_limit = QUEUE_BATCH;
    hold_start(queue);
    poll_set_add(&self.poll_set, queue);
    break_if_memory_is_lost(queue);
    /* The last process may have died between a completion and its interrupt. */
    interrupt_raise(queue);
}

void poller_poke_queue(void *queue)
{
    poll_set_mark_busy(&self.poll_set, queue);
}

void poller_drain_queue(void *argument)
{
    struct vhost_queue *queue = argument;

    queue->draining = queue->needs_attention = true;
    self.draining_count++;
}

void poller_stop_queue(void *argument)
{
    struct vhost_queue *queue = argument;

    poller_drain_queue(queue);
    queue->stopping = true;
    queue->hold_after_stop = (struct queue_hold){bdev_qos_unthrottle(), load_relaxed(&qos_changes)};
}

void poller_keep_queue(void *argument)
{
    struct vhost_queue *queue = argument;

    if (event_is_signalled(&queue->stopped))
        return;
    queue->draining = queue->stopping = false;
    self.draining_count--;
}

static bool has_caught_up(struct vhost_queue *queue, uint64_t ticket)
{
    const struct ring *ring = &queue->ring;

    /* What is available now has been taken once the ring is empty, or a whole ring later. */
    if (queue->backlog.ticket < ticket) {
        queue->backlog.ticket = ticket;
        queue->backlog.order = ring->order + ring->size;
    }

    int64_t ahead = (int64_t)(ring->order - queue->backlog.order);
    if (ahead < 0 && (queue->broken || !ring_call(has_work, ring))) {
        queue->backlog.order = ring->order;
        ahead = 0;
    }
    /* Nothing is taken past a deferred request, so those are all of the last batch. */
    if ((queue->deferred && ahead < QUEUE_BATCH) || (ring->recovered_count && !queue->broken))
        return false;
    return ahead >= 0 || queue->draining;
}

bool poller_has_caught_up(const struct vhost_controller *controller,
                          const struct queue_handler *handler, uint64_t ticket)
{
    bool all = true;

    for (unsigned i = 0; i < self.poll_set.count; i++) {
        struct vhost_queue *queue = self.poll_set.queues[i];

        if (queue->controller == controller && queue->setup.handler == handler)
            all &= has_caught_up(queue, ticket);
    }
    return all;
}

static void start_here(void *unused)
{
    self.harvest =
        (struct poller){.poll = harvest, .prepare_sleep = prepare_sleep, .resume = resume};
    self.publish = (struct poller){.poll = publish};
    poll_set_init(&self.poll_set);
    interrupts_start();
    reactor_add_poller(reactor_self, POLL_HARVEST, &self.harvest);
    reactor_add_poller(reactor_self, POLL_PUBLISH, &self.publish);
}

static void stop_here(void *unused)
{
    ASSERT(self.poll_set.count == 0);
    interrupts_stop();
    reactor_remove_poller(reactor_self, &self.harvest);
    reactor_remove_poller(reactor_self, &self.publish);
}

void pollers_start(void)
{
    for (unsigned i = 0; i < reactor_count; i++)
        reactor_call(reactors[i], start_here, NULL);
}

void pollers_stop(void)
{
    for (unsigned i = 0; i < reactor_count; i++)
        reactor_call(reactors[i], stop_here, NULL);
}
