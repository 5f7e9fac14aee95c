#include "vhost/memory.h"

#include <string.h>

#include "base/dma.h"

static int check_region(const struct guest_memory *memory, const struct guest_region *region,
                        struct error *error)
{
    uint64_t total = 0;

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
        total += other->size;
    }
    if (memory->count == VHOST_REGIONS_MAX ||
        !range_fits(total, region->size, GUEST_MEMORY_MAX_BYTES))
        return fail(error, -EINVAL, "a guest's memory is limited to 16 TiB in %d regions",
                    VHOST_REGIONS_MAX);
    return 0;
}

int guest_memory_add(struct guest_memory *memory, struct guest_region region, int fd,
                     uint64_t file_offset, struct error *error)
{
    int rc = check_region(memory, &region, error);

    if (rc < 0)
        return rc;
    region.host = mapping_of_file(&region.mapping, fd, file_offset, region.size, error);
    if (!region.host)
        return error->code;
    dma_register(region.host, region.size, fd, file_offset, memory->owner);

    unsigned place = memory->count++;
    for (; place > 0 && memory->regions[place - 1].size < region.size; place--)
        memory->regions[place] = memory->regions[place - 1];
    memory->regions[place] = region;
    return 0;
}

void guest_memory_clear(struct guest_memory *memory)
{
    for (unsigned i = 0; i < memory->count; i++) {
        dma_unregister(memory->regions[i].host);
        mapping_free(memory->regions[i].mapping);
    }
    *memory = (struct guest_memory){0};
}

bool guest_memory_is_lost(const struct guest_memory *memory)
{
    for (unsigned i = 0; i < memory->count; i++)
        if (mapping_is_lost(memory->regions[i].mapping))
            return true;
    return false;
}

void *guest_memory_piece(const struct guest_memory *memory, uint64_t address, uint64_t *bytes)
{
    for (unsigned i = 0; i < memory->count; i++) {
        const struct guest_region *region = &memory->regions[i];
        uint64_t offset = address - region->guest_address;

        if (offset < region->size) {
            *bytes = MIN(*bytes, region->size - offset);
            return region->host + offset;
        }
    }
    return NULL;
}

bool guest_memory_read(const struct guest_memory *memory, uint64_t address, void *to, size_t bytes)
{
    for (uint64_t done = 0, length; done < bytes; done += length) {
        length = bytes - done;
        const void *piece = guest_memory_piece(memory, address + done, &length);

        if (!piece)
            return false;
        memcpy((char *)to + done, piece, length);
    }
    compiler_barrier(); /* later reads must be of the copy */
    return true;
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
