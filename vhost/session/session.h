/*
 * One front end's connection to a controller: what it has set up, and a state machine for each of
 * its queues. A queue runs when it has been given a kick descriptor and is enabled, whatever the
 * others do, since firmware starts only one. A change to anything that a running queue uses drains
 * it first, and starts it again afterwards.
 *
 * All of these need the controller's lock. None runs on a reactor.
 */
#pragma once

#include "vhost/session/state.h"

/* Adds the session to its controller's list. */
void session_open(struct vhost_session *session);
/* Waits for the session's I/O, and gives back all that the front end shared. */
void session_close(struct vhost_session *session);
/* Forgets all about the queues but their call descriptors. Memory stays: it is not sent again. */
void session_reset(struct vhost_session *session);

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
