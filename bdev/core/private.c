#include "bdev/core/private.h"

#include <stdio.h>

#include "bdev/core/children.h"
#include "bdev/core/splitter.h"

int bdev_private_begin(struct bdev *bdev, const char *name, struct error *error)
{
    if (!(bdev->stats = pages_alloc(reactor_count * sizeof(*bdev->stats))))
        return fail(error, -ENOMEM, "no memory is left for bdev '%s'", name);
    snprintf(bdev->name, sizeof(bdev->name), "%s", name);
    bdev->physical_block_size = bdev->physical_block_size ?: bdev->block_size;
    splitter_attach(bdev);
    /* The stack under it stays ready for a layer of this height. */
    bdev_edges_attach(bdev);
    bdev_edges_detach(bdev);
    return 0;
}

void bdev_private_end(struct bdev *bdev)
{
    bdev_relay_detach(bdev);
    splitter_detach(bdev);
    pages_free(bdev->stats, reactor_count * sizeof(*bdev->stats));
}
