/*
 * Moves running queues between reactors, on request and to balance their load. Unless noted, these
 * functions need the control lock.
 */
#pragma once

#include "vhost/session/session.h"

#define BALANCER_PERIOD_DEFAULT_MS 1000

struct queue_report {
    struct vhost_controller *controller;
    int session_id;
    unsigned index;
    struct reactor *reactor;
    uint64_t requests; /* since the session began */
    bool pinned;
};

/* These two refuse with -EBUSY, rather than wait long, while a session is draining. */
int balancer_list(struct vhost_controller *controller,
                  void (*report)(const struct queue_report *queue, void *context), void *context,
                  struct error *error);
/*
 * Moves a queue of every session that runs it, and pins it there. With no `reactor`, it stays, and
 * is the balancer's to move again.
 */
int balancer_move(struct vhost_controller *controller, unsigned index, struct reactor *reactor,
                  struct error *error);

/* Sets how often the load is balanced. A period of 0 turns balancing off. */
void balancer_set_period(uint32_t period_ms);
uint32_t balancer_period(void);

/* These start and stop the balancer's thread. The caller must not hold the control lock. */
void balancer_start(void);
void balancer_stop(void);
