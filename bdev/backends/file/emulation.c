/*
 * Serves reads and writes that direct I/O cannot take as they are, through whole blocks of the
 * file in a buffer. On the file's worker, so they never run beside each other.
 *
 * A write of part of a block reads the block, and writes it back with its other sectors unchanged.
 * No other write to that block may land in between, or it would be undone.
 */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/iov.h"
#include "base/log.h"
#include "bdev/backends/file/engine.h"

#define BUFFER_BYTES (4 * FILE_ALIGNMENT_MAX)

/* A stretch of the request, and the whole blocks around it. */
struct window {
    uint64_t start;  /* of the blocks, in the file */
    size_t bytes;    /* of the blocks */
    size_t skip;     /* from there to the request's bytes */
    size_t length;   /* of those */
    uint64_t before; /* bytes of the request in earlier windows */
};

/* Returns how much there is, which is less than the window where the file ends within a block. */
static ssize_t read_window(const struct file_bdev *file, const struct window *window)
{
    ssize_t got = TEMP_FAILURE_RETRY(
        pread(file->backing.fd, file->worker.buffer, window->bytes, window->start));
    uint64_t size;
    struct error ignored;

    if (got < 0)
        return last_errno();
    if ((size_t)got == window->bytes)
        return got;
    /* Any other short read is an error further on, and what is missing must not be made up. */
    if ((size_t)got < window->skip + window->length ||
        backing_size(&file->backing, &size, &ignored) < 0 || size != window->start + got)
        return -EIO;
    return got;
}

/* Direct I/O could write the file's last, partial block only by making the file longer. */
static int write_at_end(const struct file_bdev *file, const struct window *window)
{
    int fd = backing_reopen(&file->backing, O_WRONLY | O_DSYNC);

    if (fd < 0)
        return fd;

    /* This descriptor has no locks. If we are killed, a mapping keeps them until the write ends. */
    void *pin = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE, file->backing.fd, 0);
    int rc = file_transfer(fd, true, file->worker.buffer + window->skip, window->length,
                           window->start + window->skip);
    posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
    close(fd);
    if (pin != MAP_FAILED)
        munmap(pin, 1);
    return rc;
}

static void fill_window(struct file_bdev *file, const struct bdev_io *io,
                        const struct window *window)
{
    char *data = file->worker.buffer + window->skip;

    if (io->op == BDEV_WRITE)
        iov_gather(data, io->iov, io->iov_count, window->before, window->length);
    else
        memset(data, 0, window->length);
}

static int rewrite_window(struct file_bdev *file, const struct bdev_io *io,
                          const struct window *window)
{
    ssize_t got =
        window->length == window->bytes ? (ssize_t)window->bytes : read_window(file, window);

    if (got < 0)
        return got;
    fill_window(file, io, window);
    if ((size_t)got < window->bytes)
        return write_at_end(file, window);
    return file_transfer(file->backing.fd, true, file->worker.buffer, window->bytes, window->start);
}

static int write_window(struct file_bdev *file, const struct bdev_io *io,
                        const struct window *window)
{
    /* Whole pages, which is what write_at_end() may write back. */
    uint64_t start = align_down(window->start, getpagesize());
    uint64_t end = align_up(window->start + window->bytes, getpagesize());

    /* The file has come to need larger blocks than it reported when it was opened. */
    if (file->bdev.shared && window->length < window->bytes) {
        log_limited(
            LOG_LEVEL_ERROR,
            "bdev '%s': a shared file cannot take a write of part of its blocks; create the "
            "bdev with a larger block_size, or without 'shared'",
            file->bdev.name);
        return -EOPNOTSUPP;
    }
    range_lock_take(&file->range_lock, start, end);
    int rc = rewrite_window(file, io, window);
    range_lock_give(&file->range_lock);
    return rc;
}

static int serve_window(struct file_bdev *file, const struct bdev_io *io,
                        const struct window *window)
{
    if (io->op != BDEV_READ)
        return write_window(file, io, window);

    ssize_t got = read_window(file, window);
    if (got < 0)
        return got;
    iov_scatter(io->iov, io->iov_count, window->before, file->worker.buffer + window->skip,
                window->length);
    return 0;
}

int file_emulate(struct file_bdev *file, const struct bdev_io *io, uint64_t offset, uint64_t end,
                 uint32_t alignment)
{
    int rc = 0;

    if (offset == end)
        return 0;
    if (!file->worker.buffer &&
        !(file->worker.buffer = aligned_alloc(FILE_ALIGNMENT_MAX, BUFFER_BYTES)))
        return -ENOMEM;
    while (offset < end && rc == 0) {
        struct window window = {.start = align_down(offset, alignment),
                                .before = offset - io->offset};

        window.bytes = MIN(align_up(end, alignment) - window.start, BUFFER_BYTES);
        window.skip = offset - window.start;
        window.length = MIN(end - offset, window.bytes - window.skip);
        rc = serve_window(file, io, &window);
        offset += window.length;
    }
    return rc;
}
