/*
 * Finds a session's rings behind its guest's IOMMU (iommu.h). All of this runs with the
 * controller's lock.
 */
#pragma once

#include "vhost/session/state.h"

/* Forgets all translations. No queue of the session may be running. */
void iommu_flush(struct session_iommu *iommu);
/*
 * Gives a stopped queue's ring its table of pages. It returns -EAGAIN while a translation is
 * lacking.
 */
int iommu_place_ring(struct vhost_session *session, unsigned index, struct ring_setup *ring,
                     struct error *error);

/*
 * Returns whether a queue would run but for a translation that has yet to be asked for, or to come.
 */
bool iommu_owes_rings(const struct vhost_session *session);

/* Returns whether that holds for this queue. `miss` is then the first translation that it lacks. */
bool iommu_lacks_ring(const struct vhost_session *session, unsigned index, struct iotlb_miss *miss);
/* Returns whether any part of the queue's ring lies in this range of the driver's addresses. */
bool iommu_ring_touches(const struct vhost_session *session, const struct session_queue *queue,
                        struct iotlb_entry range);
