/* What opening a ring of either kind has in common. */
#include "vhost/ring/ring.h"

#include <stdlib.h>

_Static_assert(sizeof(struct split_record) == 16 && sizeof(struct split_entry) == 16 &&
                   sizeof(struct packed_record) == 32 && sizeof(struct packed_entry) == 32,
               "records outlive the daemon, and their layout is the specification's");

size_t ring_record_bytes(bool packed, unsigned size)
{
    return packed ? sizeof(struct packed_record) + size * sizeof(struct packed_entry)
                  : sizeof(struct split_record) + size * sizeof(struct split_entry);
}

size_t ring_part_bytes(uint64_t features, unsigned size, enum ring_part part)
{
    size_t event_bytes = features & BIT(VIRTIO_RING_F_EVENT_IDX) ? sizeof(uint16_t) : 0;

    if (part == RING_DESCRIPTORS)
        return size * sizeof(struct vring_desc);
    if (features & BIT(VIRTIO_F_RING_PACKED))
        return sizeof(struct vring_packed_desc_event);
    return part == RING_DRIVER_AREA
               ? sizeof(struct vring_avail) + size * sizeof(uint16_t) + event_bytes
               : sizeof(struct vring_used) + size * sizeof(struct vring_used_elem) + event_bytes;
}

void *ring_find_part(const struct ring_setup *setup, enum ring_part part, size_t alignment,
                     struct error *error)
{
    uint64_t address =
        (uint64_t[]){setup->descriptors, setup->driver_area, setup->device_area}[part];
    void *found =
        setup->pages
            ? (void *)(uintptr_t)address
            : guest_memory_at_front_end(setup->memory, address,
                                        ring_part_bytes(setup->features, setup->size, part));

    if (found && (uintptr_t)found % alignment == 0)
        return found;
    error_format(error, -EINVAL, "the part of the ring at %#lx is %s", address,
                 found ? "misaligned" : "outside guest memory");
    return NULL;
}

int ring_check_idle(const struct ring *ring, struct error *error)
{
    if (ring->position.available == ring->position.used)
        return 0;
    return fail(error, -EINVAL,
                "it was stopped with requests that were never answered; the guest must reset it");
}

static int newest_first(const void *a, const void *b)
{
    const struct ring_survivor *left = a, *right = b;

    return (left->order < right->order) - (left->order > right->order);
}

void ring_set_recovered(struct ring *ring, struct ring_survivor *survivors, unsigned count)
{
    if (count == 0)
        return;
    qsort(survivors, count, sizeof(*survivors), newest_first);
    ring->recovered = must_alloc(count * sizeof(*ring->recovered));
    ring->recovered_count = count;
    for (unsigned i = 0; i < count; i++)
        ring->recovered[i] = survivors[i].head;
    ring->order = survivors[0].order + 1;
}

int ring_open(struct ring *ring, const struct ring_setup *given, struct error *error)
{
    struct ring_setup setup = *given;

    *ring = (struct ring){.packed = setup.features & BIT(VIRTIO_F_RING_PACKED),
                          .event_index = setup.features & BIT(VIRTIO_RING_F_EVENT_IDX),
                          .size = setup.size,
                          .pages = setup.pages,
                          .position = setup.position};
    if (setup.size == 0 || setup.size > RING_SIZE_MAX)
        return fail(error, -EINVAL, "the ring's size, %u, is not from 1 to %d", setup.size,
                    RING_SIZE_MAX);
    if (!setup.record)
        setup.record = ring->own_record = must_alloc(ring_record_bytes(ring->packed, ring->size));

    int rc = ring_call(open, ring, &setup, error);
    if (rc < 0)
        ring_close(ring);
    ring->announced_used = ring->position.used;
    return rc;
}

void ring_close(struct ring *ring)
{
    if (ring->packed)
        free(ring->pack.links);
    free(ring->recovered);
    free(ring->own_record);
}
