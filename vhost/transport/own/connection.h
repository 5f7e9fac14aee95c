/* A session and its sockets: the front end's requests, and ours on the back-end channel. */
#pragma once

#include "vhost/session/session.h"

/* One thread at a time serves it. */
struct connection {
    int events;         /* an epoll descriptor: readable when there is something to do */
    int channel;        /* -1 until the front end has given one */
    bool awaits_answer; /* to an IOTLB miss. The channel is then among the events */
    bool has_joined;
    bool is_idle; /* passes the connection from one thread to the next */
    struct vhost_session session;
};

/*
 * Takes the socket over, without waiting. It returns NULL if the controller does not admit the
 * peer.
 */
struct connection *connection_create(struct vhost_controller *controller, int socket);
/* Does the next thing that is due, if any. It returns false when the connection is over. */
bool connection_serve(struct connection *connection);
/* Waits for the session's I/O, and only then closes the socket. It follows connection_serve(). */
void connection_destroy(struct connection *connection);
