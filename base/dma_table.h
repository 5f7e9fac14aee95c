/* How devices see memory: what an IOMMU offers, and the table of addresses that reactors read. */
#pragma once

#include "base/util.h"

#define DMA_RANGES_MAX 32
#define DMA_BUCKETS 2048

/* An IOMMU. */
struct dma_mapper {
    int (*map)(void *memory, uint64_t address, size_t bytes);
    int (*unmap)(uint64_t address, size_t bytes);
    unsigned range_count;
    struct dma_range {
        uint64_t first, last;
    } ranges[DMA_RANGES_MAX]; /* the device addresses that it can map, ascending */
};

/*
 * What reactors read. A table never changes: it is replaced, and freed once every reactor has
 * ended its turn. A bucket narrows the search to the few entries in one slice of the addresses.
 */
struct dma_entry {
    uintptr_t start, end;
    uint64_t displacement;
};

struct dma_table {
    uintptr_t base;
    unsigned shift;
    /* The first entry that ends after the bucket starts. */
    const struct dma_entry *first[DMA_BUCKETS + 1];
    struct dma_entry entries[]; /* ascending, then one that matches nothing */
};

extern const struct dma_table *dma_table;

/*
 * Returns the device address of a range, or 0 unless all of it lies in one mapped region. It runs
 * on a reactor.
 */
static ALWAYS_INLINE uint64_t dma_address(const void *memory, size_t bytes)
{
    const struct dma_table *table = load_acquire(&dma_table);
    uintptr_t start = (uintptr_t)memory, bucket = (start - table->base) >> table->shift;

    if (unlikely(bucket >= DMA_BUCKETS))
        return 0;

    const struct dma_entry *entry = table->first[bucket];
    if (unlikely(entry->end <= start))
        for (const struct dma_entry *high = table->first[bucket + 1]; entry->end <= start;) {
            const struct dma_entry *middle = entry + (high - entry) / 2;

            if (middle->end <= start)
                entry = middle + 1;
            else
                high = middle;
        }
    return likely(start >= entry->start && bytes <= entry->end - start)
               ? start + entry->displacement
               : 0;
}
