/*
 * A guest's memory. It is built off the reactors, and does not change while a queue uses it.
 * The guest can change its contents at any time: copy a value once, then check the copy.
 */
#pragma once

#include "vhost/mapping.h"
#include "vhost/protocol.h"

#define GUEST_MEMORY_MAX_BYTES (16 * 1024 * GIB)

struct guest_region {
    uint64_t guest_address, size;
    char *host;
    uint64_t front_end_address; /* the front end names rings by its own addresses */
    struct mapping *mapping;
};

/* Starts as all zeros. */
struct guest_memory {
    unsigned count;
    struct guest_region regions[VHOST_REGIONS_MAX]; /* the largest first */
    const char *owner; /* the controller's name, for messages; may be NULL */
};

/* `region` has all but `host` and `mapping`. The descriptor stays the caller's. */
int guest_memory_add(struct guest_memory *memory, struct guest_region region, int fd,
                     uint64_t file_offset, struct error *error);
void guest_memory_clear(struct guest_memory *memory);

/* The rest may run on reactors. */
bool guest_memory_is_lost(const struct guest_memory *memory);

/* NULL unless all of the range is in one region. */
static ALWAYS_INLINE void *guest_memory_at(const struct guest_memory *memory, uint64_t address,
                                           uint64_t bytes)
{
    const struct guest_region *region = memory->regions;
    uint64_t offset = address - region->guest_address;

    while (unlikely(offset >= region->size)) {
        if (++region >= memory->regions + memory->count)
            return NULL;
        offset = address - region->guest_address;
    }
    return likely(bytes <= region->size - offset) ? region->host + offset : NULL;
}

/* Cuts *bytes down to what lies in one region. NULL when `address` is in none. */
void *guest_memory_piece(const struct guest_memory *memory, uint64_t address, uint64_t *bytes);
/* Copies a range that may span regions. */
bool guest_memory_read(const struct guest_memory *memory, uint64_t address, void *to, size_t bytes);
/* Like guest_memory_at(), for an address of the front end's. */
void *guest_memory_at_front_end(const struct guest_memory *memory, uint64_t address,
                                uint64_t bytes);
