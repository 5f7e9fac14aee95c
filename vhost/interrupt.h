/* When to interrupt a guest. On the queue's reactor. */
#pragma once

#include "vhost/queue.h"

void interrupt_raise(struct vhost_queue *queue);

/*
 * After `count` requests were published, and a full barrier. Returns true when it has put an
 * interrupt off, and interrupt_raise() is owed at queue->interrupt.not_before.
 */
bool interrupt_after_publish(struct vhost_queue *queue, unsigned count, uint64_t now);
