/*
 * A session behind a guest's IOMMU (vhost-user, "IOMMU support"). Rings and buffers are then named
 * by the driver's addresses, and we may touch only what the front end has translated for us. What
 * is lacking is asked for, one address at a time. All of this runs with the controller's lock.
 */
#pragma once

#include "vhost/session/state.h"

/*
 * Applies an IOTLB update or invalidation. When it returns, no invalidated address is in use: if a
 * ring or a request was using one, it has waited for the session's I/O.
 */
int iommu_apply(struct vhost_session *session, const struct vhost_message *message,
                struct error *error);
/*
 * Tells the transport which translation to ask the front end for, or returns false if none is
 * lacking. After true, iommu_answered() must follow.
 */
bool iommu_next_miss(struct vhost_session *session, struct iotlb_miss *miss);
/* The front end has sent all that it will for that miss. What is still lacking is refused. */
void iommu_answered(struct vhost_session *session);
