/*
 * What a guest's IOMMU has told us: ranges of the driver's addresses, and where they are in the
 * front end. A table never changes. It is made off the reactors, and any thread may read it.
 */
#pragma once

#include "vhost/ring/protocol.h"

#define IOTLB_ENTRIES_MAX 32768

struct iotlb_entry {
    uint64_t first, last;
    uint64_t front_end_address;
    unsigned permissions; /* IOTLB_READ, IOTLB_WRITE */
};

struct iotlb {
    unsigned count;
    struct iotlb_entry entries[]; /* ascending; neighbours that continue each other are one */
};

struct iotlb_miss {
    uint64_t address;
    bool writable;
};

/*
 * Returns a new table with `range` in place of all that it overlaps. A range with no permissions
 * leaves a hole. The caller frees the table.
 */
struct iotlb *iotlb_with(const struct iotlb *table, struct iotlb_entry range);
bool iotlb_overlaps(const struct iotlb *table, uint64_t first, uint64_t last);
/* Returns whether the table gives all of `range` already, with the same place and permissions. */
bool iotlb_contains(const struct iotlb *table, struct iotlb_entry range);

/*
 * Translates an address, or returns false if the access is not allowed. It shortens *bytes, which
 * must not be 0, to what one entry covers.
 */
bool iotlb_translate(const struct iotlb *table, struct iotlb_miss access, uint64_t *bytes,
                     uint64_t *front_end_address);
