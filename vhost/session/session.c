#include "vhost/session/session.h"

#include <stdlib.h>

#include "base/log.h"
#include "vhost/ring/life_cycle.h"
#include "vhost/ring/placement.h"
#include "vhost/ring/poll_set.h"
#include "vhost/session/cut_off.h"
#include "vhost/session/holder.h"
#include "vhost/session/iommu_ring.h"

/* In all of a session's running rings. A ring may cost us 40 bytes for each. */
#define SESSION_ENTRIES_MAX (512 * 1024)

static struct session_queue *name_queue(struct vhost_session *session, unsigned index)
{
    while (session->queue_count <= index)
        session->queues[session->queue_count++] =
            (struct session_queue){.kick_fd = -1, .call_fd = -1};
    return &session->queues[index];
}

static void *find_record(const struct vhost_session *session, unsigned index)
{
    void *record = inflight_record(&session->inflight, index, session_is_packed(session),
                                   session->queues[index].size);

    if (!record && session->inflight.records)
        log_input("controller '%s', queue %u: the front end's in-flight area is too small for this "
                  "ring, so its requests will not be recovered after a crash",
                  session->controller->name, index);
    return record;
}

/* QEMU sets up all the queues that the guest uses, and then enables them one by one. */
static bool awaits_enabling(const struct vhost_session *session)
{
    for (unsigned i = 0; i < session->queue_count; i++)
        if (session->queues[i].started && !session_queue_is_enabled(session, &session->queues[i]))
            return true;
    return false;
}

static int run_queue(struct vhost_session *session, unsigned index,
                     const struct queue_handler *handler, struct error *error)
{
    struct vhost_controller *controller = session->controller;
    struct session_queue *queue = &session->queues[index];
    struct queue_setup setup = {
        .ring = {.memory = &session->memory,
                 .features = session->features,
                 .size = queue->size,
                 .descriptors = queue->addresses[RING_DESCRIPTORS],
                 .driver_area = queue->addresses[RING_DRIVER_AREA],
                 .device_area = queue->addresses[RING_DEVICE_AREA],
                 .position = queue->position,
                 .reseed = queue->reseed},
        .handler = handler,
        .controller = controller,
        .controller_name = controller->name,
        .index = index,
        .record_mapping = session->inflight.mapping,
        .log = session_is_logging(session) ? &session->log : NULL,
        .coalescing = &controller->coalescing,
        .hold = controller->hold,
        .guest_runs = &session->guest_runs,
        .memory_grace_end = session->memory_grace_end,
        .iotlb = session_has_iommu(session) ? session->iommu.table : NULL,
        .miss_fd = session->wake_fd,
        .kick_fd = queue->kick_fd,
        .call_fd = queue->call_fd,
    };

    if (session->running_entries + queue->size > SESSION_ENTRIES_MAX)
        return fail(error, -ENOSPC, "a disk's rings may have %d entries in all",
                    SESSION_ENTRIES_MAX);
    if (setup.iotlb && iommu_place_ring(session, index, &setup.ring, error) < 0)
        return error->code;
    /* QEMU goes on asking for a log after a migration, until the guest runs again. */
    if (!setup.log)
        store_relaxed(&session->guest_runs, true);
    setup.ring.record = find_record(session, index);
    queue->reactor = queue->reactor ?: placement_choose(vhost_controller_reactors(controller));
    queue->running = vhost_queue_start(&setup, queue->reactor, error);
    return queue->running ? 0 : error->code;
}

static void start_queue(struct vhost_session *session, unsigned index)
{
    struct vhost_controller *controller = session->controller;
    struct session_queue *queue = &session->queues[index];
    struct error error;

    if (queue->running || !session_may_start(session, index))
        return;

    const struct queue_handler *handler = controller->ops->handler(controller, index);
    if (handler->starts_last && (awaits_enabling(session) || iommu_owes_rings(session)))
        return;

    int rc = run_queue(session, index, handler, &error);
    if (rc < 0) {
        /* The guest chooses a ring's size and place, so this costs the queue, not the session. */
        if (rc != -EAGAIN)
            log_input("controller '%s', queue %u cannot start: %s", controller->name, index,
                      error.text);
        return;
    }
    if (!queue->has_run && !load_relaxed(&session->guest_runs))
        log_limited(LOG_LEVEL_INFO,
                    "controller '%s', queue %u waits for a sign of its guest, which is being "
                    "migrated or has been",
                    controller->name, index);
    queue->has_run = true;
    queue->reseed = false;
    session->running_entries += queue->size;
    counter_add(&session->running_count, 1);
}

static void finish_stop(struct vhost_session *session, struct session_queue *queue)
{
    bdev_remote_leave(requests_of(queue->running));

    struct queue_remains remains = vhost_queue_finish_stop(queue->running);
    vhost_controller_hold(session->controller, remains.hold);
    queue->position = remains.position;
    queue->broken = remains.broken;
    queue->earlier_requests += remains.requests;
    queue->running = NULL;
    session->running_entries -= queue->size;
    counter_add(&session->running_count, -1);
}

/* Returns true if a cut-off has stopped the queues outside the range too. */
static bool stop_range(struct vhost_session *session, unsigned first, unsigned count)
{
    struct session_queue *queues = session->queues;
    bool cut = false;

    for (unsigned i = first; i < first + count; i++)
        if (queues[i].running)
            vhost_queue_begin_stop(queues[i].running);
    for (unsigned i = first; i < first + count && !cut; i++)
        if (queues[i].running && !(cut = cut_off_if_stuck(session, queues[i].running)))
            finish_stop(session, &queues[i]);
    for (unsigned i = 0; i < session->queue_count && cut; i++)
        if (queues[i].running)
            finish_stop(session, &queues[i]);
    return cut;
}

bool session_move_queue(struct vhost_session *session, unsigned index, struct reactor *reactor,
                        bool unthrottle, uint64_t timeout_ns)
{
    struct session_queue *queue = &session->queues[index];

    if (queue->reactor == reactor)
        return true;
    if (placement_queue_count(reactor) == REACTOR_QUEUES_MAX ||
        !vhost_queue_try_stop(queue->running, unthrottle, timeout_ns))
        return false;
    finish_stop(session, queue);
    queue->reactor = reactor;
    start_queue(session, index);
    return true;
}

/* Returns true if it had to stop other queues too. */
static bool stop_queue(struct vhost_session *session, unsigned index)
{
    const struct vhost_queue *queue = session->queues[index].running;

    /* It may be waiting for a request of another queue, which only a stop takes from the IOMMU. */
    if (queue && queue->setup.handler->starts_last && queue->setup.iotlb) {
        session_stop_queues(session);
        return true;
    }
    return stop_range(session, index, 1);
}

void session_stop_queues(struct vhost_session *session)
{
    stop_range(session, 0, session->queue_count);
}

/* SCSI's control queue is 0. It comes last, so that an abort finds the request queues running. */
void session_start_queues(struct vhost_session *session)
{
    for (unsigned i = session->queue_count; i-- > 0;)
        start_queue(session, i);
}

void session_reset(struct vhost_session *session)
{
    session_stop_queues(session);
    for (unsigned i = 0; i < session->queue_count; i++) {
        struct session_queue *queue = &session->queues[i];

        /* QEMU hands over call descriptors once, when it connects. */
        close_fd(&queue->kick_fd);
        free(queue->ring_pages);
        *queue = (struct session_queue){.kick_fd = -1,
                                        .call_fd = queue->call_fd,
                                        .has_run = queue->has_run,
                                        .reseed = queue->has_run};
    }
    session->status = 0;
    iommu_flush(&session->iommu);
}

void session_open(struct vhost_session *session)
{
    iommu_flush(&session->iommu);
    TAILQ_INSERT_TAIL(&session->controller->sessions, session, link);
}

static void start_successor(struct vhost_controller *controller)
{
    struct vhost_session *session;
    struct error error;

    TAILQ_FOREACH (session, &controller->sessions, link)
        if (session->awaits_disk && holder_claim(session, true, &error) == 0)
            session_start_queues(session);
}

void session_close(struct vhost_session *session)
{
    session_reset(session);
    for (unsigned i = 0; i < session->queue_count; i++)
        close_fd(&session->queues[i].call_fd);
    if (holder_release(session))
        start_successor(session->controller);
    free(session->iommu.table);
    mapping_free(session->inflight.mapping);
    mapping_free(session->log.mapping);
    guest_memory_clear(&session->memory);
    TAILQ_REMOVE(&session->controller->sessions, session, link);
}

void session_set_inflight(struct vhost_session *session, struct inflight_area area)
{
    session_stop_queues(session);
    mapping_free(session->inflight.mapping);
    session->inflight = area;
    session_start_queues(session);
}

void session_set_log(struct vhost_session *session, struct dirty_log log)
{
    session_stop_queues(session);
    mapping_free(session->log.mapping);
    session->log = log;
    session_start_queues(session);
}

void session_set_kick(struct vhost_session *session, unsigned index, int fd)
{
    struct session_queue *queue = name_queue(session, index);
    bool cut = stop_queue(session, index);

    close_fd(&queue->kick_fd);
    queue->kick_fd = fd;
    queue->started = true;
    queue->ring_refused = false;
    store_relaxed(&session->set_up, true);
    if (cut)
        session_start_queues(session);
    else
        start_queue(session, index);
}

void session_set_call(struct vhost_session *session, unsigned index, int fd)
{
    struct session_queue *queue = name_queue(session, index);

    if (queue->running)
        vhost_queue_set_call_fd(queue->running, fd);
    close_fd(&queue->call_fd);
    queue->call_fd = fd;
}

void session_set_features(struct vhost_session *session, uint64_t features)
{
    uint64_t changed = session->features ^ features;

    if (!changed)
        return;
    session_stop_queues(session);
    store_relaxed(&session->features, features);
    for (unsigned i = 0; i < session->queue_count && (changed & BIT(VIRTIO_F_RING_PACKED)); i++)
        session->queues[i].reseed = session->queues[i].has_run;
    session_start_queues(session);
}

static uint32_t base_of(const struct vhost_session *session, const struct session_queue *queue)
{
    return queue->position.available |
           (session_is_packed(session) ? (uint32_t)queue->position.used << 16 : 0);
}

/* QEMU reports no change of the IOMMU while the device is stopped, and starts it with the guest. */
static void note_stopped_device(struct vhost_session *session)
{
    for (unsigned i = 0; i < session->queue_count; i++)
        if (session->queues[i].started)
            return;
    iommu_flush(&session->iommu);
    store_relaxed(&session->guest_runs, true);
    if (session_is_logging(session) || session->awaits_disk)
        holder_hand_over(session);
}

void session_apply_to_queue(struct vhost_session *session, struct vhost_message *message)
{
    unsigned index = message->state.index;
    struct session_queue *queue = name_queue(session, index);
    uint32_t value = message->state.value;

    if (message->type == MSG_SET_VRING_ENABLE && queue->enabled == !!value)
        return;

    bool cut = stop_queue(session, index);
    switch (message->type) {
    case MSG_SET_VRING_ENABLE:
        queue->enabled = value;
        break;
    case MSG_SET_VRING_NUM:
        queue->reseed |= queue->has_run && queue->size != value;
        queue->size = value;
        break;
    case MSG_SET_VRING_ADDR:
        queue->addresses[RING_DESCRIPTORS] = message->addresses.descriptors;
        queue->addresses[RING_DRIVER_AREA] = message->addresses.driver_area;
        queue->addresses[RING_DEVICE_AREA] = message->addresses.device_area;
        queue->has_addresses = true;
        queue->ring_refused = false;
        break;
    case MSG_SET_VRING_BASE:
        /* Not every front end sets a packed ring's upper half, so only our own is believed. */
        if (value != base_of(session, queue))
            queue->position = (struct ring_position){value, value};
        queue->reseed = queue->has_run;
        queue->broken = false;
        break;
    case MSG_GET_VRING_BASE:
        close_fd(&queue->kick_fd);
        queue->started = queue->broken = false;
        message->state.value = base_of(session, queue);
        message->size = sizeof(message->state);
        note_stopped_device(session);
        break;
    }
    if (cut)
        session_start_queues(session);
    else
        start_queue(session, index);
    if (message->type == MSG_SET_VRING_ENABLE && value && index > 0 &&
        session->controller->ops->handler(session->controller, 0)->starts_last)
        start_queue(session, 0);
}
