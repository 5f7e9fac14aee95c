/* The event queue of virtio-scsi (5.6.6.3). Its buffers stay in the ring until there is news. */
#include "base/iov.h"
#include "vhost/scsi/virtio/controller.h"

#define CAPACITY_CHANGED 0x092a /* the sense code, with its qualifier above it */

void vhost_scsi_announce(struct vhost_scsi *scsi, enum scsi_change change, unsigned target,
                         unsigned lun)
{
    struct scsi_events *events = &scsi->events;

    /* A guest that comes later scans for itself, and old news would mislead it. */
    if (!load_relaxed(&scsi->controller.session_count)) {
        store_release(&events->taken, events->added);
        return;
    }
    if (events->added - load_acquire(&events->taken) == SCSI_EVENTS_MAX) {
        store_release(&events->missed, true);
    } else {
        store_relaxed(&events->ring[events->added % SCSI_EVENTS_MAX],
                      change << 16 | target << 8 | lun);
        store_release(&events->added, events->added + 1);
    }
    vhost_controller_poke(&scsi->controller, SCSI_EVENT_QUEUE);
}

static unsigned wanted(struct vhost_queue *queue)
{
    const struct scsi_events *events = &scsi_of(queue->controller)->events;

    return load_relaxed(&events->added) != load_relaxed(&events->taken) ||
           load_relaxed(&events->missed);
}

/* In a migration, two sessions can be taking at once. */
static bool take(struct scsi_events *events, uint32_t *entry)
{
    uint32_t taken = load_acquire(&events->taken);

    do {
        if (taken == load_acquire(&events->added))
            return false;
        *entry = load_relaxed(&events->ring[taken % SCSI_EVENTS_MAX]);
    } while (!__atomic_compare_exchange_n(&events->taken, &taken, taken + 1, false,
                                          __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE));
    return true;
}

/* The next event of a kind that the driver has asked for, or one that says that there is none. */
static struct virtio_scsi_event next_event(struct scsi_events *events, uint64_t features)
{
    for (uint32_t entry; take(events, &entry);) {
        enum scsi_change change = entry >> 16;
        bool resized = change == SCSI_LUN_RESIZED;

        if (features & BIT(resized ? VIRTIO_SCSI_F_CHANGE : VIRTIO_SCSI_F_HOTPLUG))
            return (struct virtio_scsi_event){
                .event = resized ? VIRTIO_SCSI_T_PARAM_CHANGE : VIRTIO_SCSI_T_TRANSPORT_RESET,
                .lun = {1, entry >> 8, 0, entry},
                .reason = resized                    ? CAPACITY_CHANGED
                          : change == SCSI_LUN_ADDED ? VIRTIO_SCSI_EVT_RESET_RESCAN
                                                     : VIRTIO_SCSI_EVT_RESET_REMOVED,
            };
    }
    bool missed = __atomic_exchange_n(&events->missed, false, __ATOMIC_ACQ_REL);
    return (struct virtio_scsi_event){.event = missed ? VIRTIO_SCSI_T_EVENTS_MISSED
                                                      : VIRTIO_SCSI_T_NO_EVENT};
}

static void execute(struct vhost_request *request)
{
    struct vhost_queue *queue = request->queue;

    if (!vhost_scsi_can_answer(request, sizeof(struct virtio_scsi_event))) {
        vhost_request_abandon(request, "a buffer has no room for an event");
        return;
    }
    struct virtio_scsi_event event =
        next_event(&scsi_of(queue->controller)->events, queue->features);
    vhost_request_end(request, iov_scatter(request->iov + request->out_count, request->in_count, 0,
                                           &event, sizeof(event)));
}

const struct queue_handler scsi_event_handler = {
    .request_bytes = sizeof(struct vhost_request), .execute = execute, .wanted = wanted};
