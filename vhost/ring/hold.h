/*
 * Why a queue that has work does not take it. All of this runs on the queue's reactor.
 *
 * - A rate limit that an earlier stop overdrew: see struct queue_hold.
 * - An address that a deferred request lacks. The IOMMU is asked for it. Or the front end has just
 *   removed a memory region, as it also does to replace one, and the address may return.
 * - The guest may be gone. QEMU starts the rings again when it reconnects, even on the source of a
 *   migration that has ended, and what was left in them would overwrite the destination's newer
 *   data. So while *setup.guest_runs is false, nothing is served until a driver adds a request.
 */
#pragma once

#include "vhost/ring/queue.h"

/* Is called as the queue starts. It sets hold_timer for as long as the queue must take nothing. */
void hold_start(struct vhost_queue *queue);
/*
 * Makes the first deferred request wait for the address that it lacks at `step` of its descriptor
 * walk. `miss` is what to ask the IOMMU for, or NULL if the IOMMU cannot help.
 */
void hold_for_address(struct vhost_queue *queue, const struct iotlb_miss *miss, unsigned step);
