/*
 * The driver's side of a split virtqueue (virtio 1.2, section 2.7). A ring belongs to one thread.
 *
 * Request `slot` always uses the same descriptors: one if indirect, else CHAIN_MAX_SEGMENTS.
 */
#pragma once

#include <linux/virtio_ring.h>

#include "base/util.h"
#include "perf/chain.h"

/* How far ahead a polling driver keeps its used event, and how often it moves it on. */
#define SPLIT_EVENT_LEAD 0x8000
#define SPLIT_EVENT_PERIOD 0x1000

struct split_ring {
    struct descriptor *descriptors; /* address, length, flags, next */
    struct vring_avail *avail;
    struct vring_used *used;
    uint16_t *staged; /* private: the heads added since split_publish() */
    uint16_t staged_count;
    uint16_t mask;
    uint16_t next_avail;
    uint16_t kick_checked; /* next_avail at the last decision to kick or not */
    uint16_t next_used;
    uint16_t used_event; /* as last written */
    bool event_idx;
};

/* Each of the areas ends with an event index. */
static inline size_t split_driver_area_bytes(unsigned size)
{
    return sizeof(struct vring_avail) + (size + 1) * sizeof(uint16_t);
}

static inline size_t split_device_area_bytes(unsigned size)
{
    return sizeof(struct vring_used) + size * sizeof(struct vring_used_elem) + sizeof(uint16_t);
}

/* `staging` is private memory of DESCRIPTOR_BYTES for each place in the ring. */
static inline void split_init(struct split_ring *ring, const struct ring_areas *areas,
                              unsigned size, bool event_idx, void *staging)
{
    *ring = (struct split_ring){
        .descriptors = areas->descriptors,
        .avail = areas->driver,
        .used = areas->device,
        .staged = staging,
        .mask = size - 1,
        .event_idx = event_idx,
    };
}

static ALWAYS_INLINE void split_write_chain(struct descriptor *table, unsigned first,
                                            const struct chain *chain)
{
#pragma GCC unroll 3
    for (unsigned i = 0; i < chain->count; i++) {
        const struct segment *segment = &chain->segments[i];
        bool last = i + 1 == chain->count;
        table[first + i] = descriptor_make(segment->guest_address, segment->length,
                                           segment->flags | (last ? 0 : VRING_DESC_F_NEXT),
                                           last ? 0 : first + i + 1);
    }
}

/* The device sees the request after split_publish(). */
static ALWAYS_INLINE void split_add(struct split_ring *ring, unsigned slot,
                                    const struct chain *chain, bool indirect)
{
    unsigned head = indirect ? slot : slot * CHAIN_MAX_SEGMENTS;

    if (indirect) {
        split_write_chain(chain->table, 0, chain);
        ring->descriptors[head] = descriptor_make(
            chain->table_guest_address, chain->count * DESCRIPTOR_BYTES, VRING_DESC_F_INDIRECT, 0);
    } else {
        split_write_chain(ring->descriptors, head, chain);
    }
    ring->staged[ring->staged_count++] = head;
}

static inline uint16_t *split_avail_event(const struct split_ring *ring)
{
    return (uint16_t *)&ring->used->ring[ring->mask + 1];
}

static inline void split_prefetch_publish(const struct split_ring *ring)
{
    prefetch_write(&ring->avail->ring[ring->next_avail & ring->mask]);
    prefetch_write(&ring->avail->ring[(ring->next_avail + ring->staged_count - 1) & ring->mask]);
    prefetch_write(&ring->avail->idx);
    if (ring->event_idx)
        prefetch_read(split_avail_event(ring));
}

static inline void split_publish(struct split_ring *ring)
{
    const struct split_ring before = *ring;

    for (unsigned i = 0; i < before.staged_count; i++)
        before.avail->ring[(before.next_avail + i) & before.mask] = before.staged[i];
    ring->next_avail += before.staged_count;
    ring->staged_count = 0;
    /* Pairs with the device's acquiring load of the index. */
    store_release(&ring->avail->idx, ring->next_avail);
}

/* A full fence must lie between split_publish() and this (section 2.7.13.4). */
static inline bool split_needs_kick(struct split_ring *ring)
{
    uint16_t before = ring->kick_checked;

    ring->kick_checked = ring->next_avail;
    if (!ring->event_idx)
        return !(load_relaxed(&ring->used->flags) & VRING_USED_F_NO_NOTIFY);
    return vring_need_event(load_relaxed(split_avail_event(ring)), ring->next_avail, before);
}

static inline unsigned split_used_count(const struct split_ring *ring)
{
    /* Pairs with the device's releasing store of the index. */
    return (uint16_t)(load_acquire(&ring->used->idx) - ring->next_used);
}

/* Takes one of the entries that split_used_count() counted, and returns its id unchecked. */
static inline uint32_t split_take_used(struct split_ring *ring)
{
    return load_relaxed(&ring->used->ring[ring->next_used++ & ring->mask].id);
}

/* Returns UINT32_MAX for an id that heads no chain. */
static ALWAYS_INLINE uint32_t split_slot_of(uint32_t id, bool indirect)
{
    if (indirect)
        return id;
    return id % CHAIN_MAX_SEGMENTS ? UINT32_MAX : id / CHAIN_MAX_SEGMENTS;
}

static inline void split_prefetch_poll(const struct split_ring *ring)
{
    prefetch_read(&ring->used->idx);
}

/* Fetches the lines of `count` used entries. */
static inline void split_prefetch_batch(const struct split_ring *ring, unsigned count)
{
    const unsigned per_line = CACHE_LINE / sizeof(struct vring_used_elem);

    for (unsigned i = 0; i < count; i += per_line)
        prefetch_read(&ring->used->ring[(ring->next_used + i) & ring->mask]);
    prefetch_read(&ring->used->ring[(ring->next_used + count - 1) & ring->mask]);
}

static ALWAYS_INLINE void split_prefetch_slot(const struct split_ring *ring, unsigned slot,
                                              bool indirect)
{
    prefetch_write(&ring->descriptors[indirect ? slot : slot * CHAIN_MAX_SEGMENTS + 1]);
}

/* After turning them on, fence and look at the ring again (section 2.7.14). */
static inline void split_set_interrupts(struct split_ring *ring, bool on)
{
    if (!ring->event_idx) {
        store_relaxed(&ring->avail->flags, on ? 0 : VRING_AVAIL_F_NO_INTERRUPT);
        return;
    }
    ring->used_event = ring->next_used + (on ? 0 : SPLIT_EVENT_LEAD);
    store_relaxed(&ring->avail->ring[ring->mask + 1], ring->used_event);
}

/* EVENT_IDX has no "off": the event must be moved on before the device reaches it. */
static inline void split_keep_interrupts_off(struct split_ring *ring)
{
    uint16_t lead = ring->used_event - ring->next_used;

    if (ring->event_idx && unlikely(lead < SPLIT_EVENT_LEAD - SPLIT_EVENT_PERIOD))
        split_set_interrupts(ring, false);
}
