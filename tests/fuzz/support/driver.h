/* A correct driver for either kind of ring. It checks that each request comes back just once. */
#pragma once

#include "vhost/ring/ring.h"

#define DRIVER_SIZE_MAX 64
#define DRIVER_CHAIN_MAX 16
/* Where the parts are, from the start of a driver's area. The descriptors come first. */
#define DRIVER_AVAILABLE 0x400
#define DRIVER_USED 0x500
#define DRIVER_TABLES 0x800
#define DRIVER_AREA_BYTES (DRIVER_TABLES + DRIVER_SIZE_MAX * DRIVER_CHAIN_MAX * 16)

struct driver {
    char *area;
    uint64_t address; /* of the area, in the guest */
    bool packed;
    uint16_t size;

    struct ring_position position;
    uint64_t taken; /* a bit for each descriptor; in a packed ring, only their number matters */
    struct {
        uint64_t descriptors; /* 0 unless it is outstanding */
        uint64_t room;
    } requests[DRIVER_SIZE_MAX];
};

/* With the first four fields set, and the area zeroed. */
void driver_start(struct driver *driver, uint16_t position);
void driver_fill_table(const struct driver *driver, void *table, unsigned index, unsigned count,
                       struct descriptor buffer);
/* Does nothing when the ring is too full. The device may say that it wrote up to `room` bytes. */
void driver_add(struct driver *driver, const struct descriptor *chain, unsigned count,
                bool indirect, uint64_t room);
void driver_reap(struct driver *driver);
