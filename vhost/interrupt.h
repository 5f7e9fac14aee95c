/* When to interrupt a guest. On the queue's reactor. */
#pragma once

#include "vhost/queue.h"

void interrupt_raise(struct vhost_queue *queue);
/* After `count` requests were published, and a full barrier. May put the interrupt off. */
void interrupt_after_publish(struct vhost_queue *queue, unsigned count);
/* Raises at once one that was put off. */
void interrupt_settle(struct vhost_queue *queue);
