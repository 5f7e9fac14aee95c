/*
 * Descriptors that came with a message which a hook has dealt with by itself. The library does
 * not close those, and does not say where it keeps them: they follow the message, at a distance
 * that changes between releases. So the distance is measured, with a message of our own.
 */
#pragma once

#include "vhost/protocol.h"

/* Sends the measuring message on a connection whose pre hook calls strays_measure(). */
void strays_send_probe(int fd);
/* The rest are for a pre hook, with the library's message. */
void strays_measure(struct vhost_message *message);
/* The first descriptor, or -1. It stays the library's. */
int strays_peek(struct vhost_message *message);
/* Returns how many there were. */
unsigned strays_close(struct vhost_message *message);
