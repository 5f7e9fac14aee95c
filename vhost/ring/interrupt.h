/* Decides when to interrupt a guest, and coalesces interrupts. It runs on the queue's reactor. */
#pragma once

#include "vhost/ring/queue.h"

/* Each reactor calls these once, to set up and to free its own state. */
void interrupts_start(void);
void interrupts_stop(void);

/* Interrupts the guest, whether or not its driver has asked for that. */
void interrupt_raise(struct vhost_queue *queue);
/*
 * Decides whether the driver wants an interrupt, which coalescing may delay. The caller has
 * published `count` requests, and then made a full barrier.
 */
void interrupt_after_publish(struct vhost_queue *queue, unsigned count);
/*
 * After each turn, with the number of queues that its harvest looked at. Raises what those calls
 * have decided on once the harvest has been round all busy queues, or has taken too long over it.
 */
void interrupts_end_turn(unsigned queues_seen, unsigned busy_queues);
/* Returns whether interrupts are still to be raised, in which case the reactor must not sleep. */
bool interrupts_are_held(void);
/* Raises any delayed interrupt now. The queue's call descriptor may be closed afterwards. */
void interrupt_flush(struct vhost_queue *queue);
