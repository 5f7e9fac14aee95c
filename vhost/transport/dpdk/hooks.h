/*
 * A session's messages, through librte_vhost's hooks. Those without descriptors end in the first
 * hook, so the library never learns where the rings are. Only it can get at descriptors: it handles
 * the rest, and the second hook takes our own copies of what it has received.
 */
#pragma once

#include <rte_vhost.h>

#include "vhost/session/session.h"

/* All but `session` and `has_channel` belong to the library's thread. */
struct connection {
    int device; /* the library's id */
    bool has_channel;
    struct vhost_message message; /* the one being handled, as it arrived */
    struct vhost_session session;
};

enum rte_vhost_msg_result connection_before(struct connection *connection,
                                            struct vhost_message *message);
enum rte_vhost_msg_result connection_after(struct connection *connection);
/* Any thread, while the connection lasts. Tells the front end, if it has not been told. */
void connection_announce_config(struct connection *connection);
