/* A session, with what librte_vhost needs beside it. For vhost/transport/ only. */
#pragma once

#include <rte_vhost.h>

#include "vhost/session.h"

#define FRONT_END_TIMEOUT_S 1

/* All but `session` belong to the event thread. */
struct connection {
    struct vhost_session session; /* its id is the library's */
    int socket;                   /* the library's */
    pid_t pid;                    /* the front end's; fixed before it is listed */
    struct vhost_message message; /* the one being handled, as it arrived */
    uint64_t memory_tables;

    /* Versions of the controller's configuration space. A new session has read none. */
    uint64_t version_read, version_announced;
    bool has_channel;
};

/* On the event thread. */
enum rte_vhost_msg_result connection_before(struct connection *connection,
                                            struct vhost_message *message);
enum rte_vhost_msg_result connection_after(struct connection *connection);
/* Tells the front end if it has yet to hear of a change to the configuration space. */
void connection_announce_config(struct connection *connection);
