/* The life of a queue's commands. */
#include "nvme/tcp/queue.h"

#include <string.h>
#include <sys/mman.h>

#include "base/iov.h"

#define COPIES_BYTES (NVME_TCP_DEPTH_MAX * NVME_TCP_TRANSFER_BYTES_MAX)
#define ID_STEP 256
#define OVERDUE UINT32_MAX

_Static_assert(NVME_TCP_DEPTH_MAX < ID_STEP, "no command may have the id 0xffff");

struct nvme_tcp_queue *nvme_tcp_queue_new(bool data_digests, nvme_tcp_done_fn *done)
{
    struct nvme_tcp_queue *queue = pages_alloc(sizeof(*queue));

    if (!queue)
        return NULL;
    if (data_digests && !(queue->copies = pages_alloc(COPIES_BYTES))) {
        nvme_tcp_queue_free(queue);
        return NULL;
    }
    /* A small write is to touch one small page. */
    if (data_digests)
        madvise(queue->copies, COPIES_BYTES, MADV_NOHUGEPAGE);
    queue->done = done;
    queue->refusal = -EAGAIN;
    queue->failure = "it is not connected";
    for (unsigned i = NVME_TCP_DEPTH_MAX; i--;) {
        queue->slots[i].id = i;
        queue->slots[i].next = queue->idle;
        queue->idle = &queue->slots[i];
    }
    return queue;
}

void nvme_tcp_queue_free(struct nvme_tcp_queue *queue)
{
    if (queue && queue->copies)
        pages_free(queue->copies, COPIES_BYTES);
    if (queue)
        pages_free(queue, sizeof(*queue));
}

void nvme_tcp_queue_start(struct nvme_tcp_queue *queue, const struct nvme_tcp_link *link)
{
    ASSERT(!queue->in_flight && link->depth <= NVME_TCP_DEPTH_MAX);
    queue->link = *link;
    queue->limit = link->depth;
    queue->refusal = -EAGAIN;
    queue->filling = NULL;
    queue->input_bytes = queue->sent = 0;
    store_release(&queue->failure, NULL);
}

static ALWAYS_INLINE struct nvme_tcp_slot *take_slot(struct nvme_tcp_queue *queue, void *context)
{
    struct nvme_tcp_slot *slot = queue->idle;

    queue->idle = slot->next;
    counter_add(&queue->in_flight, 1);
    slot->context = context;
    slot->id += ID_STEP;
    slot->moved = slot->granted = slot->age_ms = slot->status = 0;
    slot->announced = slot->answered = false;
    return slot;
}

static void use_own(struct nvme_tcp_slot *slot, void *data, uint32_t bytes)
{
    slot->own = (struct iovec){data, bytes};
    slot->iov = &slot->own;
    slot->iov_count = 1;
    slot->bytes = bytes;
}

int nvme_tcp_queue_submit(struct nvme_tcp_queue *queue, const struct nvme_request *request,
                          uint32_t bytes, void *context)
{
    if (unlikely(queue->in_flight >= queue->limit))
        return queue->refusal;

    struct nvme_tcp_slot *slot = take_slot(queue, context);
    uint8_t opcode = request->opcode;
    uint32_t dwords[3];

    nvme_request_encode(request, dwords);
    slot->header.capsule.command =
        (struct nvme_command){opcode, .nsid = request->nsid, .dword10 = dwords[0],
                              .dword11 = dwords[1], .dword12 = dwords[2]};
    slot->iov = request->iov;
    slot->iov_count = request->iov_count;
    slot->bytes = opcode == NVME_READ || opcode == NVME_WRITE ? bytes : 0;
    slot->to_controller = opcode != NVME_READ;
    slot->changes_data = opcode != NVME_READ && opcode != NVME_FLUSH;
    ASSERT(slot->bytes <= NVME_TCP_TRANSFER_BYTES_MAX);
    if (unlikely(opcode == NVME_MANAGE_DATASET)) {
        slot->range = (struct nvme_range){0, request->blocks, request->first_block};
        use_own(slot, &slot->range, sizeof(slot->range));
    } else if (opcode == NVME_WRITE && queue->copies) {
        char *copy = queue->copies + (slot - queue->slots) * NVME_TCP_TRANSFER_BYTES_MAX;

        iov_gather(copy, request->iov, request->iov_count, 0, bytes);
        use_own(slot, copy, bytes);
    }
    nvme_tcp_slot_queue_capsule(queue, slot);
    return 0;
}

int nvme_tcp_queue_submit_raw(struct nvme_tcp_queue *queue, struct nvme_command command,
                              const struct iovec *buffer, void *context)
{
    if (queue->in_flight >= queue->limit)
        return queue->refusal;

    struct nvme_tcp_slot *slot = take_slot(queue, context);

    slot->header.capsule.command = command;
    use_own(slot, buffer ? buffer->iov_base : NULL, buffer ? buffer->iov_len : 0);
    /* The low bit of an opcode, or of a fabrics command's type, gives the direction. */
    slot->to_controller = (command.opcode == NVME_FABRICS ? command.nsid : command.opcode) & 1;
    slot->changes_data = false;
    nvme_tcp_slot_queue_capsule(queue, slot);
    return 0;
}

void nvme_tcp_slot_end(struct nvme_tcp_queue *queue, struct nvme_tcp_slot *slot,
                       struct nvme_tcp_outcome outcome)
{
    void *context = slot->context;

    slot->context = NULL;
    slot->next = queue->idle;
    queue->idle = slot;
    counter_add(&queue->in_flight, -1);
    queue->successes += !outcome.status;
    queue->done(context, outcome);
}

bool nvme_tcp_queue_fail(struct nvme_tcp_queue *queue, const char *cause)
{
    queue->limit = 0;
    if (!queue->failure)
        store_release(&queue->failure, cause);
    return false;
}

void nvme_tcp_queue_age(struct nvme_tcp_queue *queue, uint32_t elapsed_ms, uint32_t timeout_ms)
{
    for (struct nvme_tcp_slot *slot = queue->slots; slot < queue->slots + NVME_TCP_DEPTH_MAX;
         slot++) {
        if (!slot->context || slot->age_ms == OVERDUE)
            continue;
        /* It may have begun just before the first call, which therefore adds next to nothing. */
        slot->age_ms = slot->age_ms ? slot->age_ms + elapsed_ms : 1;
        if (slot->age_ms > timeout_ms) {
            slot->age_ms = OVERDUE;
            nvme_tcp_queue_fail(queue, "a command got no answer in time");
        }
    }
}

void nvme_tcp_queue_recall(struct nvme_tcp_queue *queue)
{
    ASSERT(queue->failure);
    queue->first_queued = queue->filling = NULL;
    for (struct nvme_tcp_slot *slot = queue->slots; queue->in_flight; slot++) {
        if (!slot->context)
            continue;
        slot->queued = false;
        nvme_tcp_slot_end(
            queue, slot,
            (struct nvme_tcp_outcome){slot->age_ms == OVERDUE ? -ETIMEDOUT : -ECANCELED,
                                      .in_doubt = slot->changes_data && slot->announced});
    }
}

struct iovec *nvme_tcp_slot_slice(const struct nvme_tcp_slot *slot, size_t skip, size_t bytes,
                                  struct iovec *list, struct iovec *end)
{
    for (const struct iovec *iov = slot->iov; bytes && list < end; iov++) {
        if (skip >= iov->iov_len) {
            skip -= iov->iov_len;
            continue;
        }
        *list = (struct iovec){(char *)iov->iov_base + skip, MIN(iov->iov_len - skip, bytes)};
        bytes -= list++->iov_len;
        skip = 0;
    }
    return list;
}

/*
 * A front end can shrink its guest's memory, which must not cost other disks their connection. The
 * kernel only reports that. A touch of our own raises the signal that puts a page there.
 */
static void touch_pages(const struct iovec *list, const struct iovec *end)
{
    for (; list < end; list++) {
        const volatile char *start = list->iov_base;

        for (size_t at = 0; at < list->iov_len;
             at += NVME_PAGE - (uintptr_t)(start + at) % NVME_PAGE)
            (void)start[at];
    }
}

void nvme_tcp_queue_note_errno(struct nvme_tcp_queue *queue, const struct iovec *list,
                               const struct iovec *end)
{
    if (errno == EFAULT)
        touch_pages(list, end);
    else if (errno != EAGAIN && errno != EINTR && errno != ENOBUFS && errno != ENOMEM)
        nvme_tcp_queue_fail(queue, "the connection broke");
}
