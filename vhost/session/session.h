/*
 * One front end's connection to a controller: what it has set up, and a state machine for each of
 * its queues. A queue runs when it has been given a kick descriptor and is enabled, whatever the
 * others do, since firmware starts only one. A change to anything that a running queue uses drains
 * it first, and starts it again afterwards.
 *
 * All of these need the controller's lock. None runs on a reactor.
 */
#pragma once

#include <sys/socket.h>

#include "vhost/ring/inflight.h"
#include "vhost/session/controller.h"
#include "vhost/session/iommu.h"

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

/* Adds the session to its controller's list. */
void session_open(struct vhost_session *session);
/* Waits for the session's I/O, and gives back all that the front end shared. */
void session_close(struct vhost_session *session);
/* Forgets all about the queues but their call descriptors. Memory stays: it is not sent again. */
void session_reset(struct vhost_session *session);

/* Returns whether the front end has done all that it must for the queue to run. */
bool session_may_start(const struct vhost_session *session, unsigned index);
/*
 * Stops all running queues. It has no deadline, because their I/O may still touch guest memory, but
 * it cancels stuck requests where that is safe (vhost/session/cut_off.h).
 */
void session_stop_queues(struct vhost_session *session);
/* Starts each queue that may run. One that cannot start is logged, and stays stopped. */
void session_start_queues(struct vhost_session *session);
/*
 * Drains a running queue and starts it on `reactor`, as vhost_queue_try_stop() describes. It
 * returns false, and leaves the queue where it is, if that reactor is full or the time runs out.
 */
bool session_move_queue(struct vhost_session *session, unsigned index, struct reactor *reactor,
                        bool unthrottle, uint64_t timeout_ns);

/* Sets the negotiated virtio features. A change stops the queues and starts them again. */
void session_set_features(struct vhost_session *session, uint64_t features);
/* Applies a checked message about one queue. It turns GET_VRING_BASE into its reply. */
void session_apply_to_queue(struct vhost_session *session, struct vhost_message *message);

/* The session takes ownership of the mapping or descriptor, and releases the one it had. */
void session_set_inflight(struct vhost_session *session, struct inflight_area area);
void session_set_log(struct vhost_session *session, struct dirty_log log);
void session_set_kick(struct vhost_session *session, unsigned index, int fd);
void session_set_call(struct vhost_session *session, unsigned index, int fd);
