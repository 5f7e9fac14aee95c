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
#define DESCRIPTORS_PER_LINE (CACHE_LINE / DESCRIPTOR_BYTES)
#define PACKED_WRAP (1U << VRING_PACKED_EVENT_F_WRAP_CTR)

/* SET_VRING_BASE for a new ring: both positions 0, both wrap counters 1. */
#define PACKED_INITIAL_BASE (PACKED_WRAP << 16 | PACKED_WRAP)

struct packed_ring {
    struct vring_packed_desc *descriptors;
    /* Both are a struct vring_packed_desc_event, accessed whole: the flags are the high half. */
    uint32_t *driver_event, *device_event;
    struct descriptor *staged; /* private: those added since packed_publish(), with no phase */
    uint16_t staged_count;
    uint16_t size;
    uint16_t next_avail;
    uint16_t avail_phase; /* the phase bits of an available descriptor on this lap */
    uint16_t next_used;
    uint16_t used_phase;
    uint16_t unchecked; /* descriptors published since the last decision to kick or not */
    bool event_idx;
};

/* `staging` is private memory of DESCRIPTOR_BYTES for each place in the ring. */
static inline void packed_init(struct packed_ring *ring, const struct ring_areas *areas,
                               unsigned size, bool event_idx, void *staging)
{
    *ring = (struct packed_ring){
        .descriptors = areas->descriptors,
        .driver_event = areas->driver,
        .device_event = areas->device,
        .staged = staging,
        .size = size,
        .avail_phase = PACKED_AVAIL,
        .used_phase = PACKED_PHASE,
        .event_idx = event_idx,
    };
}

/* The device sees the request after packed_publish(). */
static ALWAYS_INLINE void packed_add(struct packed_ring *ring, unsigned slot,
                                     const struct chain *chain, bool indirect)
{
    struct descriptor *staged = &ring->staged[ring->staged_count];

    ring->staged_count += indirect ? 1 : chain->count;
#pragma GCC unroll 3
    for (unsigned i = 0; i < chain->count; i++) {
        const struct segment *segment = &chain->segments[i];
        uint16_t next = i + 1 < chain->count ? VRING_DESC_F_NEXT : 0;
        if (indirect)
            chain->table[i] =
                descriptor_make(segment->guest_address, segment->length, 0, segment->flags);
        else
            staged[i] = descriptor_make(segment->guest_address, segment->length, slot,
                                        segment->flags | next);
    }
    if (indirect)
        *staged = descriptor_make(chain->table_guest_address, chain->count * DESCRIPTOR_BYTES, slot,
                                  VRING_DESC_F_INDIRECT);
}

/* The descriptor `distance` places after `position`, less than a lap away. */
static inline void *packed_at(const struct packed_ring *ring, unsigned position, unsigned distance)
{
    position += distance;
    return &ring->descriptors[position < ring->size ? position : position - ring->size];
}

static inline void packed_prefetch_publish(const struct packed_ring *ring)
{
    for (unsigned i = 0; i < ring->staged_count; i += DESCRIPTORS_PER_LINE)
        prefetch_write(packed_at(ring, ring->next_avail, i));
    prefetch_write(packed_at(ring, ring->next_avail, ring->staged_count - 1));
}

/* At least one request must have been added. */
static inline void packed_publish(struct packed_ring *ring)
{
    const struct packed_ring before = *ring;

    /* The device reads in order, so it sees nothing until the first is written: go backward. */
    for (unsigned i = before.staged_count; i--;) {
        struct descriptor *descriptor = packed_at(&before, before.next_avail, i);
        bool wrapped = before.next_avail + i >= before.size;
        uint64_t phase = before.avail_phase ^ (wrapped ? PACKED_PHASE : 0);

        descriptor->address = before.staged[i].address;
        /* Pairs with the device's acquiring load of the flags. */
        store_release(&descriptor->rest, before.staged[i].rest | phase << 48);
    }
    ring->next_avail += before.staged_count;
    if (before.next_avail + before.staged_count >= before.size) {
        ring->next_avail -= before.size;
        ring->avail_phase ^= PACKED_PHASE;
    }
    ring->unchecked += before.staged_count;
    ring->staged_count = 0;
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

/* Fetches the lines of `count` descriptors that may be used. */
static inline void packed_prefetch_batch(const struct packed_ring *ring, unsigned count)
{
    for (unsigned i = 0; i < count; i += DESCRIPTORS_PER_LINE)
        prefetch_read(packed_at(ring, ring->next_used, i));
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
