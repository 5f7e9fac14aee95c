/*
 * The devices' address space, and the table of it that reactors read. For base/dma.c only, which
 * lets one thread in at a time.
 */
#pragma once

#include "base/dma_table.h"

/* A range of device addresses, in whole pages. */
struct dma_extent {
    uint64_t address, bytes;
    unsigned windows; /* that lead to it */
    TAILQ_ENTRY(dma_extent) link;
};

/*
 * A range of the daemon's addresses. Several can map to one extent, since an IOMMU holds on to
 * pages and not to addresses.
 */
struct dma_window {
    char *start;
    size_t bytes;
    struct dma_extent *extent; /* NULL: devices cannot reach it */
    TAILQ_ENTRY(dma_window) link;
};

/* This lists the windows that have an extent, in order of address. */
extern TAILQ_HEAD(dma_window_list, dma_window) dma_windows;

size_t dma_page_offset(const void *memory);
/* Returns the size in bytes of all the pages that the window touches. */
uint64_t dma_window_span(const struct dma_window *window);
uint64_t dma_window_address(const struct dma_window *window);

/* Finds room for a window's pages, and maps nothing. It returns NULL when there is none. */
struct dma_extent *dma_extent_reserve(const struct dma_mapper *mapper,
                                      const struct dma_window *window);
void dma_extent_free(struct dma_extent *extent);

/*
 * These give a window an extent, or take it away. Reactors learn of that in dma_table_publish().
 * Closing returns the extent if no other window uses it.
 */
void dma_window_open(struct dma_window *window, struct dma_extent *extent);
struct dma_extent *dma_window_close(struct dma_window *window);
/* On return no reactor still sees the table from before. */
void dma_table_publish(void);
