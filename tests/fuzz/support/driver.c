#include "tests/fuzz/support/driver.h"

#include "tests/fuzz/support/fuzz.h"

#define AVAILABLE BIT(VRING_PACKED_DESC_F_AVAIL)
#define USED BIT(VRING_PACKED_DESC_F_USED)

void driver_start(struct driver *driver, uint16_t position)
{
    if (driver->packed) {
        position = position % driver->size | PACKED_WRAP;
    } else {
        ((struct vring_avail *)(driver->area + DRIVER_AVAILABLE))->idx = position;
        ((struct vring_used *)(driver->area + DRIVER_USED))->idx = position;
    }
    driver->position = (struct ring_position){position, position};
}

static void put(const struct driver *driver, void *table, unsigned index, struct descriptor buffer)
{
    if (driver->packed)
        ((struct vring_packed_desc *)table)[index] =
            (struct vring_packed_desc){buffer.address, buffer.length, buffer.next, buffer.flags};
    else
        ((struct vring_desc *)table)[index] =
            (struct vring_desc){buffer.address, buffer.length, buffer.flags, buffer.next};
}

void driver_fill_table(const struct driver *driver, void *table, unsigned index, unsigned count,
                       struct descriptor buffer)
{
    buffer.flags |= !driver->packed && index + 1 < count ? VRING_DESC_F_NEXT : 0;
    buffer.next = index + 1;
    put(driver, table, index, buffer);
}

static void step(const struct driver *driver, uint16_t *position)
{
    if ((++*position & ~PACKED_WRAP) == driver->size)
        *position = (*position & PACKED_WRAP) ^ PACKED_WRAP;
}

static unsigned first_free(const struct driver *driver)
{
    return ~driver->taken ? __builtin_ctzll(~driver->taken) : DRIVER_SIZE_MAX;
}

static void add_chain(struct driver *driver, const struct descriptor *chain, unsigned count,
                      uint64_t room)
{
    struct vring_avail *available = (void *)(driver->area + DRIVER_AVAILABLE);
    uint16_t *position = &driver->position.available, id = first_free(driver);

    driver->requests[id].room = room;
    for (unsigned i = 0; i < count; i++) {
        struct descriptor buffer = chain[i];
        unsigned index = first_free(driver);

        CHECK(index < DRIVER_SIZE_MAX);
        driver->taken |= BIT(index);
        driver->requests[id].descriptors |= BIT(index);
        buffer.flags |= i + 1 < count ? VRING_DESC_F_NEXT : 0;
        buffer.next = driver->packed ? id : first_free(driver);
        if (driver->packed) {
            buffer.flags |= *position & PACKED_WRAP ? AVAILABLE : USED;
            index = *position & ~PACKED_WRAP;
            step(driver, position);
        }
        put(driver, driver->area, index, buffer);
    }
    if (!driver->packed) {
        available->ring[*position % driver->size] = id;
        available->idx = ++*position;
    }
}

void driver_add(struct driver *driver, const struct descriptor *chain, unsigned count,
                bool indirect, uint64_t room)
{
    size_t table = DRIVER_TABLES + first_free(driver) * DRIVER_CHAIN_MAX * 16;
    struct descriptor pointer = {driver->address + table, count * 16, VRING_DESC_F_INDIRECT};

    if (__builtin_popcountll(driver->taken) + (indirect ? 1 : count) > driver->size)
        return;
    for (unsigned i = 0; indirect && i < count; i++)
        driver_fill_table(driver, driver->area + table, i, count, chain[i]);
    add_chain(driver, indirect ? &pointer : chain, indirect ? 1 : count, room);
}

/* Returns how many descriptors the request had. */
static unsigned retire(struct driver *driver, uint32_t id, uint32_t written)
{
    CHECK(id < driver->size && driver->requests[id].descriptors);
    CHECK(written <= driver->requests[id].room);

    uint64_t descriptors = driver->requests[id].descriptors;
    driver->taken &= ~descriptors;
    driver->requests[id].descriptors = 0;
    return __builtin_popcountll(descriptors);
}

void driver_reap(struct driver *driver)
{
    const struct vring_used *used = (void *)(driver->area + DRIVER_USED);
    uint16_t *position = &driver->position.used;

    for (; !driver->packed && *position != used->idx; ++*position)
        retire(driver, used->ring[*position % driver->size].id,
               used->ring[*position % driver->size].len);
    while (driver->packed) {
        const struct vring_packed_desc *slot =
            (struct vring_packed_desc *)driver->area + (*position & ~PACKED_WRAP);
        bool is_used =
            (slot->flags & (AVAILABLE | USED)) == (*position & PACKED_WRAP ? AVAILABLE | USED : 0);

        /* On its first lap, a ring that starts in the middle has slots of zeros behind it. */
        if (!is_used || (!driver->taken && !slot->flags))
            return;
        for (unsigned count = retire(driver, slot->id, slot->len); count; count--)
            step(driver, position);
    }
}
