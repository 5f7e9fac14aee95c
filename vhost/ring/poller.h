/* Serves all the virtqueues of each reactor. */
#pragma once

#include "vhost/ring/queue.h"

/* Off the reactors. */
void pollers_start(void);
void pollers_stop(void);

/* On the queue's reactor. */
void poller_add_queue(void *queue);
void poller_poke_queue(void *queue);
/* The queue takes no more requests. Once it has drained it leaves, and signals queue->stopped. */
void poller_drain_queue(void *queue);
/* The same, but with no wait for rate limits. */
void poller_stop_queue(void *queue);
/* Takes either back, unless the queue has left. */
void poller_keep_queue(void *queue);

/*
 * On any reactor, from a message or from a timer. Whether the controller's queues
 * here that have this handler have executed all that was available when they first saw `ticket`.
 * A later question has a higher ticket, from 1. What a draining queue leaves in its ring does not
 * count, nor does a broken queue's.
 */
bool poller_has_caught_up(const struct vhost_controller *controller,
                          const struct queue_handler *handler, uint64_t ticket);
