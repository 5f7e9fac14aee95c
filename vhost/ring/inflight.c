#include "vhost/ring/inflight.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "vhost/ring/ring.h"

#define AREA_BYTES_MIN 64
#define AREA_BYTES_MAX (512 * MIB)
#define PAYLOAD_BYTES 24 /* with the padding that QEMU expects */

int inflight_check(const struct vhost_message *message, struct error *error)
{
    if (message->inflight.queue_count == 0 || message->inflight.queue_count > VHOST_QUEUES_MAX ||
        message->inflight.queue_size == 0 || message->inflight.queue_size > RING_SIZE_MAX)
        return fail(error, -EINVAL, "an in-flight area is for 1 to %d queues of 1 to %d entries",
                    VHOST_QUEUES_MAX, RING_SIZE_MAX);
    if (message->type == MSG_SET_INFLIGHT_FD &&
        (message->inflight.size < AREA_BYTES_MIN || message->inflight.size > AREA_BYTES_MAX ||
         message->inflight.file_offset % getpagesize()))
        return fail(error, -EINVAL, "an in-flight area starts on a page, and has up to 512 MiB");
    return 0;
}

int inflight_create(struct envelope *envelope, bool packed, struct error *error)
{
    struct vhost_message *message = &envelope->message;
    size_t record_bytes =
        ring_record_bytes(packed, MAX(message->inflight.queue_size, INFLIGHT_ENTRIES_MIN));
    size_t bytes = align_up(record_bytes, CACHE_LINE) * message->inflight.queue_count;
    int fd = memfd_create("ringway-inflight", MFD_CLOEXEC | MFD_ALLOW_SEALING);

    if (fd < 0 || ftruncate(fd, bytes) < 0 ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) < 0) {
        error_format(error, last_errno(), "cannot create an in-flight area of %zu bytes", bytes);
        close_fd(&fd);
        return error->code;
    }
    message->inflight.size = bytes;
    message->inflight.file_offset = 0;
    message->size = PAYLOAD_BYTES;
    envelope->fds[envelope->fd_count++] = fd;
    return 0;
}

int inflight_map(struct inflight_area *area, const struct envelope *envelope, struct error *error)
{
    const struct vhost_message *message = &envelope->message;

    *area = (struct inflight_area){.bytes = message->inflight.size,
                                   .queue_count = message->inflight.queue_count};
    area->records = mapping_of_file(&area->mapping, envelope->fds[0], message->inflight.file_offset,
                                    area->bytes, error);
    return area->records ? 0 : error->code;
}

void *inflight_record(const struct inflight_area *area, unsigned index, bool packed, unsigned size)
{
    if (index >= area->queue_count)
        return NULL;

    size_t stride = area->bytes / area->queue_count;
    return stride % sizeof(uint64_t) == 0 && stride >= ring_record_bytes(packed, size)
               ? area->records + index * stride
               : NULL;
}
