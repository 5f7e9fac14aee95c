/*
 * A guest's memory. It is built off the reactors, and does not change while a queue uses it.
 * The guest can change its contents at any time: copy a value once, then check the copy.
 */
#pragma once

#include "vhost/ring/mapping.h"
#include "vhost/ring/protocol.h"

#define GUEST_MEMORY_MAX_BYTES (16 * 1024 * GIB)

struct guest_region {
    uint64_t guest_address, size;
    char *host;
    uint64_t front_end_address; /* the front end names rings by its own addresses */
    struct mapping *mapping;
};

/* It starts as all zeros. */
struct guest_memory {
    unsigned count;
    struct guest_region regions[VHOST_REGIONS_MAX]; /* the largest first */
    uint16_t by_address[VHOST_REGIONS_MAX];         /* places in `regions`, ascending */
};

/* The descriptor stays the caller's. `owner` is for messages, and must outlive the region. */
int guest_memory_add(struct guest_memory *memory, struct message_region given, int fd,
                     const char *owner, struct error *error);
int guest_memory_remove(struct guest_memory *memory, struct message_region given,
                        struct error *error);
void guest_memory_clear(struct guest_memory *memory);
uint64_t guest_memory_bytes(const struct guest_memory *memory);
/* Exchanges the regions of the two. */
void guest_memory_swap(struct guest_memory *one, struct guest_memory *other);

/* The rest may run on reactors. */
bool guest_memory_is_lost(const struct guest_memory *memory);

/* This is the slow path of guest_memory_region(). */
const struct guest_region *guest_memory_search(const struct guest_memory *memory, uint64_t address);

/*
 * Returns the region that has this address, or NULL. Most guests have their memory in two: below
 * and above the PCI hole.
 */
static ALWAYS_INLINE const struct guest_region *
guest_memory_region(const struct guest_memory *memory, uint64_t address)
{
    const struct guest_region *region = memory->regions;

    if (likely(address - region[0].guest_address < region[0].size))
        return region;
    if (likely(address - region[1].guest_address < region[1].size))
        return region + 1;
    return guest_memory_search(memory, address);
}

/* Translates a guest-physical range, or returns NULL unless all of it is in one region. */
static ALWAYS_INLINE void *guest_memory_at(const struct guest_memory *memory, uint64_t address,
                                           uint64_t bytes)
{
    const struct guest_region *region = guest_memory_region(memory, address);

    if (unlikely(!region))
        return NULL;
    uint64_t offset = address - region->guest_address;
    return likely(bytes <= region->size - offset) ? region->host + offset : NULL;
}

/* Cuts *bytes down to what lies in one region. It returns NULL when `address` is in none. */
void *guest_memory_piece(const struct guest_memory *memory, uint64_t address, uint64_t *bytes);
/* These two are the same, for an address of the front end's. */
void *guest_memory_at_front_end(const struct guest_memory *memory, uint64_t address,
                                uint64_t bytes);
void *guest_memory_piece_at_front_end(const struct guest_memory *memory, uint64_t address,
                                      uint64_t *bytes);
