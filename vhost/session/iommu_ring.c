#include "vhost/session/iommu_ring.h"

#include <stdlib.h>

void iommu_flush(struct session_iommu *iommu)
{
    free(iommu->table);
    iommu->table = must_alloc(sizeof(*iommu->table));
    iommu->removals++;
}

static uint64_t part_bytes(const struct vhost_session *session, const struct session_queue *queue,
                           enum ring_part part)
{
    return MAX(ring_part_bytes(session->features, queue->size, part), 1);
}

/* `pages` has an entry for each page that the part reaches into, or is NULL. */
static int place_part(const struct vhost_session *session, const struct session_queue *queue,
                      enum ring_part part, uintptr_t *pages, struct iotlb_miss *miss)
{
    uint64_t start = queue->addresses[part], total = part_bytes(session, queue, part), bytes, place;
    bool writable =
        part == RING_DEVICE_AREA || (part == RING_DESCRIPTORS && session_is_packed(session));

    for (uint64_t done = 0; done < total; done += bytes) {
        uint64_t skew = (start + done) % RING_PAGE_BYTES;

        *miss = (struct iotlb_miss){start + done, writable};
        bytes = MIN(total - done, RING_PAGE_BYTES - skew);
        if (!iotlb_translate(session->iommu.table, *miss, &bytes, &place))
            return -EAGAIN;
        if (!pages)
            continue;

        uintptr_t host = (uintptr_t)guest_memory_at_front_end(&session->memory, place, bytes);
        uintptr_t *page = &pages[(start % RING_PAGE_BYTES + done) / RING_PAGE_BYTES];
        if (!host || host % RING_PAGE_BYTES != skew || (*page && *page != host - skew))
            return -EINVAL;
        *page = host - skew;
    }
    return 0;
}

int iommu_place_ring(struct vhost_session *session, unsigned index, struct ring_setup *ring,
                     struct error *error)
{
    struct session_queue *queue = &session->queues[index];
    uint64_t *places[RING_PARTS] = {&ring->descriptors, &ring->driver_area, &ring->device_area};
    size_t count = 1; /* so that no place is NULL */
    int rc = 0;

    for (enum ring_part part = 0; part < RING_PARTS; part++) {
        uint64_t skew = queue->addresses[part] % RING_PAGE_BYTES;

        *places[part] = count * RING_PAGE_BYTES + skew;
        count += howmany(skew + part_bytes(session, queue, part), RING_PAGE_BYTES);
    }
    free(queue->ring_pages);
    ring->pages = queue->ring_pages = must_alloc(count * sizeof(*queue->ring_pages));
    for (enum ring_part part = 0; part < RING_PARTS && rc == 0; part++)
        rc = place_part(session, queue, part, queue->ring_pages + *places[part] / RING_PAGE_BYTES,
                        &(struct iotlb_miss){0});
    return rc < 0
               ? fail(error, rc, "the IOMMU does not put its ring on whole pages of guest memory")
               : 0;
}

bool iommu_lacks_ring(const struct vhost_session *session, unsigned index, struct iotlb_miss *miss)
{
    const struct session_queue *queue = &session->queues[index];

    if (queue->running || queue->ring_refused || !session_may_start(session, index))
        return false;
    for (enum ring_part part = 0; part < RING_PARTS; part++)
        if (place_part(session, queue, part, NULL, miss) < 0)
            return true;
    return false;
}

bool iommu_owes_rings(const struct vhost_session *session)
{
    for (unsigned i = 0; i < session->queue_count && session_has_iommu(session); i++)
        if (iommu_lacks_ring(session, i, &(struct iotlb_miss){0}))
            return true;
    return false;
}

bool iommu_ring_touches(const struct vhost_session *session, const struct session_queue *queue,
                        struct iotlb_entry range)
{
    for (enum ring_part part = 0; part < RING_PARTS; part++)
        if (queue->addresses[part] <= range.last &&
            queue->addresses[part] + (part_bytes(session, queue, part) - 1) >= range.first)
            return true;
    return false;
}
