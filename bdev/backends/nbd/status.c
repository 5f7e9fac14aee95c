#include "bdev/backends/nbd/status.h"

#include <string.h>

#include "base/clock.h"

#define ASKED_BYTES GIB
/* How much counts as data when the server cannot be asked. It may be back for the rest. */
#define UNKNOWN_BYTES (16 * MIB)
#define TIMEOUT_NS (5 * NS_PER_S)

/* NOLINTNEXTLINE(readability-non-const-parameter): libnbd sets the type */
static int on_extents(void *argument, const char *context, uint64_t offset, uint32_t *entries,
                      size_t count, int *error)
{
    struct block_status *status = argument;
    uint32_t hole = LIBNBD_STATE_HOLE | LIBNBD_STATE_ZERO;

    if (count >= 2 && strcmp(context, LIBNBD_CONTEXT_BASE_ALLOCATION) == 0)
        status->reply =
            (struct bdev_extent){entries[0], (entries[1] & hole) == hole ? BDEV_EXTENT_ZEROS : 0};
    return 0;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): libnbd sets the type */
static int on_reply(void *argument, int *error)
{
    struct block_status *status = argument;

    if (*error)
        status->reply = (struct bdev_extent){0};
    status->in_flight = false;
    return 1;
}

/* A block that is a hole only in part counts as data. */
static void answer(struct question *question, struct bdev_extent reply, uint32_t block_size)
{
    if (!reply.length)
        reply = (struct bdev_extent){UNKNOWN_BYTES};
    else if (reply.flags && reply.length >= block_size)
        reply.length = align_down(reply.length, block_size);
    else
        reply = (struct bdev_extent){align_up(reply.length, block_size)};
    *question->extent =
        (struct bdev_extent){MIN(reply.length, question->extent->length), reply.flags};
    event_signal(&question->answered);
}

static void ask(struct block_status *status, struct question *question, struct link *link)
{
    status->asked = question;
    status->reply = (struct bdev_extent){0};
    status->deadline_ns = clock_ns() + TIMEOUT_NS;
    status->in_flight = true;
    if (nbd_aio_block_status(link->handle, MIN(question->extent->length, ASKED_BYTES),
                             question->offset, (nbd_extent_callback){on_extents, status},
                             (nbd_completion_callback){on_reply, status},
                             LIBNBD_CMD_FLAG_REQ_ONE) < 0)
        link_fail(link);
}

uint64_t block_status_serve(struct block_status *status, struct nbd_disk *disk, struct link *link)
{
    uint32_t block_size = disk->options.block_size;

    if (!link->is_up && status->in_flight)
        on_reply(status, &(int){ENOTCONN});
    for (;;) {
        if (status->asked && status->in_flight && clock_ns() < status->deadline_ns)
            return status->deadline_ns;
        if (status->asked)
            answer(status->asked, status->in_flight ? (struct bdev_extent){0} : status->reply,
                   block_size);
        status->asked = NULL;
        if (!status->waiting && !(status->waiting = mailbox_take(&disk->questions)))
            return UINT64_MAX;

        struct question *question = container_of(status->waiting, struct question, mail);
        status->waiting = status->waiting->next;
        if (!link->is_up || status->in_flight)
            answer(question, (struct bdev_extent){0}, block_size);
        else if (!link->has_block_status)
            event_signal(&question->answered);
        else
            ask(status, question, link);
    }
}
