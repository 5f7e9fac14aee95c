/*
 * - Fewer commands are in flight than the queues have entries, so the submission queue has room.
 * - The completion doorbell is written only when the commands about to be announced could
 *   otherwise find that queue full.
 */
#include "nvme/pcie/queue.h"

#include <stdlib.h>
#include <string.h>
#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include "base/dma.h"

#define INDEX_MASK (NVME_QUEUE_DEPTH_MAX - 1)
#define ID_MASK 0x7fff /* 0xffff means "no command" in the error log */
#define PHASE (1U << 16)
#define IDLE PHASE /* in a tracker's id, so that no completion of this lap matches it */
#define REAP_BATCH 128

_Static_assert(offsetof(struct nvme_queue, sq) == CACHE_LINE, "the hot fields fill one line");
_Static_assert(sizeof(struct nvme_tracker) == 16, "trackers do not straddle lines");

/* The CPU never reads a command again, so it goes past the cache, with no read of the old line. */
static ALWAYS_INLINE void store_word(struct nvme_command *slot, unsigned index, uint64_t word)
{
#ifdef __x86_64__
    _mm_stream_si64((long long *)slot + index, word);
#else
    ((uint64_t *)slot)[index] = word;
#endif
}

/* Commands and lists reach memory before the doorbell that announces them. */
static ALWAYS_INLINE void fence_for_device(void)
{
#if defined(__x86_64__)
    _mm_sfence();
#elif defined(__aarch64__)
    __asm__ volatile("dsb sy" ::: "memory");
#else
    full_barrier();
#endif
}

/* Gives the command the id of the first idle tracker. */
static ALWAYS_INLINE void post(struct nvme_queue *queue, const struct nvme_command *command,
                               void *context)
{
    struct nvme_command *slot = queue->tail;
    struct nvme_tracker *tracker = queue->idle;
    uint32_t id = tracker->id & ID_MASK;
    uint32_t first = command->opcode | command->flags << 8 | id << 16;

    queue->idle = tracker->next_idle;
    tracker->context = context;
    tracker->id = id;
    tracker->age_ms = tracker->overdue = 0;
    store_word(slot, 0, first | (uint64_t)command->nsid << 32);
    store_word(slot, 1, 0);
    store_word(slot, 2, 0);
    store_word(slot, 3, command->data.prp[0]);
    store_word(slot, 4, command->data.prp[1]);
    store_word(slot, 5, command->dword10 | (uint64_t)command->dword11 << 32);
    store_word(slot, 6, command->dword12);
    store_word(slot, 7, 0);
    queue->tail = unlikely(++slot == queue->commands_end) ? queue->commands : slot;
    counter_add(&queue->in_flight, 1);
}

/* Anything but one buffer within two pages. */
static __attribute__((noinline)) int
submit_general(struct nvme_queue *queue, const struct nvme_request *request, void *context)
{
    struct nvme_command command = {.opcode = request->opcode, .nsid = request->nsid};
    size_t place = (queue->idle->id & INDEX_MASK) * NVME_LIST_BYTES;
    struct nvme_list list = {queue->lists + place, queue->lists_address + place};
    uint32_t dwords[3];

    if (request->opcode == NVME_READ || request->opcode == NVME_WRITE) {
        int rc = nvme_data_describe(&command, list, request->iov, request->iov_count, queue->sgl);

        if (rc < 0)
            return rc;
    } else if (request->opcode == NVME_MANAGE_DATASET) {
        *(struct nvme_range *)list.memory =
            (struct nvme_range){0, request->blocks, request->first_block};
        command.data.prp[0] = list.address;
        /* Some drives fetch a page's worth of ranges, however few there are. */
        command.data.prp[1] = place % NVME_PAGE ? align_up(list.address, NVME_PAGE) : 0;
    }
    nvme_request_encode(request, dwords);
    command.dword10 = dwords[0];
    command.dword11 = dwords[1];
    command.dword12 = dwords[2];
    post(queue, &command, context);
    return 0;
}

int nvme_queue_submit(struct nvme_queue *queue, const struct nvme_request *request, void *context)
{
    if (unlikely(queue->in_flight >= queue->limit))
        return queue->refusal;
    if (unlikely(request->iov_count != 1 ||
                 (request->opcode != NVME_READ && request->opcode != NVME_WRITE)))
        return submit_general(queue, request, context);

    struct iovec buffer = request->iov[0];
    uint64_t address = dma_address(buffer.iov_base, buffer.iov_len);
    uint64_t end = address % NVME_PAGE + buffer.iov_len, second_page = 0;
    if (unlikely(!address) || unlikely(address % NVME_ALIGNMENT))
        return submit_general(queue, request, context);
    if (end > NVME_PAGE) {
        if (end > 2 * NVME_PAGE)
            return submit_general(queue, request, context);
        second_page = (address | (NVME_PAGE - 1)) + 1;
    }

    post(queue,
         &(struct nvme_command){
             .opcode = request->opcode,
             .nsid = request->nsid,
             .data.prp = {address, second_page},
             .dword10 = request->first_block,
             .dword11 = request->first_block >> 32,
             .dword12 = request->flags | (request->blocks - 1),
         },
         context);
    return 0;
}

int nvme_queue_submit_raw(struct nvme_queue *queue, struct nvme_command command, void *context)
{
    if (queue->in_flight >= queue->limit)
        return queue->refusal;
    post(queue, &command, context);
    return 0;
}

static void write_doorbell(struct nvme_queue *queue, const struct nvme_doorbell *doorbell,
                           uint32_t value)
{
    uint32_t old = *doorbell->shadow;

    store_release(doorbell->shadow, value);
    if (doorbell->event) {
        /* The controller stores its event index and then reads the shadow: one sees the other. */
        full_barrier();
        if ((uint16_t)(value - load_relaxed(doorbell->event) - 1) >= (uint16_t)(value - old))
            return;
    }
    store_release(doorbell->bell, value);
    counter_add(&queue->doorbell_writes, 1);
}

void nvme_queue_ring(struct nvme_queue *queue)
{
    if (queue->tail == queue->announced_tail)
        return;
    fence_for_device();
    if (queue->unreleased + queue->in_flight >= queue->entries) {
        write_doorbell(queue, &queue->cq, queue->head - queue->completions);
        queue->unreleased = 0;
    }
    write_doorbell(queue, &queue->sq, queue->tail - queue->commands);
    queue->announced_tail = queue->tail;
}

static ALWAYS_INLINE void finish(struct nvme_queue *queue, struct nvme_tracker *tracker, int status,
                                 uint32_t result)
{
    void *context = tracker->context;

    tracker->id += NVME_QUEUE_DEPTH_MAX + IDLE;
    tracker->next_idle = queue->idle;
    queue->idle = tracker;
    counter_add(&queue->in_flight, -1);
    queue->done(context, status, result);
}

/* For a completion that has a status, or names no command in flight. */
static COLD void finish_unusual(struct nvme_queue *queue, uint32_t tag, uint32_t result)
{
    struct nvme_tracker *tracker = &queue->trackers[tag & INDEX_MASK];
    int status = tag >> 17;

    if (tracker->id != (uint16_t)tag)
        store_relaxed(&queue->confused, true);
    else
        finish(queue, tracker,
               !NVME_STATUS_CODE(status) ? 0
               : tracker->overdue        ? -ETIMEDOUT
                                         : status,
               result);
}

unsigned nvme_queue_reap(struct nvme_queue *queue)
{
    struct nvme_tracker *trackers = queue->trackers;
    unsigned left = REAP_BATCH;

    do {
        struct nvme_completion *completion = queue->head, *next = completion + 1;
        /* The phase is written last, so the entry and the data are read after it. */
        uint32_t tag = load_acquire(&completion->tag) ^ queue->phase;

        if (tag & PHASE)
            break;
        if (unlikely(next == queue->completions_end)) {
            next = queue->completions;
            queue->phase ^= PHASE;
        }
        queue->head = next;
        /* If the next entry is not there yet this fetches a tracker in vain, which beats a test. */
        prefetch_write(&trackers[load_relaxed(&next->tag) & INDEX_MASK]);

        /* One comparison shows that the command is in flight, and that it has succeeded. */
        struct nvme_tracker *tracker = &trackers[tag & INDEX_MASK];
        if (likely(tracker->id == tag))
            finish(queue, tracker, 0, completion->result);
        else
            finish_unusual(queue, tag, completion->result);
    } while (--left);
    queue->unreleased += REAP_BATCH - left;
    return REAP_BATCH - left;
}

void nvme_queue_start(struct nvme_queue *queue)
{
    queue->limit = queue->depth;
    queue->refusal = -EAGAIN;
}

void nvme_queue_stop(struct nvme_queue *queue, int refusal)
{
    queue->limit = 0;
    queue->refusal = refusal;
    queue->announced_tail = queue->tail;
    fence_for_device();
}

static void rewind_queue(struct nvme_queue *queue)
{
    queue->tail = queue->announced_tail = queue->commands;
    queue->head = queue->completions;
    queue->unreleased = 0;
    queue->phase = PHASE;
}

void nvme_queue_recall(struct nvme_queue *queue, bool suspect_all)
{
    ASSERT(!queue->limit);
    for (unsigned i = 0; i <= queue->entries / REAP_BATCH; i++)
        nvme_queue_reap(queue);
    for (unsigned i = 0; i < queue->depth; i++) {
        struct nvme_tracker *tracker = &queue->trackers[i];

        if (!(tracker->id & IDLE))
            finish(queue, tracker, suspect_all || tracker->overdue ? -ETIMEDOUT : -ECANCELED, 0);
    }
    memset(queue->completions, 0, queue->entries * sizeof(*queue->completions));
    rewind_queue(queue);
    store_relaxed(&queue->confused, false);
}

void nvme_queue_age(struct nvme_queue *queue, struct nvme_overdue *overdue)
{
    for (unsigned i = 0; i < queue->depth; i++) {
        struct nvme_tracker *tracker = &queue->trackers[i];

        if (tracker->id & IDLE)
            continue;
        /* Tested before it is raised, since a command may be much younger than one period. */
        if (tracker->age_ms < overdue->timeout_ms) {
            tracker->age_ms += overdue->elapsed_ms;
        } else if (tracker->overdue) {
            overdue->hopeless = true;
        } else {
            tracker->overdue = true;
            tracker->age_ms = 0;
            overdue->ids[overdue->count++] = tracker->id;
        }
    }
}

int nvme_queue_new(uint16_t id, uint32_t entries, struct nvme_queue **created, struct error *error)
{
    unsigned depth = MIN(entries - 1, NVME_QUEUE_DEPTH_MAX);
    size_t completions_at = align_up(entries * sizeof(struct nvme_command), NVME_PAGE);
    size_t lists_at =
        align_up(completions_at + entries * sizeof(struct nvme_completion), NVME_PAGE);
    size_t bytes = lists_at + (id ? depth * NVME_LIST_BYTES + NVME_PAGE : 0);
    char *memory = dma_alloc(bytes);
    uint64_t address;

    if (!memory)
        return fail(error, -ENOMEM, "no memory is left for an NVMe queue");
    int rc = dma_locate(memory, &address, error);
    if (rc < 0) {
        dma_free(memory, bytes);
        return rc;
    }

    struct nvme_queue *queue = *created = must_alloc(sizeof(*queue));
    queue->commands = (struct nvme_command *)memory;
    queue->completions = (struct nvme_completion *)(memory + completions_at);
    queue->lists = memory + lists_at;
    queue->commands_address = address;
    queue->completions_address = address + completions_at;
    queue->lists_address = address + lists_at;
    queue->memory_bytes = bytes;
    queue->id = id;
    queue->entries = entries;
    queue->depth = depth;
    queue->commands_end = queue->commands + entries;
    queue->completions_end = queue->completions + entries;
    queue->refusal = -EAGAIN;
    rewind_queue(queue);
    for (unsigned i = NVME_QUEUE_DEPTH_MAX; i-- > 0;) {
        queue->trackers[i] = (struct nvme_tracker){.next_idle = queue->idle, .id = i | IDLE};
        if (i < depth)
            queue->idle = &queue->trackers[i];
    }
    return 0;
}

void nvme_queue_free(struct nvme_queue *queue)
{
    if (queue)
        dma_free(queue->commands, queue->memory_bytes);
    free(queue);
}
