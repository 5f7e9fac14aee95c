/*
 * Reads the controller's PDUs, and believes nothing in them. Many small ones come with one call,
 * into the queue's `input`. The data of a large one goes straight to its command's buffers.
 */
#include <string.h>
#include <sys/socket.h>

#include "base/crc32c.h"
#include "base/iov.h"
#include "nvme/tcp/queue.h"

#define BULK_BYTES (16 * KIB)
#define BULK_SEGMENTS 80
/* Room for the longest header, and little else. */
#define BULK_INPUT_BYTES 512
/* Receiving copies, and the reactor's other queues wait meanwhile. */
#define TURN_BYTES MIB

/* NULL, with the queue failed, unless the controller can know of such a command. */
static ALWAYS_INLINE struct nvme_tcp_slot *find_slot(struct nvme_tcp_queue *queue, uint16_t id)
{
    struct nvme_tcp_slot *slot = &queue->slots[id % NVME_TCP_DEPTH_MAX];

    if (likely(slot->context && slot->id == id && slot->announced && !slot->answered))
        return slot;
    nvme_tcp_queue_fail(queue, "the target named a command that is not in flight");
    return NULL;
}

static bool take_answer(struct nvme_tcp_queue *queue, struct nvme_tcp_slot *slot, uint16_t status,
                        uint64_t result)
{
    if (unlikely(!status && (slot->moved != slot->bytes || slot->queued)))
        return nvme_tcp_queue_fail(queue, "the target reported success before all data had moved");
    slot->status = status ?: slot->status;
    /* The stream has no way to take a PDU back. */
    if (unlikely(slot->queued))
        slot->answered = true;
    else
        nvme_tcp_slot_end(queue, slot, (struct nvme_tcp_outcome){slot->status, .result = result});
    return true;
}

static bool take_response(struct nvme_tcp_queue *queue, struct nvme_completion completion)
{
    struct nvme_tcp_slot *slot = find_slot(queue, completion.tag);
    uint16_t status = completion.tag >> 17;

    return slot && take_answer(queue, slot, NVME_STATUS_CODE(status) ? status : 0,
                               (uint64_t)completion.reserved << 32 | completion.result);
}

static bool take_r2t(struct nvme_tcp_queue *queue, const struct pdu_transfer *pdu)
{
    struct nvme_tcp_slot *slot = find_slot(queue, pdu->command_id);

    if (!slot)
        return false;
    if (!slot->to_controller || slot->queued)
        return nvme_tcp_queue_fail(queue, "the target asked for data out of turn");
    if (pdu->offset != slot->granted || !pdu->bytes || pdu->bytes > slot->bytes - slot->granted)
        return nvme_tcp_queue_fail(queue, "the target asked for data out of range");
    slot->tag = pdu->tag;
    slot->granted += pdu->bytes;
    nvme_tcp_slot_queue_data(queue, slot);
    return true;
}

static bool begin_data(struct nvme_tcp_queue *queue, const struct pdu_transfer *pdu)
{
    struct nvme_tcp_slot *slot = find_slot(queue, pdu->command_id);
    unsigned digest_bytes = queue->link.digests & PDU_DATA_DIGEST ? PDU_DIGEST_BYTES : 0;
    uint8_t flags = pdu->common.flags;

    if (!slot)
        return false;
    if (pdu->common.bytes != (uint64_t)pdu->common.data_offset + pdu->bytes + digest_bytes ||
        ((flags ^ queue->link.digests) & PDU_DATA_DIGEST) ||
        (flags & (PDU_SUCCESS | PDU_LAST)) == PDU_SUCCESS)
        return nvme_tcp_queue_fail(queue, "the target sent a malformed data PDU");
    if (slot->to_controller || pdu->offset != slot->moved || !pdu->bytes ||
        pdu->bytes > slot->bytes - slot->moved)
        return nvme_tcp_queue_fail(queue, "the target sent data out of range");
    queue->filling = slot;
    queue->data_left = pdu->bytes;
    queue->digest = 0;
    queue->ends_command = flags & PDU_SUCCESS;
    queue->expects_bulk = pdu->bytes >= BULK_BYTES && !digest_bytes;
    return true;
}

static const char *termination_text(uint16_t status)
{
    static const char *const texts[] = {
        "the target ended the connection",
        "the target ended the connection over a header field",
        "the target ended the connection over the order of PDUs",
        "the target ended the connection over a header digest",
        "the target ended the connection over data out of range",
        "the target ended the connection over a limit of data",
        "the target ended the connection over a parameter that it does not support",
    };

    return texts[status < ARRAY_SIZE(texts) ? status : 0];
}

/* These two return how many bytes they have used: 0 if they need more, or the queue has failed. */

static size_t take_header(struct nvme_tcp_queue *queue, const char *input, size_t available)
{
    bool has_digest = queue->link.digests & PDU_HEADER_DIGEST;
    size_t bytes = sizeof(union pdu_incoming) + (has_digest ? PDU_DIGEST_BYTES : 0);
    union pdu_incoming pdu;

    if (available < sizeof(pdu))
        return 0;
    memcpy(&pdu, input, sizeof(pdu));

    uint8_t type = pdu.common.type;
    if (unlikely(type == PDU_C2H_TERMINATE))
        return nvme_tcp_queue_fail(queue, termination_text(pdu.terminate.status));
    if (unlikely(
            (type != PDU_RESPONSE && type != PDU_C2H_DATA && type != PDU_R2T) ||
            pdu.common.header_bytes != sizeof(pdu) ||
            ((pdu.common.flags ^ queue->link.digests) & PDU_HEADER_DIGEST) ||
            (type == PDU_C2H_DATA ? pdu.common.data_offset < bytes : pdu.common.bytes != bytes)))
        return nvme_tcp_queue_fail(queue, "the target sent a malformed PDU header");
    if (type == PDU_C2H_DATA)
        bytes = pdu.common.data_offset;
    if (available < bytes)
        return 0;
    if (has_digest) {
        uint32_t digest = crc32c(0, input, sizeof(pdu));

        if (memcmp(&digest, input + sizeof(pdu), sizeof(digest)) != 0)
            return nvme_tcp_queue_fail(queue, "a PDU header has the wrong digest");
    }

    bool taken = type == PDU_RESPONSE ? take_response(queue, pdu.completion)
                 : type == PDU_R2T    ? take_r2t(queue, &pdu.transfer)
                                      : begin_data(queue, &pdu.transfer);
    return taken ? bytes : 0;
}

static void end_data(struct nvme_tcp_queue *queue)
{
    struct nvme_tcp_slot *slot = queue->filling;

    queue->filling = NULL;
    if (queue->ends_command)
        take_answer(queue, slot, 0, 0);
}

static void count_data(struct nvme_tcp_queue *queue, size_t bytes)
{
    queue->filling->moved += bytes;
    queue->data_left -= bytes;
    if (!queue->data_left && !(queue->link.digests & PDU_DATA_DIGEST))
        end_data(queue);
}

static size_t take_data(struct nvme_tcp_queue *queue, const char *input, size_t available)
{
    struct nvme_tcp_slot *slot = queue->filling;
    size_t bytes = MIN(available, queue->data_left);

    if (bytes) {
        if (queue->link.digests & PDU_DATA_DIGEST)
            queue->digest = crc32c(queue->digest, input, bytes);
        iov_scatter(slot->iov, slot->iov_count, slot->moved, input, bytes);
        count_data(queue, bytes);
        return bytes;
    }
    if (available < PDU_DIGEST_BYTES)
        return 0;
    /* That costs the command, and not the connection (transport specification, "Digest Errors"). */
    if (memcmp(&queue->digest, input, PDU_DIGEST_BYTES) != 0)
        slot->status = NVME_STATUS_TRANSIENT_TRANSPORT;
    end_data(queue);
    return PDU_DIGEST_BYTES;
}

static void take_input(struct nvme_tcp_queue *queue)
{
    size_t at = 0, used = 1;

    for (; used && at < queue->input_bytes && !queue->failure; at += used)
        used = (queue->filling ? take_data : take_header)(queue, queue->input + at,
                                                          queue->input_bytes - at);
    queue->input_bytes -= at;
    memmove(queue->input, queue->input + at, queue->input_bytes);
}

/* Returns how many bytes came. `*drained` says that the socket had no more. */
static size_t receive_once(struct nvme_tcp_queue *queue, bool *drained)
{
    struct iovec list[BULK_SEGMENTS + 1], *next = list;
    size_t direct = 0, room = queue->expects_bulk ? BULK_INPUT_BYTES : sizeof(queue->input);

    if (queue->filling && queue->expects_bulk) {
        next = nvme_tcp_slot_slice(queue->filling, queue->filling->moved, queue->data_left, list,
                                   list + BULK_SEGMENTS);
        direct = iov_bytes(list, next - list);
    }
    room -= queue->input_bytes;
    *next++ = (struct iovec){queue->input + queue->input_bytes, room};

    ssize_t bytes = direct
                        ? recvmsg(queue->link.fd,
                                  &(struct msghdr){.msg_iov = list, .msg_iovlen = next - list}, 0)
                        : recv(queue->link.fd, list->iov_base, room, 0);
    *drained = bytes < (ssize_t)(direct + room);
    if (bytes == 0)
        return nvme_tcp_queue_fail(queue, "the target closed the connection");
    if (bytes < 0) {
        nvme_tcp_queue_note_errno(queue, list, next);
        return 0;
    }
    direct = MIN(direct, (size_t)bytes);
    if (direct)
        count_data(queue, direct);
    queue->input_bytes += bytes - direct;
    take_input(queue);
    return bytes;
}

bool nvme_tcp_queue_receive(struct nvme_tcp_queue *queue)
{
    bool drained = false;
    size_t bytes = 0;

    /* Small answers are handed over batch by batch, so that new commands can follow them. */
    while (!queue->failure && !drained && (!bytes || (queue->expects_bulk && bytes < TURN_BYTES)))
        bytes += receive_once(queue, &drained);
    return bytes;
}
