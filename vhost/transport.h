/*
 * Sockets, message framing and descriptor passing: all that Ringway asks of librte_vhost. Its one
 * event thread serves every session's messages. These functions need the control lock.
 */
#pragma once

#include "vhost/controller.h"

int transport_start(struct error *error);

int transport_listen(struct vhost_controller *controller, gid_t group, struct error *error);
/* Removes the socket, and closes the sessions that are left. The controller is `closing`. */
void transport_close(struct vhost_controller *controller);

struct session_summary {
    int id;
    unsigned running_queues;
    pid_t pid; /* of the process that connected; 0 if it is outside our PID namespace */
};

/* Does not wait for a session that is draining. */
unsigned transport_list_sessions(const struct vhost_controller *controller,
                                 struct session_summary sessions[CONTROLLER_SESSIONS_MAX]);

/* Has the event thread look at new sockets and at changed configuration spaces. Does not wait. */
void transport_wake(void);
