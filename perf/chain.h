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
    void *table; /* room for an indirect table of the segments */
    uint64_t table_guest_address;
};

/* Where the three parts of a ring lie, in this process. */
struct ring_areas {
    void *descriptors;
    void *driver;
    void *device;
};
