/*
 * The registry of memory that devices transfer to and from: the daemon's own, and its guests'.
 * Reactors must not call these functions, unless a function says otherwise.
 *
 * Nothing is mapped, and so nothing is pinned, unless a mapper is set. Then the daemon's own memory
 * is, and of its guests' only what dma_ask_to_pin() has named. An IOMMU holds on to pages, while
 * whoever owns a memory file can replace them unnoticed, and no seal that allows our writable
 * mapping stops that. So the caller must have been promised that a guest's pages stay.
 */
#pragma once

#include "base/dma_table.h"
#include "base/error.h"

/* Returns zeroed, page-aligned memory, or NULL when there is none. */
void *dma_alloc(size_t bytes);
void dma_free(void *memory, size_t bytes);

/*
 * Registers a guest's memory, which maps `fd` from `offset`. The descriptor stays the caller's.
 * `owner` is for messages, and may be NULL. This waits for no IOMMU and no reactor. With -1 for
 * `fd` it is the process's own memory, as from dma_alloc(), and is mapped at once.
 */
void dma_register(void *memory, size_t bytes, int fd, uint64_t offset, const char *owner);
/* No request may still be using it. This waits only if it was asked to be pinned. */
void dma_unregister(void *memory);

/*
 * Between these two, which nest, a thread serves dma_ask_to_pin(). They need the control lock and
 * a mapper. What it has pinned stays so until it is unregistered. A stretch of one open file is
 * pinned once, however often it was registered in that time.
 */
int dma_pinning_begin(struct error *error);
void dma_pinning_end(void);
/*
 * A reactor calls this for a buffer of a request in flight, to have the region round it mapped
 * later. The reactor's next call may replace the request, so ask again while the buffer has no
 * address.
 */
void dma_ask_to_pin(const void *buffer);

/* From now on dma_alloc() maps. May be repeated with other ranges. NULL unmaps everything. */
void dma_set_mapper(const struct dma_mapper *mapper);
/* Maps all that is from dma_alloc(), and gives guests' memory that failed another chance. */
int dma_map_all(struct error *error);
/* Sets `address` to the device address of a whole block from dma_alloc(). */
int dma_locate(const void *memory, uint64_t *address, struct error *error);
