/*
 * Stops that do not wait for remote storage (bdev/remote.h). Its requests are cut off and put back
 * into the ring unanswered, as though they had never been taken. So the guest sees no error: after
 * a reset they are gone with the ring, and whoever starts the same ring next takes them again.
 *
 * Off the reactors, for queues that have been told to stop.
 */
#pragma once

#include "bdev/remote.h"
#include "vhost/queue.h"

/* This one is also for a queue that runs. */
bool cut_off_is_due(struct vhost_queue *queue);
/* The queue answers no more requests. */
void cut_off_begin(struct vhost_queue *queue);
/* After that, and until the queue has stopped: a request may have been held back on its way. */
void cut_off_requests(struct vhost_queue *queue);
/* Once it has stopped. Puts the unanswered requests back, and moves the ring's position back. */
void cut_off_finish(struct vhost_queue *queue);

static inline struct bdev_span requests_of(const struct vhost_queue *queue)
{
    return (struct bdev_span){queue->pages, queue->page_bytes};
}
