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
/* Stops the transport. Every controller must have been closed. */
void transport_stop(void);

/* Listens at the controller's path, or begins to connect to it. */
int transport_open(struct vhost_controller *controller, struct error *error);
/* Removes the socket of a controller that is `closing`, and waits for its sessions to end. */
void transport_close(struct vhost_controller *controller);

/* Tells the controller's front ends that its configuration space has changed. */
void transport_announce(struct vhost_controller *controller);
