/*
 * Split rings (virtio 1.2, 2.7).
 *
 * The record marks each head from when it is taken until after it is published. Requests are
 * taken in ring order, so the next one to take is always the used index plus the marked heads.
 */
#include <stdlib.h>
#include <string.h>

#include "vhost/ring/ring.h"

static uint16_t *used_event(const struct ring *ring)
{
    return ring_at(ring, &ring->split.available->ring[ring->size]);
}

static uint16_t *available_event(const struct ring *ring)
{
    return ring_at(ring, (uint16_t *)&ring->split.used->ring[ring->size]);
}

bool split_has_work(const struct ring *ring)
{
    return load_relaxed(ring_at(ring, &ring->split.available->idx)) != ring->position.available;
}

unsigned split_backlog(const struct ring *ring)
{
    return (uint16_t)(load_relaxed(ring_at(ring, &ring->split.available->idx)) -
                      ring->position.available);
}

void split_prefetch(const struct ring *ring)
{
    prefetch_read(&ring->split.available->idx);
    prefetch_read(&ring->split.available->ring[ring->position.available & (ring->size - 1)]);
}

void split_prefetch_used(const struct ring *ring, unsigned count)
{
    const struct vring_used *used = ring->split.used;
    unsigned position = ring->position.used, mask = ring->size - 1;

    prefetch_write(&used->idx);
    for (unsigned i = 0; i < count; i += CACHE_LINE / sizeof(used->ring[0]))
        prefetch_write(&used->ring[(position + i) & mask]);
    prefetch_write(&used->ring[(position + count - 1) & mask].len);
    prefetch_read(&ring->split.available->ring[ring->size]);
}

/* This and publish() are compiled twice, so that a ring in one piece never tests `pages`. */
static ALWAYS_INLINE unsigned take(struct ring *ring, struct ring_item *const *items, unsigned max,
                                   const uintptr_t *pages)
{
    uint16_t position = ring->position.available, mask = ring->size - 1;
    unsigned count = (uint16_t)(ring->known_available - position), taken;

    if (count < max) {
        /* Pairs with the driver's barrier between its entries and its index (2.7.13.3). */
        ring->known_available = load_acquire(page_at(pages, &ring->split.available->idx));
        count = (uint16_t)(ring->known_available - position);
        if (unlikely(count > ring->size)) {
            ring->fault = "its available index is more than a ring ahead";
            return 0;
        }
    }
    count = MIN(count, max);

    const uint16_t *heads = ring->split.available->ring;
    const struct vring_desc *descriptors = ring->split.descriptors;
    struct split_entry *entries = ring->split.record->entries;
    uint64_t order = ring->order;
    for (taken = 0; taken < count; taken++) {
        uint16_t head = load_relaxed(page_at(pages, &heads[(position + taken) & mask]));

        if (unlikely(head > mask)) {
            ring->fault = "an available entry is outside the descriptor table";
            break;
        }
        prefetch_read(&descriptors[head]);
        items[taken]->head = head;
        store_relaxed(&entries[head].order, order++);
        compiler_barrier();
        store_relaxed(&entries[head].in_flight, 1);
    }
    ring->order = order;
    ring->position.available = position + taken;
    return taken;
}

unsigned split_take(struct ring *ring, struct ring_item *const *items, unsigned max)
{
    return likely(!ring->pages) ? take(ring, items, max, NULL)
                                : take(ring, items, max, ring->pages);
}

static ALWAYS_INLINE void publish(struct ring *ring, const struct ring_item *items,
                                  const uintptr_t *pages)
{
    struct split_record *record = ring->split.record;
    struct vring_used *used = ring->split.used;
    unsigned position = ring->position.used, mask = ring->size - 1, previous = 0;

    for (const struct ring_item *item = items; item; item = item->next) {
        struct vring_used_elem *slot = &used->ring[position++ & mask];
        unsigned head = item->head;

        store_relaxed(page_at(pages, &slot->id), head);
        store_relaxed(page_at(pages, &slot->len), item->written);
        record->entries[head].next = previous;
        previous = head;
    }
    record->last_batch_head = previous;

    /* Pairs with the driver's barrier after it reads the index (2.7.8.2). */
    store_release(page_at(pages, &used->idx), position);
    compiler_barrier();
    for (const struct ring_item *item = items; item;) {
        uint16_t head = item->head;

        item = item->next;
        record->entries[head].in_flight = 0;
    }
    compiler_barrier();
    store_relaxed(&record->used_index, position);
    compiler_barrier();
    ring->position.used = position;
}

void split_publish(struct ring *ring, const struct ring_item *items)
{
    if (likely(!ring->pages))
        publish(ring, items, NULL);
    else
        publish(ring, items, ring->pages);
}

/* 2.7.7.2. The caller's barrier pairs with the driver's, after it enables interrupts. */
bool split_wants_interrupt(struct ring *ring)
{
    uint16_t old = ring->announced_used;

    ring->announced_used = ring->position.used;
    if (ring->event_index)
        return vring_need_event(load_relaxed(used_event(ring)), ring->position.used, old);
    return !(load_relaxed(ring_at(ring, &ring->split.available->flags)) &
             VRING_AVAIL_F_NO_INTERRUPT);
}

/* 2.7.10. With EVENT_IDX, an index that the driver has just passed spares 65,535 kicks. */
void split_set_kicks(struct ring *ring, bool wanted)
{
    if (ring->event_index)
        store_relaxed(available_event(ring), ring->position.available - !wanted);
    else
        store_relaxed(ring_at(ring, &ring->split.used->flags), wanted ? 0 : VRING_USED_F_NO_NOTIFY);
}

/*
 * The driver never reads its entries, and cannot come round to these while their requests are
 * outstanding. The newest goes first, so that the record is true after each step.
 */
void split_put_back(struct ring *ring)
{
    for (unsigned i = 0; i < ring->recovered_count; i++) {
        uint16_t head = ring->recovered[i], position = --ring->position.available;

        store_relaxed(ring_at(ring, &ring->split.available->ring[position & (ring->size - 1)]),
                      head);
        compiler_barrier();
        store_relaxed(&ring->split.record->entries[head].in_flight, 0);
    }
    ring->recovered_count = 0;
}

static int seed_record(struct ring *ring, struct error *error)
{
    struct split_record *record = ring->split.record;

    if (ring_check_idle(ring, error) < 0)
        return -EINVAL;
    store_relaxed(&record->version, 0);
    compiler_barrier();
    memset(record->entries, 0, ring->size * sizeof(record->entries[0]));
    record->entry_count = ring->size;
    record->last_batch_head = 0;
    record->used_index = ring->position.used;
    compiler_barrier();
    store_relaxed(&record->version, RECORD_VERSION);
    return 0;
}

/* Finishes the bookkeeping of a batch that was published just before the last process died. */
static bool recover_last_batch(struct ring *ring)
{
    struct split_record *record = ring->split.record;
    unsigned count = (uint16_t)(ring->position.used - load_relaxed(&record->used_index));
    uint16_t head = load_relaxed(&record->last_batch_head);

    if (count > ring->size)
        return false;
    while (count--) {
        if (head >= ring->size)
            return false;
        record->entries[head].in_flight = 0;
        head = load_relaxed(&record->entries[head].next);
    }
    compiler_barrier();
    store_relaxed(&record->used_index, ring->position.used);
    return true;
}

static int recover(struct ring *ring, struct error *error)
{
    const struct split_entry *entries = ring->split.record->entries;
    unsigned count = 0;

    struct ring_survivor *survivors = must_alloc(ring->size * sizeof(*survivors));
    bool matches = recover_last_batch(ring);

    for (uint16_t head = 0; head < ring->size; head++)
        if (load_relaxed(&entries[head].in_flight))
            survivors[count++] = (struct ring_survivor){load_relaxed(&entries[head].order), head};
    if (matches) {
        ring_set_recovered(ring, survivors, count);
        ring->position.available = ring->position.used + count;
    }
    free(survivors);
    if (matches)
        return 0;
    /* An empty one is left from before a reset, and holds nothing that could be lost. */
    return count ? fail(error, -EINVAL, "the in-flight record does not match the ring")
                 : seed_record(ring, error);
}

int split_open(struct ring *ring, const struct ring_setup *setup, struct error *error)
{
    int rc;

    if (!is_power_of_two(ring->size))
        return fail(error, -EINVAL, "the ring's size, %u, is not a power of two", ring->size);
    if (!(ring->split.descriptors = ring_find_part(setup, RING_DESCRIPTORS, 16, error)) ||
        !(ring->split.available = ring_find_part(setup, RING_DRIVER_AREA, 2, error)) ||
        !(ring->split.used = ring_find_part(setup, RING_DEVICE_AREA, 4, error)))
        return -EINVAL;
    ring->split.record = setup->record;
    ring->position.used = load_acquire(ring_at(ring, &ring->split.used->idx));

    uint16_t version = setup->reseed ? 0 : load_relaxed(&ring->split.record->version);
    if (version == 0)
        rc = seed_record(ring, error);
    else if (version == RECORD_VERSION)
        rc = recover(ring, error);
    else
        rc = fail(error, -EINVAL, "the in-flight record has the unknown version %u", version);
    ring->known_available = ring->position.available;
    return rc;
}
