/*
 * The threads that serve connections. A connection has one to itself while it has something to do,
 * so it may wait for its disk or its front end and hold up no other. An idle one has none.
 */
#pragma once

#include "vhost/transport/own/connection.h"

int workers_start(struct error *error);
/* Stops the threads, once every session has left. */
void workers_stop(void);
/*
 * Makes a connection of the socket if the controller admits it, and does not wait. Any thread may
 * call it.
 */
void workers_adopt(struct vhost_controller *controller, int socket);
