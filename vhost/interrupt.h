/* When to interrupt a guest. On the queue's reactor. */
#pragma once

#include "vhost/queue.h"

/* For each reactor. */
void interrupts_start(void);
void interrupts_stop(void);

void interrupt_raise(struct vhost_queue *queue);
/* After `count` requests were published, and a full barrier. Decides, and may put the interrupt
 * off. */
void interrupt_after_publish(struct vhost_queue *queue, unsigned count);
/* Raises what those calls have decided on. */
void interrupts_flush(void);
/* Raises at once one that was put off. */
void interrupt_settle(struct vhost_queue *queue);
