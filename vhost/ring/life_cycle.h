/* Starts and stops queues. These run off the reactors; a queue's work is in poller.c. */
#pragma once

#include "vhost/ring/queue.h"

/*
 * Opens the ring and has `reactor` poll it, starting with any requests that the in-flight record
 * lists. `setup` is copied, but what it points to must outlive the queue. On failure it returns
 * NULL.
 */
struct vhost_queue *vhost_queue_start(const struct queue_setup *setup, struct reactor *reactor,
                                      struct error *error);
/* Switches to another descriptor, and raises an interrupt that the old one may have swallowed. */
void vhost_queue_set_call_fd(struct vhost_queue *queue, int fd);
/* Makes the reactor look at the queue, even if it sleeps. */
void vhost_queue_poke(struct vhost_queue *queue);
/*
 * Makes the queue take no more requests, and releases its throttled ones. It does not wait for
 * them, so several queues can drain at once. vhost_queue_finish_stop() must follow.
 */
void vhost_queue_begin_stop(struct vhost_queue *queue);
/*
 * Drains the queue so that it can move to another reactor. With `unthrottle` it does not wait for
 * rate limits. If the time runs out, the queue goes on as before and the result is false. Otherwise
 * vhost_queue_finish_stop() must follow, and then a new start unless the queue is broken.
 */
bool vhost_queue_try_stop(struct vhost_queue *queue, bool unthrottle, uint64_t timeout_ns);

/* What a stopped queue leaves for its next start. */
struct queue_remains {
    struct ring_position position;
    uint64_t requests;
    struct queue_hold hold;
    bool broken;
};

/* Waits for a stop, and returns false if the time runs out. A long wait is logged now and then. */
bool vhost_queue_await_stop(struct vhost_queue *queue, uint64_t timeout_ns);
/* Waits, however long it takes, until no I/O can touch guest memory, and frees the queue. */
struct queue_remains vhost_queue_finish_stop(struct vhost_queue *queue);
