/* Makes the host's PDUs, and sends all that are queued with one call. */
#include <string.h>
#include <sys/socket.h>

#include "base/crc32c.h"
#include "nvme/tcp/queue.h"

#define BATCH_SEGMENTS 256
/* Sending copies, and the reactor's other queues wait meanwhile. */
#define BATCH_BYTES MIB

static ALWAYS_INLINE uint32_t digest_bytes(const struct nvme_tcp_slot *slot)
{
    return slot->header.common.flags & PDU_DATA_DIGEST ? PDU_DIGEST_BYTES : 0;
}

/* Completes the header, and queues the PDU with the slot's next `data_bytes`. */
static ALWAYS_INLINE void queue_pdu(struct nvme_tcp_queue *queue, struct nvme_tcp_slot *slot,
                                    struct pdu_common common, uint32_t data_bytes)
{
    const struct nvme_tcp_link *link = &queue->link;
    unsigned end = common.header_bytes;

    common.flags |= link->digests & (data_bytes ? UINT8_MAX : PDU_HEADER_DIGEST);
    end += common.flags & PDU_HEADER_DIGEST ? PDU_DIGEST_BYTES : 0;
    slot->header_bytes = end;
    if (data_bytes) {
        if (unlikely(link->alignment > 4)) {
            slot->header_bytes = roundup(end, link->alignment);
            memset(slot->header.bytes + end, 0, slot->header_bytes - end);
        }
        common.data_offset = slot->header_bytes;
    }
    slot->header.common = common;
    slot->header.common.bytes = slot->header_bytes + data_bytes + digest_bytes(slot);
    if (common.flags & PDU_HEADER_DIGEST) {
        uint32_t digest = crc32c(0, slot->header.bytes, common.header_bytes);

        memcpy(slot->header.bytes + common.header_bytes, &digest, sizeof(digest));
    }
    if (common.flags & PDU_DATA_DIGEST) {
        ASSERT(slot->iov == &slot->own);
        slot->digest = crc32c(0, (char *)slot->own.iov_base + slot->moved, data_bytes);
    }
    slot->data_bytes = data_bytes;
    slot->moved += data_bytes;

    slot->queued = true;
    slot->next = NULL;
    *(queue->first_queued ? &queue->last_queued->next : &queue->first_queued) = slot;
    queue->last_queued = slot;
}

void nvme_tcp_slot_queue_capsule(struct nvme_tcp_queue *queue, struct nvme_tcp_slot *slot)
{
    struct nvme_command *command = &slot->header.capsule.command;

    slot->granted =
        slot->to_controller && slot->bytes <= queue->link.capsule_bytes ? slot->bytes : 0;
    command->flags = NVME_FLAG_SGL;
    command->id = slot->id;
    command->data.sgl = (struct nvme_sgl){
        .bytes = slot->bytes, .type = slot->granted ? NVME_SGL_IN_CAPSULE : NVME_SGL_TRANSPORT};
    queue_pdu(queue, slot, (struct pdu_common){PDU_COMMAND, 0, sizeof(struct pdu_command)},
              slot->granted);
}

void nvme_tcp_slot_queue_data(struct nvme_tcp_queue *queue, struct nvme_tcp_slot *slot)
{
    uint32_t left = slot->granted - slot->moved, bytes = MIN(left, queue->link.pdu_bytes);

    slot->header.transfer = (struct pdu_transfer){{0}, slot->id, slot->tag, slot->moved, bytes};
    queue_pdu(queue, slot,
              (struct pdu_common){PDU_H2C_DATA, bytes == left ? PDU_LAST : 0,
                                  sizeof(struct pdu_transfer)},
              bytes);
}

/* Appends what follows the first `skip` bytes of the slot's PDU, as far as there is room. */
static ALWAYS_INLINE struct iovec *list_pdu(struct nvme_tcp_slot *slot, uint32_t skip,
                                            struct iovec *list, struct iovec *end)
{
    if (skip < slot->header_bytes)
        *list++ = (struct iovec){slot->header.bytes + skip, slot->header_bytes - skip};
    skip -= MIN(skip, slot->header_bytes);
    if (skip < slot->data_bytes)
        list = nvme_tcp_slot_slice(slot, slot->moved - slot->data_bytes + skip,
                                   slot->data_bytes - skip, list, end);
    skip -= MIN(skip, slot->data_bytes);
    if (digest_bytes(slot) && list < end)
        *list++ = (struct iovec){(char *)&slot->digest + skip, PDU_DIGEST_BYTES - skip};
    return list;
}

static void advance(struct nvme_tcp_queue *queue, size_t bytes)
{
    for (bytes += queue->sent; bytes;) {
        struct nvme_tcp_slot *slot = queue->first_queued;

        ASSERT(slot);
        slot->announced = true;
        if (bytes < slot->header.common.bytes)
            break;
        bytes -= slot->header.common.bytes;
        queue->first_queued = slot->next;
        slot->queued = false;
        if (unlikely(slot->answered))
            nvme_tcp_slot_end(queue, slot, (struct nvme_tcp_outcome){slot->status});
        else if (slot->moved < slot->granted)
            nvme_tcp_slot_queue_data(queue, slot);
    }
    queue->sent = bytes;
}

bool nvme_tcp_queue_send(struct nvme_tcp_queue *queue)
{
    struct iovec list[BATCH_SEGMENTS], *next = list, *end = list + BATCH_SEGMENTS;
    uint32_t skip = queue->sent, bytes = 0;

    if (!queue->first_queued || unlikely(queue->failure))
        return false;
    for (struct nvme_tcp_slot *slot = queue->first_queued;
         slot && next < end && bytes < BATCH_BYTES; slot = slot->next, skip = 0) {
        next = list_pdu(slot, skip, next, end);
        bytes += slot->header.common.bytes;
    }

    struct msghdr message = {.msg_iov = list, .msg_iovlen = next - list};
    ssize_t sent = sendmsg(queue->link.fd, &message, MSG_NOSIGNAL);
    if (sent < 0)
        nvme_tcp_queue_note_errno(queue, list, next);
    else
        advance(queue, sent);
    return sent > 0;
}
