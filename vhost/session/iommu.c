#include "vhost/session/iommu.h"

#include <stdlib.h>

#include "base/log.h"
#include "vhost/ring/chain.h"
#include "vhost/ring/poller.h"
#include "vhost/session/iommu_ring.h"
#include "vhost/session/session.h"

/* A reactor looks no longer for users of a range. The queue is then drained as though it had one.
 */
#define LOOK_STEPS_MAX 8192

struct table_change {
    struct vhost_queue *queue;
    const struct iotlb *table;
    const struct iotlb_entry *removed; /* may be NULL */
    bool in_use;
    unsigned steps;
};

static bool touches_removed(const struct vhost_request *request, void *context)
{
    struct table_change *change = context;

    return change->steps > LOOK_STEPS_MAX ||
           chain_touches(request, change->removed->first, change->removed->last, &change->steps);
}

/* On the reactor. A queue that is using what goes keeps the old table, until it has stopped. */
static void change_table(void *argument)
{
    struct table_change *change = argument;

    change->in_use =
        change->removed && vhost_queue_any_begun(change->queue, touches_removed, change);
    if (!change->in_use)
        change->queue->setup.iotlb = change->table;
}

static void replace_range(struct vhost_session *session, struct iotlb_entry range)
{
    struct session_iommu *iommu = &session->iommu;
    bool removes = iotlb_overlaps(iommu->table, range.first, range.last);

    if (!removes && !range.permissions)
        return;

    struct iotlb *table = iotlb_with(iommu->table, range);
    for (unsigned i = 0; i < session->queue_count; i++) {
        struct session_queue *queue = &session->queues[i];
        struct table_change change = {queue->running, table, removes ? &range : NULL};

        if (!queue->running || !queue->running->setup.iotlb)
            continue;
        if (removes && iommu_ring_touches(session, queue, range))
            change.in_use = true;
        else
            reactor_call(queue->reactor, change_table, &change);
        if (change.in_use)
            session_stop_queues(session); /* all, since SCSI's abort must see every queue */
    }
    free(iommu->table);
    iommu->table = table;
    iommu->removals += removes;
}

int iommu_apply(struct vhost_session *session, const struct vhost_message *message,
                struct error *error)
{
    bool updates = message->iotlb.type == IOTLB_UPDATE;
    uint64_t first = message->iotlb.address, size = message->iotlb.size;
    /* QEMU's size for everything overflows to 0. */
    struct iotlb_entry range = {
        first, first + MIN(size - 1, UINT64_MAX - first), message->iotlb.front_end_address,
        updates ? message->iotlb.permissions & (IOTLB_READ | IOTLB_WRITE) : 0};

    if (updates ? size == 0 : message->iotlb.type != IOTLB_INVALIDATE)
        return fail(error, -EINVAL, "it is neither an update of some bytes nor an invalidation");
    if (updates && iotlb_contains(session->iommu.table, range))
        return 0;
    if (session->iommu.table->count + 2 > IOTLB_ENTRIES_MAX)
        replace_range(session, (struct iotlb_entry){0, UINT64_MAX});
    replace_range(session, range);
    for (unsigned i = 0; i < session->queue_count && range.permissions; i++)
        session->queues[i].ring_refused = false;
    session_start_queues(session);
    return 0;
}

struct miss_exchange {
    struct vhost_queue *queue;
    struct iotlb_miss wanted;
    bool refused;
};

/* These two on the reactor. */
static void fetch_miss(void *argument)
{
    struct miss_exchange *exchange = argument;

    exchange->wanted = exchange->queue->miss.wanted;
}

static void deliver_answer(void *argument)
{
    const struct miss_exchange *exchange = argument;
    struct vhost_queue *queue = exchange->queue;

    if (exchange->refused && queue->lacks_address &&
        queue->miss.wanted.address == exchange->wanted.address &&
        queue->miss.wanted.writable == exchange->wanted.writable)
        queue->miss.refused = queue->miss.step + 1;
    store_relaxed(&queue->miss.pending, false);
    queue->may_retry = true;
    poller_poke_queue(queue);
}

static bool miss_of(const struct vhost_session *session, unsigned index, struct iotlb_miss *miss)
{
    const struct session_queue *queue = &session->queues[index];
    struct miss_exchange exchange = {queue->running};

    if (!queue->running)
        return iommu_lacks_ring(session, index, miss);
    if (!load_relaxed(&queue->running->miss.pending))
        return false;
    reactor_call(queue->reactor, fetch_miss, &exchange);
    *miss = exchange.wanted;
    return true;
}

bool iommu_next_miss(struct vhost_session *session, struct iotlb_miss *miss)
{
    struct session_iommu *iommu = &session->iommu;

    for (unsigned i = 1; i <= session->queue_count && session_has_iommu(session); i++) {
        unsigned index = (iommu->asked.queue + i) % session->queue_count;

        if (miss_of(session, index, miss)) {
            iommu->asked.wanted = *miss;
            iommu->asked.queue = index;
            iommu->asked.removals = iommu->removals;
            return true;
        }
    }
    return false;
}

void iommu_answered(struct vhost_session *session)
{
    struct session_iommu *iommu = &session->iommu;
    struct session_queue *queue = &session->queues[iommu->asked.queue];
    struct miss_exchange exchange = {queue->running, iommu->asked.wanted};

    /* After a removal, the translation may have come and gone. Then it is asked for again. */
    exchange.refused =
        iommu->asked.removals == iommu->removals &&
        !iotlb_translate(iommu->table, exchange.wanted, &(uint64_t){1}, &(uint64_t){0});
    if (exchange.refused)
        log_input("controller '%s', queue %u: the guest's IOMMU refuses address %#lx",
                  session->controller->name, iommu->asked.queue, exchange.wanted.address);
    if (queue->running)
        reactor_call(queue->reactor, deliver_answer, &exchange);
    else if ((queue->ring_refused = exchange.refused))
        session_start_queues(session);
}
