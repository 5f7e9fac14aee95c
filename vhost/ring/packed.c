/*
 * Packed rings (virtio 1.2, 2.8).
 *
 * Used entries overwrite the descriptors of requests that are still in flight, so each chain is
 * copied into the record when it is taken, and is read from there.
 *
 * A batch is published by one store: the flags of its first used entry. Before that store, the
 * record holds both the old and the new used position, and the batch is at the front of its free
 * list. Recovery looks at those flags to learn which position is true.
 */
#include <stdlib.h>
#include <string.h>

#include "vhost/ring/ring.h"

#define FLAG_AVAILABLE (1U << VRING_PACKED_DESC_F_AVAIL)
#define FLAG_USED (1U << VRING_PACKED_DESC_F_USED)

static uint16_t index_of(uint16_t position)
{
    return position & ~PACKED_WRAP;
}

/* `steps` is at most the ring's size. */
static uint16_t advance(const struct ring *ring, uint16_t position, unsigned steps)
{
    unsigned moved = position + steps;

    return likely(index_of(position) + steps < ring->size) ? moved
                                                           : (moved - ring->size) ^ PACKED_WRAP;
}

/* How many steps lead from one position to another: less than two laps. */
static unsigned distance(const struct ring *ring, uint16_t from, uint16_t to)
{
    int steps = index_of(to) - index_of(from) + ((from ^ to) & PACKED_WRAP ? ring->size : 0);

    return steps < 0 ? steps + 2 * ring->size : steps;
}

static struct vring_packed_desc *slot_at(const struct ring *ring, uint16_t position)
{
    return ring_at(ring, &ring->pack.descriptors[index_of(position)]);
}

static uint16_t available_flags(uint16_t position)
{
    return position & PACKED_WRAP ? FLAG_AVAILABLE : FLAG_USED;
}

/* 2.8.1. Pairs with the driver's barrier before it writes a chain's first flags (2.8.21.1). */
static ALWAYS_INLINE bool is_available(const struct ring *ring, uint16_t position)
{
    uint16_t flags = load_acquire(&slot_at(ring, position)->flags);

    return (flags & (FLAG_AVAILABLE | FLAG_USED)) == available_flags(position);
}

static void record_progress(struct packed_record *record, uint16_t used, uint16_t old_used)
{
    union packed_progress progress = {.word = 0};

    progress.used_index = index_of(used);
    progress.used_wrap = !!(used & PACKED_WRAP);
    progress.old_used_index = index_of(old_used);
    progress.old_used_wrap = !!(old_used & PACKED_WRAP);
    compiler_barrier();
    store_relaxed(&record->progress.word, progress.word);
    compiler_barrier();
}

bool packed_has_work(const struct ring *ring)
{
    return is_available(ring, ring->position.available);
}

unsigned packed_backlog(const struct ring *ring)
{
    unsigned count = 0;

    while (count < ring->size && is_available(ring, advance(ring, ring->position.available, count)))
        count++;
    return count;
}

void packed_prefetch(const struct ring *ring)
{
    prefetch_read(slot_at(ring, ring->position.available));
}

void packed_prefetch_used(const struct ring *ring, unsigned count)
{
    for (unsigned i = 0; i < count; i += CACHE_LINE / sizeof(struct vring_packed_desc))
        prefetch_write(slot_at(ring, advance(ring, ring->position.used, i)));
    prefetch_read(ring->pack.driver_event);
}

/*
 * The fields that taking and publishing use. In a local copy they stay in registers over barriers,
 * and for a ring in one piece the tests of `pages` fall away.
 */
static ALWAYS_INLINE struct ring working_copy(const struct ring *ring, const uintptr_t *pages)
{
    return (struct ring){.size = ring->size,
                         .position = ring->position,
                         .free_head = ring->free_head,
                         .free_count = ring->free_count,
                         .pages = pages,
                         .pack = ring->pack,
                         .order = ring->order};
}

/* Copies the descriptor at the available position into the first free entry, which it takes. */
static ALWAYS_INLINE struct descriptor take_descriptor(struct ring *ring)
{
    struct packed_entry *entry = &ring->pack.record->entries[ring->free_head];
    struct descriptor descriptor = descriptor_load(slot_at(ring, ring->position.available), true);

    entry->id = descriptor.next;
    entry->flags = descriptor.flags;
    entry->length = descriptor.length;
    entry->address = descriptor.address;
    ring->free_head = ring->pack.links[ring->free_head].next;
    ring->free_count--;
    ring->position.available = advance(ring, ring->position.available, 1);
    return descriptor;
}

/* 2.8.6: the buffer's id is in the last descriptor. */
static ALWAYS_INLINE void mark_in_flight(struct ring *ring, unsigned head, unsigned last,
                                         unsigned count, uint16_t id)
{
    struct packed_entry *entry = &ring->pack.record->entries[head];
    struct packed_link *link = &ring->pack.links[head];

    link->id = id;
    link->last = entry->last = last;
    link->count = entry->count = count;
    entry->order = ring->order++;
    compiler_barrier();
    store_relaxed(&entry->in_flight, 1);
    compiler_barrier();
    ring->pack.record->free_head = ring->pack.record->old_free_head = ring->free_head;
}

/* Takes the chain at the available position. If it is too long, nothing has been taken. */
static ALWAYS_INLINE bool take_chain(struct ring *ring, struct ring_item *item)
{
    unsigned head = ring->free_head;

    if (unlikely(!ring->free_count))
        return false;
    item->head = head;

    struct descriptor descriptor = item->first = take_descriptor(ring);
    if (likely(!(descriptor.flags & VRING_DESC_F_NEXT))) {
        mark_in_flight(ring, head, head, 1, descriptor.next);
        return true;
    }

    unsigned count = 1, last;
    do {
        if (unlikely(!ring->free_count)) {
            /* Positions repeat after two laps, so this steps back to the start of the chain. */
            ring->position.available =
                advance(ring, ring->position.available ^ PACKED_WRAP, ring->size - count);
            ring->free_head = head;
            ring->free_count = count;
            return false;
        }
        last = ring->free_head;
        descriptor = take_descriptor(ring);
        count++;
    } while (descriptor.flags & VRING_DESC_F_NEXT);
    mark_in_flight(ring, head, last, count, descriptor.next);
    return true;
}

static ALWAYS_INLINE unsigned take(struct ring *ring, struct ring_item *const *items, unsigned max,
                                   const uintptr_t *pages)
{
    struct ring copy = working_copy(ring, pages);
    unsigned taken = 0;

    for (; taken < max && is_available(&copy, copy.position.available); taken++)
        if (unlikely(!take_chain(&copy, items[taken]))) {
            ring->fault = "a chain runs into descriptors that are in use";
            break;
        }
    ring->position.available = copy.position.available;
    ring->free_head = copy.free_head;
    ring->free_count = copy.free_count;
    ring->order = copy.order;
    return taken;
}

__attribute__((noinline)) unsigned packed_take(struct ring *ring, struct ring_item *const *items,
                                               unsigned max)
{
    return likely(!ring->pages) ? take(ring, items, max, NULL)
                                : take(ring, items, max, ring->pages);
}

void packed_load_first(const struct ring *ring, struct ring_item *item)
{
    item->first = packed_entry_load(ring, item->head);
}

static ALWAYS_INLINE void publish(struct ring *ring, const struct ring_item *items)
{
    struct packed_record *record = ring->pack.record;
    uint16_t start = ring->position.used, position = start, first_flags = 0;

    for (const struct ring_item *item = items; item; item = item->next) {
        struct packed_link link = ring->pack.links[item->head];
        struct vring_packed_desc *slot = slot_at(ring, position);
        uint16_t flags = (position & PACKED_WRAP ? FLAG_AVAILABLE | FLAG_USED : 0) |
                         (item->written ? VRING_DESC_F_WRITE : 0);

        slot->len = item->written;
        slot->id = link.id;
        /* The driver reads in order, so it cannot get to the others before the first. */
        if (item == items)
            first_flags = flags;
        else
            store_relaxed(&slot->flags, flags);
        position = advance(ring, position, link.count);

        ring->pack.links[link.last].next = record->entries[link.last].next = ring->free_head;
        ring->free_head = item->head;
        ring->free_count += link.count;
    }
    record->free_head = ring->free_head;
    record_progress(record, position, start);

    /* Pairs with the driver's barrier after it reads the flags (2.8.22). */
    store_release(&slot_at(ring, start)->flags, first_flags);
    compiler_barrier();
    for (const struct ring_item *item = items; item; item = item->next)
        record->entries[item->head].in_flight = 0;
    record->old_free_head = ring->free_head;
    record_progress(record, position, position);
    ring->position.used = position;
}

__attribute__((noinline)) void packed_publish(struct ring *ring, const struct ring_item *items)
{
    struct ring copy = working_copy(ring, NULL);

    if (unlikely(ring->pages)) {
        publish(ring, items);
        return;
    }
    publish(&copy, items);
    ring->position.used = copy.position.used;
    ring->free_head = copy.free_head;
    ring->free_count = copy.free_count;
}

/* 2.8.10. The caller's barrier pairs with the driver's, after it enables interrupts. */
bool packed_wants_interrupt(struct ring *ring)
{
    uint32_t event = load_relaxed((uint32_t *)ring_at(ring, ring->pack.driver_event));
    uint16_t wanted = event, mode = event >> 16, old = ring->announced_used;

    ring->announced_used = ring->position.used;
    if (mode == VRING_PACKED_EVENT_FLAG_DESC && ring->event_index && index_of(wanted) < ring->size)
        return distance(ring, old, wanted) < distance(ring, old, ring->position.used);
    return mode != VRING_PACKED_EVENT_FLAG_DISABLE;
}

void packed_set_kicks(struct ring *ring, bool wanted)
{
    store_relaxed(&ring_at(ring, ring->pack.device_event)->flags,
                  wanted ? VRING_PACKED_EVENT_FLAG_ENABLE : VRING_PACKED_EVENT_FLAG_DISABLE);
}

/*
 * The slots from the used to the available position are ours, and are as many as the chains have
 * descriptors. The newest goes first, so that the record is true after each step.
 */
void packed_put_back(struct ring *ring)
{
    struct packed_entry *entries = ring->pack.record->entries;

    for (unsigned i = 0; i < ring->recovered_count; i++) {
        uint16_t head = ring->recovered[i], entry = head;
        struct packed_link chain = ring->pack.links[head];

        ring->free_count += chain.count;
        ring->position.available =
            advance(ring, ring->position.used, ring->size - ring->free_count);
        for (unsigned step = 0; step < chain.count; step++, entry = ring->pack.links[entry].next) {
            uint16_t position = advance(ring, ring->position.available, step);
            struct descriptor copy = packed_entry_load(ring, entry);

            *slot_at(ring, position) = (struct vring_packed_desc){
                .addr = copy.address,
                .len = copy.length,
                .id = chain.id,
                .flags = (copy.flags & ~(FLAG_AVAILABLE | FLAG_USED)) | available_flags(position)};
        }
        compiler_barrier();
        store_relaxed(&entries[head].in_flight, 0);
    }
    ring->recovered_count = 0;
}

/* Makes the free list anew, from the entries that no chain in flight has. */
static void link_free_entries(struct ring *ring, const bool *taken)
{
    struct packed_record *record = ring->pack.record;

    ring->free_head = ring->size;
    ring->free_count = 0;
    for (unsigned i = ring->size; i-- > 0;)
        if (!taken || !taken[i]) {
            ring->pack.links[i].next = record->entries[i].next = ring->free_head;
            ring->free_head = i;
            ring->free_count++;
        }
    record->free_head = record->old_free_head = ring->free_head;
}

static int seed_record(struct ring *ring, struct error *error)
{
    struct packed_record *record = ring->pack.record;

    if (ring_check_idle(ring, error) < 0)
        return -EINVAL;
    if (index_of(ring->position.used) >= ring->size)
        return fail(error, -EINVAL, "the ring's position is outside the ring");
    store_relaxed(&record->version, 0);
    compiler_barrier();
    memset(record->entries, 0, ring->size * sizeof(record->entries[0]));
    record->entry_count = ring->size;
    link_free_entries(ring, NULL);
    record_progress(record, ring->position.used, ring->position.used);
    store_relaxed(&record->version, RECORD_VERSION);
    return 0;
}

/* Finds the true used position, and commits or undoes a batch that was being published. */
static bool recover_last_batch(struct ring *ring)
{
    struct packed_record *record = ring->pack.record;
    union packed_progress progress = {.word = load_relaxed(&record->progress.word)};
    uint16_t used = progress.used_index | (progress.used_wrap ? PACKED_WRAP : 0);
    uint16_t old_used = progress.old_used_index | (progress.old_used_wrap ? PACKED_WRAP : 0);
    uint16_t entry = load_relaxed(&record->free_head);

    if (progress.used_index >= ring->size || progress.old_used_index >= ring->size ||
        distance(ring, old_used, used) > ring->size)
        return false;
    if (is_available(ring, old_used))
        used = old_used;
    for (unsigned count = distance(ring, old_used, used); count > 0; count--) {
        if (entry >= ring->size)
            return false;
        record->entries[entry].in_flight = 0;
        entry = load_relaxed(&record->entries[entry].next);
    }
    record_progress(record, used, used);
    ring->position.used = used;
    return true;
}

static bool adopt_chain(struct ring *ring, uint16_t head, bool *taken)
{
    const struct packed_entry *entries = ring->pack.record->entries;
    struct packed_link *links = ring->pack.links;
    uint16_t count = load_relaxed(&entries[head].count), entry = head;

    for (unsigned i = 0; i < count; i++) {
        if (entry >= ring->size || taken[entry])
            return false;
        taken[entry] = true;
        links[head].last = entry;
        links[head].id = load_relaxed(&entries[entry].id);
        links[entry].next = load_relaxed(&entries[entry].next);
        entry = links[entry].next;
    }
    links[head].count = count;
    return count > 0;
}

/*
 * An undone batch leaves used flags in all but its first slot. The driver would take them for
 * completions as soon as a shorter batch reached them.
 */
static void withdraw_used_flags(struct ring *ring)
{
    for (uint16_t position = ring->position.used; position != ring->position.available;
         position = advance(ring, position, 1))
        if (!is_available(ring, position))
            store_relaxed(&slot_at(ring, position)->flags, available_flags(position));
}

static int recover(struct ring *ring, struct error *error)
{
    const struct packed_entry *entries = ring->pack.record->entries;
    struct ring_survivor *survivors = must_alloc(ring->size * sizeof(*survivors));
    bool *taken = must_alloc(ring->size);
    bool whole = recover_last_batch(ring);
    unsigned count = 0;

    for (uint16_t head = 0; whole && head < ring->size; head++)
        if (load_relaxed(&entries[head].in_flight)) {
            whole = adopt_chain(ring, head, taken);
            survivors[count++] = (struct ring_survivor){load_relaxed(&entries[head].order), head};
        }
    if (whole) {
        link_free_entries(ring, taken);
        ring->position.available =
            advance(ring, ring->position.used, ring->size - ring->free_count);
        withdraw_used_flags(ring);
        ring_set_recovered(ring, survivors, count);
    }
    free(taken);
    free(survivors);
    return whole ? 0 : fail(error, -EINVAL, "the in-flight record does not match the ring");
}

int packed_open(struct ring *ring, const struct ring_setup *setup, struct error *error)
{
    if (!(ring->pack.descriptors = ring_find_part(setup, RING_DESCRIPTORS, 16, error)) ||
        !(ring->pack.driver_event = ring_find_part(setup, RING_DRIVER_AREA, 4, error)) ||
        !(ring->pack.device_event = ring_find_part(setup, RING_DEVICE_AREA, 4, error)))
        return -EINVAL;
    ring->pack.record = setup->record;
    ring->pack.links = must_alloc(ring->size * sizeof(*ring->pack.links));

    uint16_t version = setup->reseed ? 0 : load_relaxed(&ring->pack.record->version);
    if (version == 0)
        return seed_record(ring, error);
    if (version == RECORD_VERSION)
        return recover(ring, error);
    return fail(error, -EINVAL, "the in-flight record has the unknown version %u", version);
}
