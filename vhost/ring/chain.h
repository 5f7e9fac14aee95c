/* Turns a request's descriptors into buffers. All of this runs on the queue's reactor. */
#pragma once

#include "vhost/ring/queue.h"

enum chain_result {
    CHAIN_READY,
    CHAIN_LATER,     /* it lacks room or an address: defer it, and try again on may_retry */
    CHAIN_ABANDONED, /* it was malformed, and has been passed to vhost_request_abandon() */
};

/* Prefetches what the first descriptor of a newly taken request points to. */
void chain_prefetch(struct vhost_request *request);
/* Fills in the request's buffers, and prefetches both of its ends. It follows chain_prefetch(). */
enum chain_result chain_resolve(struct vhost_request *request);
/*
 * A fast path of chain_resolve() for the commonest shape of request. It returns how many requests,
 * from the first on, it has made ready. The caller resolves the rest one by one.
 */
unsigned chain_resolve_simple(struct vhost_request *const *requests, unsigned count);
/* Marks a completed request's writable buffers in the dirty log, during a migration. */
void chain_log(const struct vhost_request *request);
/*
 * Returns whether a ready request uses any of the driver's addresses from `first` to `last`. It
 * adds the work that this took to *steps.
 */
bool chain_touches(const struct vhost_request *request, uint64_t first, uint64_t last,
                   unsigned *steps);
/* Gives back the request's overflow chunks. */
void chain_release(struct vhost_request *request);
