/* Whole messages over a stream socket, with their descriptors. No call waits past a deadline. */
#pragma once

#include "base/clock.h"
#include "base/error.h"
#include "vhost/ring/protocol.h"

/* For the rest of a message that has begun, and for room to send one. */
#define WIRE_DEADLINE_NS NS_PER_S

/*
 * Returns 1 with a message, whose payload is zeros past its size; 0 if none has begun; -EPIPE if
 * the peer has hung up; or another negative errno. Only with 1 are there descriptors to close.
 */
int wire_receive(int socket, struct envelope *envelope, struct error *error);
/*
 * Sends a message, whose descriptors stay the caller's. It returns -EPIPE if the peer has hung up.
 */
int wire_send(int socket, const struct envelope *envelope, uint64_t timeout_ns,
              struct error *error);
