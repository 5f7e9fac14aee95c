#include "vhost/ring/memory.h"

#include <stdlib.h>
#include <string.h>

#include "base/dma.h"

/* Every guest can have this many regions. For more, all guests share one allowance. */
#define REGIONS_ASSURED 8
#define EXTRA_REGIONS_MAX 16384

static unsigned extra_regions;

uint64_t guest_memory_bytes(const struct guest_memory *memory)
{
    uint64_t bytes = 0;

    for (unsigned i = 0; i < memory->count; i++)
        bytes += memory->regions[i].size;
    return bytes;
}

static int check_region(const struct guest_memory *memory, const struct guest_region *region,
                        struct error *error)
{
    if (region->size == 0 || !range_fits(region->guest_address, region->size, UINT64_MAX) ||
        !range_fits(region->front_end_address, region->size, UINT64_MAX))
        return fail(error, -EINVAL, "the memory region at %#lx is empty or wraps around",
                    region->guest_address);
    for (unsigned i = 0; i < memory->count; i++) {
        const struct guest_region *other = &memory->regions[i];

        if (region->guest_address < other->guest_address + other->size &&
            other->guest_address < region->guest_address + region->size)
            return fail(error, -EINVAL, "the memory regions at %#lx and %#lx overlap",
                        other->guest_address, region->guest_address);
    }
    if (memory->count == VHOST_REGIONS_MAX ||
        !range_fits(guest_memory_bytes(memory), region->size, GUEST_MEMORY_MAX_BYTES))
        return fail(error, -EINVAL, "a guest's memory is limited to 16 TiB in %d regions",
                    VHOST_REGIONS_MAX);
    return 0;
}

static int compare_addresses(const void *a, const void *b, void *context)
{
    const struct guest_region *regions = context;
    uint64_t left = regions[*(const uint16_t *)a].guest_address;
    uint64_t right = regions[*(const uint16_t *)b].guest_address;

    return (left > right) - (left < right);
}

static void sort_by_address(struct guest_memory *memory)
{
    for (unsigned i = 0; i < memory->count; i++)
        memory->by_address[i] = i;
    qsort_r(memory->by_address, memory->count, sizeof(memory->by_address[0]), compare_addresses,
            memory->regions);
}

/* Returns the number of extra regions afterwards, or 0 if the next region is not one. */
static unsigned count_extra(const struct guest_memory *memory, int change)
{
    return memory->count < REGIONS_ASSURED
               ? 0
               : __atomic_add_fetch(&extra_regions, change, __ATOMIC_RELAXED);
}

int guest_memory_add(struct guest_memory *memory, struct message_region given, int fd,
                     const char *owner, struct error *error)
{
    struct guest_region region = {.guest_address = given.guest_address,
                                  .size = given.size,
                                  .front_end_address = given.front_end_address};
    int rc = check_region(memory, &region, error);

    if (rc < 0)
        return rc;
    if (count_extra(memory, 1) > EXTRA_REGIONS_MAX)
        error_format(error, -ENOSPC, "all guests together have their limit of %d extra regions",
                     EXTRA_REGIONS_MAX);
    else
        region.host = mapping_of_file(&region.mapping, fd, given.file_offset, region.size, error);
    if (!region.host) {
        count_extra(memory, -1);
        return error->code;
    }
    dma_register(region.host, region.size, fd, given.file_offset, owner);

    unsigned place = memory->count++;
    for (; place > 0 && memory->regions[place - 1].size < region.size; place--)
        memory->regions[place] = memory->regions[place - 1];
    memory->regions[place] = region;
    sort_by_address(memory);
    return 0;
}

static void drop_region(struct guest_memory *memory, unsigned place)
{
    struct guest_region *region = &memory->regions[place];

    dma_unregister(region->host);
    mapping_free(region->mapping);
    memmove(region, region + 1, (--memory->count - place) * sizeof(*region));
    memory->regions[memory->count] = (struct guest_region){0};
    count_extra(memory, -1);
}

int guest_memory_remove(struct guest_memory *memory, struct message_region given,
                        struct error *error)
{
    const struct guest_region *region = guest_memory_region(memory, given.guest_address);

    if (!region || region->guest_address != given.guest_address || region->size != given.size)
        return fail(error, -ENOENT, "there is no memory region of %lu bytes at %#lx", given.size,
                    given.guest_address);
    drop_region(memory, region - memory->regions);
    sort_by_address(memory);
    return 0;
}

void guest_memory_clear(struct guest_memory *memory)
{
    while (memory->count)
        drop_region(memory, memory->count - 1);
}

/* Entry by entry, so that the pages of unused ones stay untouched. */
void guest_memory_swap(struct guest_memory *one, struct guest_memory *other)
{
    unsigned count = one->count;

    for (unsigned i = 0; i < MAX(one->count, other->count); i++) {
        struct guest_region region = one->regions[i];

        one->regions[i] = other->regions[i];
        other->regions[i] = region;
    }
    one->count = other->count;
    other->count = count;
    sort_by_address(one);
    sort_by_address(other);
}

bool guest_memory_is_lost(const struct guest_memory *memory)
{
    for (unsigned i = 0; i < memory->count; i++)
        if (mapping_is_lost(memory->regions[i].mapping))
            return true;
    return false;
}

__attribute__((noinline)) const struct guest_region *
guest_memory_search(const struct guest_memory *memory, uint64_t address)
{
    for (unsigned low = 0, high = memory->count; low < high;) {
        unsigned middle = (low + high) / 2;
        const struct guest_region *region = &memory->regions[memory->by_address[middle]];

        if (address < region->guest_address)
            high = middle;
        else if (address - region->guest_address >= region->size)
            low = middle + 1;
        else
            return region;
    }
    return NULL;
}

static void *piece_of(const struct guest_region *region, uint64_t offset, uint64_t *bytes)
{
    *bytes = MIN(*bytes, region->size - offset);
    return region->host + offset;
}

void *guest_memory_piece(const struct guest_memory *memory, uint64_t address, uint64_t *bytes)
{
    const struct guest_region *region = guest_memory_region(memory, address);

    return region ? piece_of(region, address - region->guest_address, bytes) : NULL;
}

void *guest_memory_at_front_end(const struct guest_memory *memory, uint64_t address, uint64_t bytes)
{
    for (unsigned i = 0; i < memory->count; i++) {
        const struct guest_region *region = &memory->regions[i];
        uint64_t offset = address - region->front_end_address;

        if (range_fits(offset, bytes, region->size))
            return region->host + offset;
    }
    return NULL;
}

void *guest_memory_piece_at_front_end(const struct guest_memory *memory, uint64_t address,
                                      uint64_t *bytes)
{
    for (unsigned i = 0; i < memory->count; i++) {
        const struct guest_region *region = &memory->regions[i];

        if (address - region->front_end_address < region->size)
            return piece_of(region, address - region->front_end_address, bytes);
    }
    return NULL;
}
