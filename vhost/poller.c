/*
 * The cost of a request is the cache lines that come over from the guest's core: ring entry,
 * descriptor, indirect table, header and status. Each names the next, so one request at a time
 * would wait for them in turn. Instead a batch, gathered from as many queues as it takes, goes
 * through each stage together, and each stage prefetches for the one after it.
 */
#include "vhost/poller.h"

#include "vhost/chain.h"
#include "vhost/interrupt.h"

/* Small enough that a guest refills one half of its ring while we serve the other. */
#define QUEUE_BATCH 32
#define TURN_BATCH 64

struct queue_poller {
    struct poller harvest, publish;
    unsigned count, cursor, stopping_count;
    struct vhost_queue *ended; /* queues with requests to publish */
    uint64_t interrupts_due;   /* the earliest that is owed; UINT64_MAX when none is */
    uint64_t faults_seen;
    struct vhost_queue **queues;
};

static __thread struct queue_poller self;
static unsigned reserved[REACTORS_MAX];

static ALWAYS_INLINE void release(struct vhost_queue *queue, struct vhost_request *request)
{
    if (unlikely(request->overflow_chunks))
        chain_release(request);
    queue->free[queue->free_count++] = request;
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

static COLD void park(struct vhost_request *request)
{
    struct vhost_queue *queue = request->queue;

    request->item.next = NULL;
    *queue->parked_tail = &request->item;
    queue->parked_tail = &request->item.next;
    queue->needs_attention = true;
}

static void resume_parked(struct vhost_queue *queue)
{
    for (struct ring_item *item; (item = queue->parked);) {
        struct ring_item *next = item->next;
        enum chain_result result = chain_resolve(request_of(item));

        if (result == CHAIN_NO_ROOM)
            break;
        if (!(queue->parked = next))
            queue->parked_tail = &queue->parked;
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
        batch[count] = queue->free[--queue->free_count];
        batch[count]->item.head = ring->recovered[--ring->recovered_count];
        ring_call(load_first, ring, &batch[count]->item);
    }
    return count;
}

static bool has_drained(const struct vhost_queue *queue)
{
    return queue->free_count == queue->request_count &&
           (queue->broken || !queue->ring.recovered_count);
}

static ALWAYS_INLINE unsigned take_new(struct vhost_queue *queue, struct vhost_request **batch,
                                       unsigned max)
{
    struct ring *ring = &queue->ring;

    if (!ring_call(has_work, ring))
        return 0;
    max = MIN(max, queue->free_count);
    for (unsigned i = 0; i < max; i++)
        batch[i] = queue->free[queue->free_count - 1 - i];

    unsigned count = ring_call(take, ring, (struct ring_item **)batch, max);
    queue->free_count -= count;
    if (unlikely(ring->fault))
        vhost_queue_break(queue, ring->fault);
    return count;
}

static unsigned wanted(struct vhost_queue *queue)
{
    return queue->setup.handler->wanted ? queue->setup.handler->wanted(queue) : QUEUE_BATCH;
}

/* Stands in for take_new() while a queue is not simply running. */
static COLD unsigned attend(struct vhost_queue *queue, struct vhost_request **batch, unsigned max)
{
    if (queue->may_unpark) {
        queue->may_unpark = false;
        resume_parked(queue);
    }
    if (queue->parked || queue->broken)
        return 0;
    if (queue->ring.recovered_count)
        return take_recovered(queue, batch, max);
    if (queue->stopping)
        return 0;
    queue->needs_attention = queue->setup.handler->wanted;
    return take_new(queue, batch, MIN(max, wanted(queue)));
}

/* Goes once round the queues at most, starting after the last one that had its turn. */
static ALWAYS_INLINE unsigned gather(struct vhost_request **batch)
{
    unsigned count = 0, cursor = self.cursor;

    for (unsigned left = self.count; left && count <= TURN_BATCH - QUEUE_BATCH; left--) {
        cursor = cursor + 1 < self.count ? cursor + 1 : 0;

        struct vhost_queue *queue = self.queues[cursor];
        if (unlikely(queue->needs_attention))
            count += attend(queue, batch + count, QUEUE_BATCH);
        else
            count += take_new(queue, batch + count, QUEUE_BATCH);
    }
    self.cursor = cursor;
    return count;
}

static COLD void break_queues_with_lost_memory(void)
{
    self.faults_seen = load_acquire(&mapping_faults);
    for (unsigned i = 0; i < self.count; i++)
        if (guest_memory_is_lost(self.queues[i]->memory) ||
            mapping_is_lost(self.queues[i]->setup.record_mapping))
            vhost_queue_break(self.queues[i], "its shared memory has shrunk or run out of pages");
}

static unsigned harvest(struct poller *poller)
{
    struct vhost_request *batch[TURN_BATCH];
    unsigned ready = 0;

    if (unlikely(load_relaxed(&mapping_faults) != self.faults_seen))
        break_queues_with_lost_memory();

    unsigned count = gather(batch);
    for (unsigned i = 0; i < count; i++) {
        if (!batch[i]->queue->ring.packed)
            split_load_first(&batch[i]->queue->ring, &batch[i]->item);
        chain_prefetch(batch[i]);
    }
    for (unsigned i = 0; i < count; i++) {
        enum chain_result result = chain_resolve(batch[i]);

        if (likely(result == CHAIN_READY))
            batch[ready++] = batch[i];
        else if (result == CHAIN_NO_ROOM)
            park(batch[i]);
    }
    for (unsigned i = 0; i < ready; i++)
        batch[i]->queue->execute(batch[i]);
    return count;
}

static void raise_due_interrupts(uint64_t now)
{
    self.interrupts_due = UINT64_MAX;
    for (unsigned i = 0; i < self.count; i++) {
        struct vhost_queue *queue = self.queues[i];

        if (queue->interrupt.owed && now >= queue->interrupt.not_before)
            interrupt_raise(queue);
        else if (queue->interrupt.owed)
            self.interrupts_due = MIN(self.interrupts_due, queue->interrupt.not_before);
    }
}

static COLD void remove_drained_queues(void)
{
    for (unsigned i = self.count; i-- > 0;) {
        struct vhost_queue *queue = self.queues[i];

        if (!queue->stopping || !has_drained(queue))
            continue;
        if (queue->interrupt.owed)
            interrupt_raise(queue);
        /* Whoever serves the ring next may not poll. */
        ring_call(set_kicks, &queue->ring, true);
        self.queues[i] = self.queues[--self.count];
        self.stopping_count--;
        event_signal(&queue->stopped);
    }
}

static unsigned publish(struct poller *poller)
{
    struct vhost_queue *first = self.ended;
    uint64_t now = reactor_self->now;
    unsigned work = 0;

    for (struct vhost_queue *queue = first; queue; queue = queue->next_ended)
        ring_call(publish, &queue->ring, queue->ended);
    if (first)
        full_barrier(); /* one for all rings: see wants_interrupt in ring.h */
    for (struct vhost_queue *queue = first; queue; queue = queue->next_ended) {
        unsigned count = 0;

        for (struct ring_item *item = queue->ended; item; item = item->next, count++)
            release(queue, request_of(item));
        queue->ended = NULL;
        queue->ended_tail = &queue->ended;
        if (unlikely(interrupt_after_publish(queue, count, now)))
            self.interrupts_due = MIN(self.interrupts_due, queue->interrupt.not_before);
        work += count;
    }
    self.ended = NULL;

    if (unlikely(now >= self.interrupts_due))
        raise_due_interrupts(now);
    if (unlikely(self.stopping_count))
        remove_drained_queues();
    return work;
}

/* Whether the next harvest would do something for this queue with no kick. */
static bool has_work(struct vhost_queue *queue)
{
    if (queue->parked)
        return queue->may_unpark;
    if (queue->broken || !queue->free_count)
        return false;
    if (queue->ring.recovered_count)
        return true;
    return !queue->stopping && wanted(queue) &&
           (!queue->kicks_watched || ring_call(has_work, &queue->ring));
}

static uint64_t prepare_sleep(struct poller *poller)
{
    uint64_t now = reactor_self->now;

    for (unsigned i = 0; i < self.count; i++)
        ring_call(set_kicks, &self.queues[i]->ring, true);
    full_barrier(); /* pairs with the driver's, between adding a request and deciding to kick */
    for (unsigned i = 0; i < self.count; i++)
        if (has_work(self.queues[i]))
            return 0;
    if (self.ended)
        return 0;
    return self.interrupts_due == UINT64_MAX ? SLEEP_FOREVER
                                             : self.interrupts_due - MIN(now, self.interrupts_due);
}

static void resume(struct poller *poller)
{
    for (unsigned i = 0; i < self.count; i++)
        ring_call(set_kicks, &self.queues[i]->ring, false);
}

void poller_add_queue(void *argument)
{
    struct vhost_queue *queue = argument;

    self.queues[self.count++] = queue;
    queue->needs_attention = true;
    ring_call(set_kicks, &queue->ring, false);
    /* The last process may have died between a completion and its interrupt. */
    interrupt_raise(queue);
    break_queues_with_lost_memory();
}

void poller_poke_queue(void *argument)
{
    struct vhost_queue *queue = argument;

    queue->needs_attention = true;
}

void poller_stop_queue(void *argument)
{
    struct vhost_queue *queue = argument;

    queue->stopping = queue->needs_attention = true;
    self.stopping_count++;
}

static void start_here(void *queues)
{
    self = (struct queue_poller){
        .harvest = {.poll = harvest, .prepare_sleep = prepare_sleep, .resume = resume},
        .publish = {.poll = publish},
        .interrupts_due = UINT64_MAX,
        .queues = queues,
    };
    reactor_add_poller(reactor_self, POLL_HARVEST, &self.harvest);
    reactor_add_poller(reactor_self, POLL_PUBLISH, &self.publish);
}

static void stop_here(void *unused)
{
    ASSERT(self.count == 0);
    reactor_remove_poller(reactor_self, &self.harvest);
    reactor_remove_poller(reactor_self, &self.publish);
}

void pollers_start(void)
{
    static struct vhost_queue *queues[REACTORS_MAX][POLLER_QUEUES_MAX];

    for (unsigned i = 0; i < reactor_count; i++)
        reactor_call(reactors[i], start_here, queues[i]);
}

void pollers_stop(void)
{
    for (unsigned i = 0; i < reactor_count; i++)
        reactor_call(reactors[i], stop_here, NULL);
}

unsigned poller_queue_count(const struct reactor *reactor)
{
    return load_relaxed(&reserved[reactor->index]);
}

struct reactor *poller_choose(uint64_t allowed)
{
    struct reactor *best = NULL;

    for (unsigned i = 0; i < reactor_count; i++)
        if (allowed & BIT(i) &&
            (!best || poller_queue_count(reactors[i]) < poller_queue_count(best)))
            best = reactors[i];
    ASSERT(best);
    return best;
}

int poller_reserve(struct reactor *reactor, struct error *error)
{
    if (__atomic_fetch_add(&reserved[reactor->index], 1, __ATOMIC_RELAXED) < POLLER_QUEUES_MAX)
        return 0;
    poller_unreserve(reactor);
    return fail(error, -ENOSPC, "the reactor on CPU %d has its limit of %d queues", reactor->cpu,
                POLLER_QUEUES_MAX);
}

void poller_unreserve(struct reactor *reactor)
{
    __atomic_fetch_sub(&reserved[reactor->index], 1, __ATOMIC_RELAXED);
}
