/*
 * The memory that a front end keeps for us across a restart, with one in-flight record for each
 * queue. The records are equally far apart. What is in them is in vhost/ring/ring.h. All of this
 * runs off the reactors.
 */
#pragma once

#include "vhost/ring/mapping.h"
#include "vhost/ring/protocol.h"

/* QEMU asks for its queue-size, but a guest may make a ring this large, and with QEMU 10 does. */
#define INFLIGHT_ENTRIES_MIN 1024

/* An area is all zeros when the front end has given none. */
struct inflight_area {
    struct mapping *mapping;
    char *records;
    size_t bytes;
    unsigned queue_count;
};

/* Checks the payload of GET_INFLIGHT_FD or SET_INFLIGHT_FD. */
int inflight_check(const struct vhost_message *message, struct error *error);
/* Turns a checked GET_INFLIGHT_FD into its reply. */
int inflight_create(struct envelope *envelope, bool packed, struct error *error);
/* Maps the area of a checked SET_INFLIGHT_FD. */
int inflight_map(struct inflight_area *area, const struct envelope *envelope, struct error *error);
/* Returns the record of queue `index`, or NULL if the area has no room for it. */
void *inflight_record(const struct inflight_area *area, unsigned index, bool packed, unsigned size);
