/*
 * Stops that wait for stuck storage only where they must (bdev/core/cancel.h). Other requests are
 * put back into the ring unanswered, as though they had never been taken. So the guest sees no
 * error: after a reset they are gone with the ring, and whoever starts the same ring next takes
 * them again.
 *
 * Requests that have run to their end meanwhile are answered, since not all of them can run twice.
 */
#pragma once

#include "bdev/core/remote.h"
#include "vhost/ring/queue.h"

struct vhost_session;

/*
 * Off the reactors, for a queue that has been told to stop. Returns true if it had to cut requests
 * off. Then every queue of the session has stopped, since a SCSI command can wait for another's.
 */
bool cut_off_if_stuck(struct vhost_session *session, struct vhost_queue *stopping);

static inline struct bdev_span requests_of(const struct vhost_queue *queue)
{
    return (struct bdev_span){queue->pages, queue->page_bytes};
}
