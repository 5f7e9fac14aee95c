/* A file's holes, for bdev_extent(). */
#include <unistd.h>

#include "base/clock.h"
#include "bdev/backends/file/engine.h"
#include "bdev/core/extents.h"

/* A search that has taken this long is remembered, for this many times as long as it took. */
#define SLOW_SEARCH_NS NS_PER_MS
#define MEMORY_FACTOR 100

/*
 * The search for the next hole goes through all the data up to it, however little was asked about,
 * so a copy in small steps would take quadratic time. To call a hole data is never wrong.
 */
static __thread struct data_run {
    const struct bdev *bdev;
    uint64_t start, end, until_ns;
} last;

static uint64_t end_of_data(const struct file_bdev *file, uint64_t offset)
{
    uint64_t began = clock_ns();

    if (last.bdev == &file->bdev && offset >= last.start && offset < last.end &&
        began < last.until_ns)
        return last.end;

    off_t hole = lseek(file->backing.fd, offset, SEEK_HOLE);
    uint64_t end = hole < 0 ? BDEV_SIZE_MAX : (uint64_t)hole, took = clock_ns() - began;
    if (took >= SLOW_SEARCH_NS)
        last = (struct data_run){&file->bdev, offset, end, began + MEMORY_FACTOR * took};
    return end;
}

/* Beyond the end of a file that was cut short, reads fail, so that is no hole. */
static uint64_t end_of_hole(const struct file_bdev *file, uint64_t offset)
{
    off_t end = lseek(file->backing.fd, offset, SEEK_DATA);

    if (end < 0 && errno == ENXIO)
        end = lseek(file->backing.fd, 0, SEEK_END);
    return end < 0 ? offset : MAX((uint64_t)end, offset);
}

int file_extent(struct bdev *bdev, struct bdev *since, uint64_t offset, struct bdev_extent *extent)
{
    const struct file_bdev *file = file_of(bdev);

    if (since)
        return -EINVAL;
    /* This host's view of a file that another host writes may be old. */
    if (file->backing.is_device || bdev->shared)
        return 0;

    uint64_t end = align_down(end_of_hole(file, offset), bdev->block_size);
    if (end > offset)
        extent->flags = BDEV_EXTENT_ZEROS;
    else
        end = align_up(MAX(end_of_data(file, offset), offset + 1), bdev->block_size);
    extent->length = MIN(extent->length, end - offset);
    return 0;
}

uint64_t file_modified_ns(struct bdev *bdev)
{
    const struct backing *backing = &file_of(bdev)->backing;
    struct stat status;

    if (backing->is_device || fstat(backing->fd, &status) < 0)
        return 0;
    return status.st_mtim.tv_sec * NS_PER_S + status.st_mtim.tv_nsec;
}
