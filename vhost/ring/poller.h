/* The pollers that serve all the virtqueues of each reactor. */
#pragma once

#include "vhost/ring/queue.h"

/*
 * These add and remove the pollers of every reactor, and run off the reactors. All queues must have
 * stopped before pollers_stop().
 */
void pollers_start(void);
void pollers_stop(void);

/* These take a struct vhost_queue, and run on its reactor through reactor_call(). */

/* Starts polling the queue, and raises an interrupt in case the last process lost one. */
void poller_add_queue(void *queue);
/* Marks the queue as busy, so that the next turn looks at it. */
void poller_poke_queue(void *queue);
/*
 * Makes the queue take no more requests. Once it has drained, the poller drops it and signals
 * queue->stopped.
 */
void poller_drain_queue(void *queue);
/* Drains the queue likewise, and lets its throttled requests pass. */
void poller_stop_queue(void *queue);
/* Cancels a drain or a stop, unless the queue has stopped already. */
void poller_keep_queue(void *queue);

/*
 * Returns whether the controller's queues on this reactor that have this handler have executed
 * every request that was available when they were first asked with `ticket`. The caller repeats the
 * call with one ticket until it is true. Tickets start at 1, and a later question has a higher one.
 * What a draining or broken queue leaves in its ring does not count. It may be called on any
 * reactor, from a message or a timer.
 */
bool poller_has_caught_up(const struct vhost_controller *controller,
                          const struct queue_handler *handler, uint64_t ticket);
