/* A request as a ring sees it: what a request format hands to either kind of ring. */
#pragma once

#include <stdint.h>

#define CHAIN_MAX_SEGMENTS 3
#define DESCRIPTOR_BYTES 16

struct segment {
    uint64_t guest_address;
    uint32_t length;
    uint16_t flags; /* VRING_DESC_F_WRITE or 0 */
};

struct chain {
    struct segment segments[CHAIN_MAX_SEGMENTS];
    unsigned count;
    struct descriptor *table; /* room for an indirect table of the segments */
    uint64_t table_guest_address;
};

/* Where the three parts of a ring lie, in this process. */
struct ring_areas {
    void *descriptors;
    void *driver;
    void *device;
};

/*
 * A descriptor of either ring, as two words: an address, then a length and two 16-bit fields.
 * Written field by field, a few requests would fill the CPU's store buffer.
 */
struct descriptor {
    uint64_t address, rest;
};

static inline struct descriptor descriptor_make(uint64_t address, uint32_t length, uint16_t third,
                                                uint16_t fourth)
{
    return (struct descriptor){address, length | (uint64_t)third << 32 | (uint64_t)fourth << 48};
}
