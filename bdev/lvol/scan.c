/* Reads an area ahead of whoever looks at its sectors. */
#include <stdlib.h>

#include "bdev/lvol/internal.h"

#define WINDOWS 4
#define AHEAD 4 /* sectors */
#define WINDOW_SECTORS (LVOL_BUFFER_BYTES / WINDOWS / LVOL_SECTOR)

struct window {
    struct lvol_batch batch;
    struct lvol_sector *sectors;
    uint64_t offset;
    uint32_t first, count;
};

/* Returns where the next window starts. */
static uint32_t start_window(struct lvol_store *store, enum lvol_area area, struct window *window,
                             uint32_t first, uint32_t end)
{
    uint32_t count = first < end ? lvol_area_locate(store, area, first, &window->offset) : 0;

    window->first = first;
    window->count = MIN(count, MIN(end - first, WINDOW_SECTORS));
    window->batch.base = store->base;
    window->batch.status = 0;
    if (window->count)
        lvol_batch_add(&window->batch, BDEV_READ, window->offset,
                       (uint64_t)window->count * LVOL_SECTOR, window->sectors);
    lvol_batch_start(&window->batch);
    return first + window->count;
}

/* After an error it goes block by block, so that a bad one costs no other. */
static bool visit_window(struct lvol_store *store, struct window *window, lvol_visit_fn *visit,
                         void *context)
{
    bool failed = lvol_batch_wait(&window->batch) < 0, readable = true;
    uint32_t block = store->super.block_size;

    for (uint32_t i = 0; i < window->count; i++) {
        uint64_t at = (uint64_t)i * LVOL_SECTOR;

        /* The drive has put it into memory, past every cache. */
        for (size_t line = 0; i + AHEAD < window->count && line < LVOL_SECTOR; line += CACHE_LINE)
            prefetch_read((char *)&window->sectors[i + AHEAD] + line);
        if (failed && at % block == 0)
            readable = bdev_io_wait(store->base, BDEV_READ, 0, window->offset + at, block,
                                    &window->sectors[i]) == 0;
        if (!visit(context, window->first + i, readable ? &window->sectors[i] : NULL))
            return false;
    }
    return true;
}

void lvol_scan(struct lvol_store *store, enum lvol_area area, uint32_t first, uint32_t end,
               lvol_visit_fn *visit, void *context)
{
    struct window *windows = must_alloc(WINDOWS * sizeof(*windows)), *window = windows;

    for (unsigned i = 0; i < WINDOWS; i++) {
        windows[i].sectors = (struct lvol_sector *)store->buffer + i * WINDOW_SECTORS;
        first = start_window(store, area, &windows[i], first, end);
    }
    while (window->count && visit_window(store, window, visit, context)) {
        first = start_window(store, area, window, first, end);
        window = window + 1 == windows + WINDOWS ? windows : window + 1;
    }
    for (unsigned i = 0; i < WINDOWS; i++)
        lvol_batch_wait(&windows[i].batch);
    free(windows);
}
