/*
 * The registry of memory that devices transfer to and from: the daemon's own, and its guests'.
 * Any thread but a reactor, except dma_address().
 *
 * Nothing is mapped, and so nothing is pinned, unless a mapper is set. Memory that cannot be
 * mapped stays registered, and has no device address.
 */
#pragma once

#include "base/error.h"

#define DMA_RANGES_MAX 32
#define DMA_BUCKETS 2048

/* Zeroed and page-aligned. NULL when there is none. */
void *dma_alloc(size_t bytes);
void dma_free(void *memory, size_t bytes);

/*
 * Memory that maps `fd` from `offset`. The same stretch of the same open file is pinned once,
 * however often it is registered. `owner` is for messages, and may be NULL.
 */
void dma_register(void *memory, size_t bytes, int fd, uint64_t offset, const char *owner);
/* No device may still be using it. */
void dma_unregister(void *memory);

/* An IOMMU. */
struct dma_mapper {
    int (*map)(void *memory, uint64_t address, size_t bytes);
    int (*unmap)(uint64_t address, size_t bytes);
    unsigned range_count;
    struct dma_range {
        uint64_t first, last;
    } ranges[DMA_RANGES_MAX]; /* the device addresses that it can map, ascending */
};

/* From now on new memory is mapped. May be repeated with other ranges. NULL unmaps everything. */
void dma_set_mapper(const struct dma_mapper *mapper);
/* Maps what is not mapped yet. Fails only for memory from dma_alloc(), which goes first. */
int dma_map_all(struct error *error);
/* The device address of a whole block from dma_alloc(). */
int dma_locate(const void *memory, uint64_t *address, struct error *error);

/*
 * What reactors read. A table never changes: it is replaced, and freed once every reactor has
 * ended its turn. A bucket narrows the search to the few entries in one slice of the addresses.
 */
struct dma_table {
    uintptr_t base;
    unsigned shift;
    uint32_t first[DMA_BUCKETS + 1]; /* the first entry that ends after the bucket starts */
    struct dma_entry {
        uintptr_t start, end;
        uint64_t displacement;
    } entries[]; /* ascending, then one that matches nothing */
};

extern const struct dma_table *dma_table;

/* On a reactor. 0 unless all of the range lies in one mapped region. */
static ALWAYS_INLINE uint64_t dma_address(const void *memory, size_t bytes)
{
    const struct dma_table *table = load_acquire(&dma_table);
    uintptr_t start = (uintptr_t)memory;

    if (unlikely(!table))
        return 0;
    uintptr_t bucket = (start - table->base) >> table->shift;
    if (unlikely(bucket >= DMA_BUCKETS))
        return 0;

    size_t low = table->first[bucket], high = table->first[bucket + 1];
    while (unlikely(table->entries[low].end <= start)) {
        size_t middle = (low + high) / 2;

        if (table->entries[middle].end <= start)
            low = middle + 1;
        else
            high = middle;
    }
    const struct dma_entry *entry = &table->entries[low];
    return likely(start >= entry->start && bytes <= entry->end - start)
               ? start + entry->displacement
               : 0;
}
