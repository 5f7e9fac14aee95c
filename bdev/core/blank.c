#include "bdev/core/blank.h"

#include <string.h>

#include "base/control.h"
#include "base/dma.h"

/* Partition tables, file systems and volume managers all leave a mark in one of the two ends. */
#define END_BYTES (4 * MIB + 64 * KIB)

int bdev_check_blank(struct bdev *bdev, struct error *error)
{
    uint64_t bytes = MIN(bdev->size, END_BYTES), offsets[] = {0, bdev->size - bytes};
    char *buffer = dma_alloc(END_BYTES);
    int rc = buffer ? 0 : fail(error, -ENOMEM, "no memory is left to look at a bdev");

    CONTROL_UNLOCKED("its storage");
    for (size_t i = 0; rc == 0 && i < ARRAY_SIZE(offsets); i++)
        if ((rc = bdev_io_wait(bdev, BDEV_READ, 0, offsets[i], bytes, buffer)) < 0)
            error_format(error, rc, "cannot see what bdev '%s' holds", bdev_title(bdev));
        else if (buffer[0] || memcmp(buffer, buffer + 1, bytes - 1) != 0)
            rc = fail_for(error, -EEXIST, "holds_data", "bdev", bdev_title(bdev),
                          "bdev '%s' holds data; set force to overwrite it", bdev_title(bdev));
    if (buffer)
        dma_free(buffer, END_BYTES);
    return rc;
}
