/*
 * The driver's side of a packed virtqueue (virtio 1.2, section 2.8). A ring belongs to one thread.
 *
 * A request's buffer id is its slot.
 */
#pragma once

#include <linux/virtio_ring.h>

#include "base/util.h"
#include "perf/chain.h"

#define PACKED_AVAIL (1U << VRING_PACKED_DESC_F_AVAIL)
#define PACKED_USED (1U << VRING_PACKED_DESC_F_USED)
#define PACKED_PHASE (PACKED_AVAIL | PACKED_USED)
#define PACKED_WRAP (1U << VRING_PACKED_EVENT_F_WRAP_CTR)

/* SET_VRING_BASE for a new ring: both positions 0, both wrap counters 1. */
#define PACKED_INITIAL_BASE (PACKED_WRAP << 16 | PACKED_WRAP)

struct packed_ring {
    struct vring_packed_desc *descriptors;
    /* Both are a struct vring_packed_desc_event, accessed whole: the flags are the high half. */
    uint32_t *driver_event, *device_event;
    uint16_t size;
    uint16_t next_avail;
    uint16_t avail_phase; /* the phase bits of an available descriptor on this lap */
    uint16_t next_used;
    uint16_t used_phase;
    uint16_t unpublished; /* descriptors added since packed_publish() */
    uint16_t first_unpublished;
    uint16_t unchecked; /* descriptors published since the last decision to kick or not */
    bool event_idx;
};

static inline void packed_init(struct packed_ring *ring, const struct ring_areas *areas,
                               unsigned size, bool event_idx)
{
    *ring = (struct packed_ring){
        .descriptors = areas->descriptors,
        .driver_event = areas->driver,
        .device_event = areas->device,
        .size = size,
        .avail_phase = PACKED_AVAIL,
        .used_phase = PACKED_PHASE,
        .event_idx = event_idx,
    };
}

static ALWAYS_INLINE void packed_push(struct packed_ring *ring, uint64_t address, uint32_t length,
                                      unsigned slot, uint16_t flags)
{
    struct vring_packed_desc *descriptor = &ring->descriptors[ring->next_avail];

    /*
     * The device reads in order, so the wrong phase on a batch's first descriptor holds back all
     * of it. That phase is the last lap's "available", which is never mistaken for "used".
     */
    flags |= ring->unpublished++ ? ring->avail_phase : ring->avail_phase ^ PACKED_PHASE;
    descriptor->addr = address;
    descriptor->len = length;
    descriptor->id = slot;
    store_relaxed(&descriptor->flags, flags);
    if (unlikely(++ring->next_avail == ring->size)) {
        ring->next_avail = 0;
        ring->avail_phase ^= PACKED_PHASE;
    }
}

/* The device sees the request after packed_publish(). */
static ALWAYS_INLINE void packed_add(struct packed_ring *ring, unsigned slot,
                                     const struct chain *chain, bool indirect)
{
    struct vring_packed_desc *table = chain->table;

#pragma GCC unroll 3
    for (unsigned i = 0; i < chain->count; i++) {
        const struct segment *segment = &chain->segments[i];
        if (indirect)
            table[i] = (struct vring_packed_desc){
                .addr = segment->guest_address, .len = segment->length, .flags = segment->flags};
        else
            packed_push(ring, segment->guest_address, segment->length, slot,
                        segment->flags | (i + 1 < chain->count ? VRING_DESC_F_NEXT : 0));
    }
    if (indirect)
        packed_push(ring, chain->table_guest_address, chain->count * DESCRIPTOR_BYTES, slot,
                    VRING_DESC_F_INDIRECT);
}

/* At least one request must have been added. */
static inline void packed_publish(struct packed_ring *ring)
{
    struct vring_packed_desc *first = &ring->descriptors[ring->first_unpublished];

    /* Pairs with the device's acquiring load of the flags. */
    store_release(&first->flags, first->flags ^ PACKED_PHASE);
    ring->first_unpublished = ring->next_avail;
    ring->unchecked += ring->unpublished;
    ring->unpublished = 0;
}

/* A full fence must lie between packed_publish() and this (section 2.8.21.3). */
static inline bool packed_needs_kick(struct packed_ring *ring)
{
    uint32_t event = load_relaxed(ring->device_event);
    uint16_t before = ring->next_avail - ring->unchecked;

    ring->unchecked = 0;
    if (event >> 16 != VRING_PACKED_EVENT_FLAG_DESC)
        return event >> 16 != VRING_PACKED_EVENT_FLAG_DISABLE;
    uint16_t position = event & (PACKED_WRAP - 1);
    if (!(event & PACKED_WRAP) != !(ring->avail_phase & PACKED_AVAIL))
        position -= ring->size;
    return vring_need_event(position, ring->next_avail, before);
}

static inline bool packed_has_used(const struct packed_ring *ring)
{
    /* Pairs with the device's releasing store of the flags. */
    uint16_t flags = load_acquire(&ring->descriptors[ring->next_used].flags);

    return (flags & PACKED_PHASE) == ring->used_phase;
}

/* The id, unchecked, of the descriptor that packed_has_used() saw. */
static inline uint32_t packed_used_id(const struct packed_ring *ring)
{
    return load_relaxed(&ring->descriptors[ring->next_used].id);
}

/* Steps over a used request that took `descriptors` places in the ring. */
static inline void packed_skip_used(struct packed_ring *ring, unsigned descriptors)
{
    ring->next_used += descriptors;
    if (unlikely(ring->next_used >= ring->size)) {
        ring->next_used -= ring->size;
        ring->used_phase ^= PACKED_PHASE;
    }
}

static inline void packed_prefetch_poll(const struct packed_ring *ring)
{
    prefetch_read(&ring->descriptors[ring->next_used]);
}

/* Fetches `count` descriptors that may be used, and the places of those that will replace them. */
static inline void packed_prefetch_batch(const struct packed_ring *ring, unsigned count)
{
    for (unsigned i = 0; i < count; i += CACHE_LINE / DESCRIPTOR_BYTES) {
        unsigned used = ring->next_used + i, avail = ring->next_avail + i;
        prefetch_read(&ring->descriptors[used < ring->size ? used : used - ring->size]);
        prefetch_write(&ring->descriptors[avail < ring->size ? avail : avail - ring->size]);
    }
}

/* After turning them on, fence and look at the ring again. */
static inline void packed_set_interrupts(struct packed_ring *ring, bool on)
{
    uint32_t event = VRING_PACKED_EVENT_FLAG_DISABLE << 16;

    if (on && ring->event_idx)
        event = VRING_PACKED_EVENT_FLAG_DESC << 16 | (ring->used_phase ? PACKED_WRAP : 0) |
                ring->next_used;
    else if (on)
        event = VRING_PACKED_EVENT_FLAG_ENABLE << 16;
    store_relaxed(ring->driver_event, event);
}
