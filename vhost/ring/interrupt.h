/* When to interrupt a guest. On the queue's reactor. */
#pragma once

#include "vhost/ring/queue.h"

/* For each reactor. */
void interrupts_start(void);
void interrupts_stop(void);

void interrupt_raise(struct vhost_queue *queue);
/* After `count` requests were published, and a full barrier. Decides, and may put the interrupt
 * off. */
void interrupt_after_publish(struct vhost_queue *queue, unsigned count);
/*
 * After each turn, with the number of queues that its harvest looked at. Raises what those calls
 * have decided on once the harvest has been round all busy queues, or has taken too long over it.
 */
void interrupts_end_turn(unsigned queues_seen, unsigned busy_queues);
bool interrupts_are_held(void);
/* Raises at once any that was put off, after which the queue's descriptor may be closed. */
void interrupt_flush(struct vhost_queue *queue);
