/*
 * Sockets, message framing and descriptor passing. A daemon is linked with one transport, from a
 * folder of vhost/transport/. What messages mean is in vhost/session/message.h. These functions
 * need the control lock.
 */
#pragma once

#include "base/error.h"

struct vhost_controller;

extern const struct transport_traits {
    const char *name; /* as --transport has it */
    unsigned controllers_max, connections_max, queues_max;
    /* What it offers beside those that every transport does. */
    uint64_t features, protocol_features;
} transport_traits;

int transport_start(struct error *error);
/* Once every controller is closed. */
void transport_stop(void);

/* Listens at the controller's path, or begins to connect to it. */
int transport_open(struct vhost_controller *controller, struct error *error);
/* For one that is `closing`. Removes the socket, and waits for the sessions that are left to end.
 */
void transport_close(struct vhost_controller *controller);

/* Passes a change of the configuration space on. */
void transport_announce(struct vhost_controller *controller);
