/* The memory of a played VM: one region, which a target can map through its descriptor. */
#pragma once

#include "base/error.h"

/* Above 4 GiB, so that a target which cuts or forgets to translate an address is found out. */
#define GUEST_MEMORY_BASE (1ULL << 32)

struct guest_memory {
    char *base; /* NULL if not created */
    size_t size;
    int fd;
};

/* The memory is zeroed, and its size is rounded up to 2 MiB. */
int guest_memory_create(struct guest_memory *memory, size_t size, bool hugepages,
                        struct error *error);
void guest_memory_destroy(struct guest_memory *memory);

/* Add this to a pointer into the memory to get its guest-physical address. */
static inline uint64_t guest_memory_shift(const struct guest_memory *memory)
{
    return GUEST_MEMORY_BASE - (uintptr_t)memory->base;
}
