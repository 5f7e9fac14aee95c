#include "bdev/backends/nbd/command.h"

/* Never written, so its pages cost nothing. */
static char zeros[MIB];

/* NOLINTNEXTLINE(readability-non-const-parameter): libnbd sets the type */
static int on_reply(void *argument, int *error)
{
    struct command_progress *progress = argument;

    progress->error = *error;
    progress->in_flight = false;
    return 1;
}

static int64_t send_range(struct command *command, struct link *link, nbd_completion_callback done)
{
    const struct remote_io *io = &command->slot->io;
    uint64_t skip = command->progress.bytes, offset = io->offset + skip, length = io->length - skip;
    uint32_t flags = io->fua && link->can_fua ? LIBNBD_CMD_FLAG_FUA : 0;
    char *data = (char *)io->buffer + skip;

    if (io->op == BDEV_DISCARD) {
        command->progress.bytes += length;
        return nbd_aio_trim(link->handle, length, offset, done, 0);
    }
    if (io->op == BDEV_WRITE_ZEROES && link->can_zero) {
        command->progress.bytes += length;
        return nbd_aio_zero(link->handle, length, offset, done,
                            flags | (io->may_unmap ? 0 : LIBNBD_CMD_FLAG_NO_HOLE));
    }
    length = MIN(length, MIN(link->max_payload, sizeof(zeros)));
    command->progress.bytes += length;
    if (io->op == BDEV_READ)
        return nbd_aio_pread(link->handle, data, length, offset, done, 0);
    return nbd_aio_pwrite(link->handle, io->op == BDEV_WRITE ? data : zeros, length, offset, done,
                          flags);
}

bool command_advance(struct command *command, struct link *link)
{
    struct command_progress *progress = &command->progress;
    nbd_completion_callback done = {.callback = on_reply, .user_data = progress};
    const struct remote_io *io = &command->slot->io;
    bool needs_flush = io->op == BDEV_FLUSH || (io->fua && !link->can_fua);
    int64_t cookie;

    if (progress->in_flight)
        return false;
    /* The first is libnbd's word for a lost connection, and the second the server's for a stop. */
    if (progress->error == ENOTCONN || progress->error == ESHUTDOWN) {
        if (!link->failure.code)
            error_format(&link->failure, -ESHUTDOWN, "the server is shutting down");
        return false;
    }
    if (progress->error || (io->op == BDEV_DISCARD && !link->can_trim))
        return true;
    needs_flush &= link->can_flush && !progress->has_flushed;
    if (progress->bytes == io->length && !needs_flush)
        return true;
    if (link->failure.code)
        return false;

    progress->in_flight = true;
    if (progress->bytes < io->length) {
        cookie = send_range(command, link, done);
    } else {
        progress->has_flushed = true;
        cookie = nbd_aio_flush(link->handle, done, 0);
    }
    if (cookie < 0 || nbd_aio_is_dead(link->handle))
        link_fail(link);
    return false;
}

int command_status(const struct command *command)
{
    int error = command->progress.error;

    return !error || error == ENOSPC ? -error : error == EPERM ? -EROFS : -EIO;
}
