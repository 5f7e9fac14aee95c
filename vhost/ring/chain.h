/* Turns a request's descriptors into buffers. On the queue's reactor. */
#pragma once

#include "vhost/ring/queue.h"

enum chain_result {
    CHAIN_READY,
    CHAIN_LATER,     /* it lacks room or an address: defer it, and try again on may_retry */
    CHAIN_ABANDONED, /* it was malformed, and has been passed to vhost_request_abandon() */
};

/* For a request that was just taken. Starts fetching what its first descriptor leads to. */
void chain_prefetch(struct vhost_request *request);
/* After chain_prefetch(). Fills in the request's buffers, and starts fetching both of its ends. */
enum chain_result chain_resolve(struct vhost_request *request);
/* The same, faster, for as many as have the commonest shape. Returns how many are ready. */
unsigned chain_resolve_simple(struct vhost_request *const *requests, unsigned count);
/* During a migration, when the request has ended: marks its writable buffers as dirty. */
void chain_log(const struct vhost_request *request);
/* For one that is ready: whether it reaches into a range of the driver's. Adds its cost to *steps.
 */
bool chain_touches(const struct vhost_request *request, uint64_t first, uint64_t last,
                   unsigned *steps);
/* Gives back the request's overflow chunks. */
void chain_release(struct vhost_request *request);
