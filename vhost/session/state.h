/* What a front end has set up on one connection. vhost/session/session.h has what changes it. */
#pragma once

#include <sys/socket.h>

#include "vhost/ring/inflight.h"
#include "vhost/session/device.h"

struct session_iommu {
    struct iotlb *table;
    uint64_t removals; /* grows whenever translations are taken back */
    struct {
        struct iotlb_miss wanted;
        unsigned queue;
        uint64_t removals;
    } asked;
};

struct session_queue {
    uint32_t size;
    uint64_t addresses[RING_PARTS];
    struct ring_position position;
    int kick_fd, call_fd;
    bool has_addresses, started, enabled;
    bool broken;       /* not to run until it is set up again */
    bool ring_refused; /* by the guest's IOMMU, which is not to be asked again */
    bool has_run;
    /* We stopped it cleanly and were then told a position, which outranks the in-flight record. */
    bool reseed;
    struct vhost_queue *running;
    uintptr_t *ring_pages; /* behind an IOMMU; see ring_at() */

    struct reactor *reactor; /* chosen at its first start */
    bool pinned;             /* by the operator */
    uint64_t earlier_requests, surveyed_requests;
};

/*
 * A session starts as all zeros. Most of it is never touched, so it comes from staggered_alloc().
 */
struct vhost_session {
    /* Fixed. The transport sets these before session_admit(). */
    struct vhost_controller *controller;
    struct ucred peer; /* `pid` is 0 when it is unknown, or outside our PID namespace */
    int socket;        /* to see that the front end has gone, and to hang up; may be -1 */
    int wake_fd;       /* an eventfd for when there is something to send; may be -1 */

    int id; /* unique among the sessions that are open */
    TAILQ_ENTRY(vhost_session) link, admitted_link;

    /* These may be read with no lock. */
    unsigned running_count;
    bool set_up;      /* the front end has started a queue on this connection */
    bool awaits_disk; /* see vhost/session/holder.h */
    bool guest_runs;  /* see vhost/ring/hold.h */
    /* Versions of the controller's configuration space. A new session has read none. */
    uint64_t version_read, version_announced;
    uint64_t protocol_features, features;

    uint8_t status;
    struct hold *hold;
    struct inflight_area inflight;
    struct dirty_log log;
    struct session_iommu iommu;
    uint64_t memory_grace_end; /* see struct queue_setup */
    unsigned queue_count;      /* the front end has named no others */
    uint32_t running_entries;
    struct guest_memory memory;
    struct session_queue queues[VHOST_QUEUES_MAX];
};

static inline bool session_is_packed(const struct vhost_session *session)
{
    return session->features & BIT(VIRTIO_F_RING_PACKED);
}

static inline bool session_has_iommu(const struct vhost_session *session)
{
    return session->features & BIT(VIRTIO_F_ACCESS_PLATFORM);
}

static inline bool session_queue_is_enabled(const struct vhost_session *session,
                                            const struct session_queue *queue)
{
    return queue->enabled || !(session->features & FEATURE_PROTOCOL);
}

/* QEMU asks for a log even where none was offered, to measure the rate of dirtying. */
static inline bool session_is_logging(const struct vhost_session *session)
{
    return session->features & session->controller->features & FEATURE_LOG_ALL;
}

/* Returns whether the front end has done all that it must for the queue to run. */
static inline bool session_may_start(const struct vhost_session *session, unsigned index)
{
    const struct session_queue *queue = &session->queues[index];

    return queue->started && session_queue_is_enabled(session, queue) && queue->has_addresses &&
           !queue->broken && !session->awaits_disk && session->memory.count &&
           (!session_is_logging(session) || session->log.bits) &&
           !load_relaxed(&session->controller->closing);
}
