#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/core/private.h"
#include "bdev/lvol/internal.h"
#include "bdev/lvol/transit.h"

struct window {
    struct bdev bdev;
    struct lvol *lvol;
};

static struct bdev *layer_of(const struct bdev *window)
{
    return window ? &container_of(window, struct window, bdev)->lvol->bdev : NULL;
}

static void submit(struct bdev *window, struct bdev_io *io)
{
    io->unthrottle = NULL; /* so a write that finds no space fails, and does not wait */
    lvol_ops.submit(layer_of(window), io);
}

static int describe_extent(struct bdev *window, struct bdev *since, uint64_t offset,
                           struct bdev_extent *extent)
{
    return lvol_ops.extent(layer_of(window), layer_of(since), offset, extent);
}

static const struct bdev_ops window_ops = {"window", .submit = submit, .extent = describe_extent};

struct bdev *lvol_window_open(struct lvol *lvol, struct error *error)
{
    struct window *window = must_alloc(sizeof(*window));
    char name[NAME_BYTES];

    window->lvol = lvol;
    snprintf(name, sizeof(name), "%s/%s", lvol->store->catalog.name, lvol->record.name);
    /* The layer's own code reads these of a layer that is no bdev, too. */
    if (!lvol->registered)
        memcpy(lvol->bdev.name, name, sizeof(name));
    if ((lvol->registered || lvol_describe(lvol, &lvol->bdev, error) == 0) &&
        lvol_describe(lvol, &window->bdev, error) == 0) {
        window->bdev.ops = &window_ops;
        window->bdev.on_volume = false; /* no limit under it applies to a job */
        if (bdev_private_begin(&window->bdev, name, error) == 0)
            return &window->bdev;
    }
    free(window);
    return NULL;
}

void lvol_window_close(struct bdev *window)
{
    if (!window)
        return;
    bdev_private_end(window);
    free(container_of(window, struct window, bdev));
}
