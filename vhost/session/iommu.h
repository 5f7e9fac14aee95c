/*
 * A session behind a guest's IOMMU (vhost-user, "IOMMU support"). Rings and buffers are then named
 * by the driver's addresses, and we may touch only what the front end has translated for us. What
 * is lacking is asked for, one address at a time. With the controller's lock.
 */
#pragma once

#include "vhost/ring/iotlb.h"
#include "vhost/ring/ring.h"

struct vhost_session;

struct session_iommu {
    struct iotlb *table;
    uint64_t removals; /* grows whenever translations are taken back */
    struct {
        struct iotlb_miss wanted;
        unsigned queue;
        uint64_t removals;
    } asked;
};

/* Forgets all translations. No queue of the session may be running. */
void iommu_flush(struct session_iommu *iommu);
/*
 * Applies an IOTLB update or invalidation. When it returns, no invalidated address is in use: if a
 * ring or a request was using one, it has waited for the session's I/O.
 */
int iommu_apply(struct vhost_session *session, const struct vhost_message *message,
                struct error *error);
/* Gives a stopped queue's ring its table of pages. -EAGAIN while a translation is lacking. */
int iommu_place_ring(struct vhost_session *session, unsigned index, struct ring_setup *ring,
                     struct error *error);

/* Whether a queue would run but for a translation that has yet to be asked for, or to come. */
bool iommu_owes_rings(const struct vhost_session *session);

/*
 * Tells the transport which translation to ask the front end for, or returns false if none is
 * lacking. After true, iommu_answered() must follow.
 */
bool iommu_next_miss(struct vhost_session *session, struct iotlb_miss *miss);
/* The front end has sent all that it will for that miss. What is still lacking is refused. */
void iommu_answered(struct vhost_session *session);
