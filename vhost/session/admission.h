/*
 * Which front ends each controller has. This has a lock of its own that is never held over a wait,
 * so it answers while a session holds the controller's lock to drain. Reactors must not call these
 * functions.
 *
 * A controller lives for as long as it has a session, from session_admit() to session_leave().
 */
#pragma once

#include "vhost/session/session.h"

/*
 * Admits a new session, without waiting. If the controller does not accept the peer, it logs that
 * and returns false.
 */
bool session_admit(struct vhost_session *session);
/*
 * Waits, for as long as that takes, until older sessions whose front ends have gone have ended
 * their I/O: a late write of theirs must not land on top of a new one.
 */
void session_await_departures(const struct vhost_session *session);
/* Waits as session_await_departures() does, and then opens the session. */
void session_join(struct vhost_session *session);
/* Closes a session that has joined, which waits for its I/O. */
void session_leave(struct vhost_session *session);

struct session_summary {
    int id;
    struct ucred peer;
    unsigned running_queues;
    bool set_up, awaits_disk;
    bool negotiated;      /* an older QEMU that overlooks a restart skips the handshake */
    bool has_read_config; /* since the configuration space last changed */
    uint64_t features;
};

/* Fills in a summary of each admitted session, and returns how many there are. */
unsigned admission_list(const struct vhost_controller *controller,
                        struct session_summary sessions[CONTROLLER_SESSIONS_MAX]);
/* Counts the sessions. If all of their front ends have gone, it gives them a second to leave. */
unsigned admission_count_staying(const struct vhost_controller *controller);
void admission_set_access(struct vhost_controller *controller, const struct access *access);
/* Signals each session's wake_fd. */
void admission_wake(const struct vhost_controller *controller);

/*
 * Stops admitting sessions. Without `force` it returns false, and changes nothing, if there is one.
 */
bool admission_close(struct vhost_controller *controller, bool force);
/* Shuts each session's socket down. */
void admission_hang_up(const struct vhost_controller *controller);
/* Shuts each session's socket down, and waits until all have left. */
void admission_expel(struct vhost_controller *controller);
