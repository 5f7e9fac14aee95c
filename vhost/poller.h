/* Serves all the virtqueues of each reactor. */
#pragma once

#include "vhost/queue.h"

#define POLLER_QUEUES_MAX 8192

/* Off the reactors. */
void pollers_start(void);
void pollers_stop(void);
/* Among the reactors whose index is set in `allowed`, one with the fewest queues. */
struct reactor *poller_choose(uint64_t allowed);
unsigned poller_queue_count(const struct reactor *reactor);
/* A place for one queue. */
int poller_reserve(struct reactor *reactor, struct error *error);
void poller_unreserve(struct reactor *reactor);

/* On the reactor. A stopped queue leaves once it has drained, and signals queue->stopped. */
void poller_add_queue(void *queue);
void poller_poke_queue(void *queue);
void poller_stop_queue(void *queue);
