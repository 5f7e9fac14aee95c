/*
 * The device's side of a virtqueue's shared structures, split or packed (virtio 1.2, 2.7 and
 * 2.8), together with its in-flight record (vhost-user, "Inflight I/O tracking").
 *
 * A ring is opened off the reactors, and then belongs to one. Nothing that is read from the ring
 * or the record is trusted: at worst it makes the ring report a fault.
 *
 * The record has to survive the death of this process, not of the machine. Stores that have run
 * all take effect, so compiler barriers are enough to order those that only recovery reads.
 */
#pragma once

#include <linux/virtio_config.h>
#include <linux/virtio_ring.h>

#include "vhost/ring/memory.h"

#define RING_SIZE_MAX 32768
#define RING_PAGE_BYTES 4096
#define RECORD_VERSION 1
#define PACKED_WRAP 0x8000U /* in a packed ring's position, beside the index */

/* A descriptor of either kind, once it is copied. */
struct descriptor {
    uint64_t address;
    uint32_t length;
    uint16_t flags;
    uint16_t next; /* in a packed ring, the buffer's id */
};

struct split_entry {
    uint8_t in_flight;
    uint8_t padding[5];
    uint16_t next; /* in the last batch */
    uint64_t order;
};

struct split_record {
    uint64_t features;
    uint16_t version; /* 0 until the record is seeded */
    uint16_t entry_count;
    uint16_t last_batch_head;
    uint16_t used_index;
    struct split_entry entries[];
};

struct packed_entry {
    uint8_t in_flight;
    uint8_t padding;
    uint16_t next, last, count;
    uint64_t order;
    uint16_t id, flags;
    uint32_t length;
    uint64_t address;
};

/* These four fields share a word, so that one store changes them together. */
union packed_progress {
    struct {
        uint16_t used_index, old_used_index;
        uint8_t used_wrap, old_used_wrap;
    };
    uint64_t word;
};

struct packed_record {
    uint64_t features;
    uint16_t version; /* 0 until the record is seeded */
    uint16_t entry_count;
    uint16_t free_head, old_free_head;
    union packed_progress progress;
    uint64_t padding;
    struct packed_entry entries[];
};

/* Our own copy of what links a packed record's entries, since the front end can write to those. */
struct packed_link {
    uint16_t next;
    uint16_t last, count, id; /* at the head of a chain */
};

struct ring_position {
    uint16_t available, used;
};

enum ring_part {
    RING_DESCRIPTORS,
    RING_DRIVER_AREA,
    RING_DEVICE_AREA,
    RING_PARTS,
};

struct ring_setup {
    const struct guest_memory *memory;
    uint64_t features;
    uint32_t size;
    uint64_t descriptors, driver_area, device_area; /* the front end's addresses */
    const uintptr_t *pages;        /* NULL, or see ring_at(). The addresses are then places in it */
    struct ring_position position; /* unless the record knows better */
    void *record;                  /* may be NULL */
    bool reseed;                   /* the record is about an earlier ring */
};

struct ring {
    bool packed, event_index;
    uint16_t size;
    struct ring_position position;
    uint16_t known_available;       /* split: the driver's index, as last read */
    uint16_t announced_used;        /* the used position at the last decision to interrupt or not */
    uint16_t free_head, free_count; /* packed: entries of the record */
    const uintptr_t *pages;
    union {
        struct {
            struct vring_avail *available;
            struct vring_desc *descriptors;
            struct vring_used *used;
            struct split_record *record;
        } split;
        struct {
            struct vring_packed_desc *descriptors;
            struct vring_packed_desc_event *driver_event, *device_event;
            struct packed_record *record;
            struct packed_link *links;
        } pack;
    };
    uint64_t order;
    const char *fault; /* what the driver did wrong, once it has */

    /* Heads that were in flight when the last process died, the oldest last. */
    uint16_t *recovered;
    unsigned recovered_count;
    void *own_record; /* stands in when the front end gave none, so that there is one code path */
};

/*
 * Every access to the shared structures goes through this. Behind an IOMMU a ring's pages may lie
 * anywhere, and then its pointers are only places in the table `pages`. No field spans two pages.
 */
#define ring_at(ring, pointer) page_at((ring)->pages, pointer)
#define page_at(pages, pointer) ((__typeof__(pointer))ring_locate(pages, pointer))

static ALWAYS_INLINE void *ring_locate(const uintptr_t *pages, const void *pointer)
{
    uintptr_t place = (uintptr_t)pointer;

    return (void *)(likely(!pages) ? place
                                   : pages[place / RING_PAGE_BYTES] + place % RING_PAGE_BYTES);
}

/* A request as the ring knows it. */
struct ring_item {
    struct ring_item *next;
    struct descriptor first;
    uint32_t written; /* bytes, for the used entry */
    uint16_t head;    /* split: a descriptor; packed: an entry of the record */
};

/* These run off the reactors. */

/* Returns the size of the in-flight record for a ring of `size` entries. */
size_t ring_record_bytes(bool packed, unsigned size);
size_t ring_part_bytes(uint64_t features, unsigned size, enum ring_part part);
/* Finds the ring in guest memory, and seeds its in-flight record or recovers requests from it. */
int ring_open(struct ring *ring, const struct ring_setup *setup, struct error *error);
void ring_close(struct ring *ring);

/*
 * Each kind has the same operations.
 *
 * open:           finds the structures in guest memory; seeds the record, or recovers from it.
 * has_work:       whether the driver has added a request.
 * backlog:        how many entries the driver has made available, and take has not had yet.
 * prefetch:       starts fetching what has_work and take will read first.
 * prefetch_used:  the same for publish and wants_interrupt, for `count` requests that were taken.
 * take:           fills `items` with up to `max` new requests, which are then in flight.
 * load_first:     copies the item's first descriptor. A split ring's take has prefetched it.
 * publish:        hands a list of ended requests to the driver.
 * wants_interrupt: for what was published since the last call. Needs a full barrier before it.
 * put_back:       off the reactors. Makes the recovered requests available again, as new ones.
 * set_kicks:      asks the driver to kick, or not. A full barrier and has_work must follow "yes".
 */
int split_open(struct ring *ring, const struct ring_setup *setup, struct error *error);
bool split_has_work(const struct ring *ring);
unsigned split_backlog(const struct ring *ring);
void split_prefetch(const struct ring *ring);
void split_prefetch_used(const struct ring *ring, unsigned count);
unsigned split_take(struct ring *ring, struct ring_item *const *items, unsigned max);
void split_publish(struct ring *ring, const struct ring_item *items);
bool split_wants_interrupt(struct ring *ring);
void split_put_back(struct ring *ring);
void split_set_kicks(struct ring *ring, bool wanted);

int packed_open(struct ring *ring, const struct ring_setup *setup, struct error *error);
bool packed_has_work(const struct ring *ring);
unsigned packed_backlog(const struct ring *ring);
void packed_prefetch(const struct ring *ring);
void packed_prefetch_used(const struct ring *ring, unsigned count);
unsigned packed_take(struct ring *ring, struct ring_item *const *items, unsigned max);
void packed_load_first(const struct ring *ring, struct ring_item *item);
void packed_publish(struct ring *ring, const struct ring_item *items);
bool packed_wants_interrupt(struct ring *ring);
void packed_put_back(struct ring *ring);
void packed_set_kicks(struct ring *ring, bool wanted);

/* Calls an operation of the ring's own kind. */
#define ring_call(operation, ring, ...)                                                            \
    ((ring)->packed ? packed_##operation(ring, ##__VA_ARGS__)                                      \
                    : split_##operation(ring, ##__VA_ARGS__))

/* The rest is shared by split.c and packed.c. */

/* A request that recovery has found in flight. */
struct ring_survivor {
    uint64_t order;
    uint16_t head;
};
void ring_set_recovered(struct ring *ring, struct ring_survivor *survivors, unsigned count);
/* Refuses a ring with unanswered requests, because its record could not be seeded. */
int ring_check_idle(const struct ring *ring, struct error *error);
void *ring_find_part(const struct ring_setup *setup, enum ring_part part, size_t alignment,
                     struct error *error);

/* Copies 16 bytes of guest memory, at any alignment, exactly once. */
static ALWAYS_INLINE struct descriptor descriptor_load(const void *shared, bool packed)
{
    typedef uint64_t __attribute__((aligned(1))) unaligned_u64;
    const volatile unaligned_u64 *words = shared;
    uint64_t address = words[0], rest = words[1];

    return (struct descriptor){address, rest, rest >> (packed ? 48 : 32),
                               rest >> (packed ? 32 : 48)};
}

static ALWAYS_INLINE void split_load_first(const struct ring *ring, struct ring_item *item)
{
    item->first = descriptor_load(ring_at(ring, &ring->split.descriptors[item->head]), false);
}

static ALWAYS_INLINE struct descriptor packed_entry_load(const struct ring *ring, uint16_t index)
{
    const struct packed_entry *entry = &ring->pack.record->entries[index];

    return (struct descriptor){load_relaxed(&entry->address), load_relaxed(&entry->length),
                               load_relaxed(&entry->flags), 0};
}
