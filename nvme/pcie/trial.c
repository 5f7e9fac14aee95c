#include "nvme/pcie/trial.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "nvme/core/status.h"
#include "nvme/pcie/admin.h"

struct command {
    struct nvme_request request;
    struct iovec buffer;
    struct batch *batch;
    bool sent;
};

struct batch {
    struct nvme_queue *queue;
    unsigned count, ended;
    int status; /* the first that is not 0 */
    struct command commands[];
};

uint32_t trial_new_stamp(struct trial *trial)
{
    return ++trial->last_stamp ?: ++trial->last_stamp;
}

static uint32_t word_at(uint64_t offset, uint32_t stamp)
{
    uint64_t mixed = (offset ^ (uint64_t)stamp << 32 ^ stamp) * 0x9e3779b97f4a7c15;

    return stamp ? (mixed >> 32 ^ mixed) | 1 : 0;
}

void trial_fill(const struct trial *trial, const struct iovec *iov, unsigned count,
                uint64_t first_block, uint32_t stamp)
{
    for (uint64_t offset = first_block << trial->geometry.block_shift; count--; iov++)
        for (size_t i = 0; i < iov->iov_len / 4; i++, offset += 4)
            ((uint32_t *)iov->iov_base)[i] = word_at(offset, stamp);
}

int trial_compare(const struct trial *trial, const struct iovec *iov, unsigned count,
                  uint64_t first_block, uint32_t stamp, struct error *error)
{
    unsigned shift = trial->geometry.block_shift;

    for (uint64_t offset = first_block << shift; count--; iov++)
        for (size_t i = 0; i < iov->iov_len / 4; i++, offset += 4) {
            uint32_t word = ((uint32_t *)iov->iov_base)[i];

            if (word != word_at(offset, stamp))
                return fail(error, -EIO, "byte %llu of block %lu reads as %08x, not %08x",
                            offset % BIT(shift), offset >> shift, word, word_at(offset, stamp));
        }
    return 0;
}

static void command_done(void *context, int status, uint32_t result)
{
    struct command *command = context;

    if (status == -ECANCELED) {
        command->sent = false;
        return;
    }
    command->batch->ended++;
    command->batch->status = command->batch->status ?: status;
}

static void step_here(void *argument)
{
    struct batch *batch = argument;

    batch->queue->done = command_done;
    nvme_queue_reap(batch->queue);
    for (struct command *command = batch->commands; command < batch->commands + batch->count;
         command++) {
        if (command->sent)
            continue;
        /* After a time-out, each further command could cost another. */
        int rc = batch->status ?: nvme_queue_submit(batch->queue, &command->request, command);
        if (rc == -EAGAIN)
            break;
        command->sent = true;
        if (rc)
            command_done(command, rc, 0);
    }
    nvme_queue_ring(batch->queue);
}

static void ignore(void *context, int status, uint32_t result)
{
}

static void abandon_here(void *argument)
{
    ((struct batch *)argument)->queue->done = ignore;
}

/* The controller's thread can end commands at any time, so their count is read on the reactor. */
struct look {
    struct batch *batch;
    unsigned ended;
};

static void look_here(void *argument)
{
    struct look *look = argument;

    step_here(look->batch);
    look->ended = look->batch->ended;
}

static struct batch *new_batch(const struct trial *trial, unsigned count)
{
    struct batch *batch = must_alloc(sizeof(*batch) + count * sizeof(*batch->commands));

    batch->queue = trial->controller->queues[trial->reactor];
    batch->count = count;
    for (unsigned i = 0; i < count; i++)
        batch->commands[i].batch = batch;
    return batch;
}

/* Frees the batch. */
static int run_batch(struct trial *trial, struct batch *batch, struct error *error)
{
    struct reactor *reactor = reactors[trial->reactor];
    struct look look = {batch};
    uint64_t start = clock_ns();
    int rc = 0;

    for (unsigned seen = 0; load_acquire(&trial->controller->state) != NVME_STUCK;) {
        reactor_call(reactor, look_here, &look);
        if (trial->meanwhile)
            rc = trial->meanwhile(trial, error);
        trial->meanwhile = NULL;
        if (look.ended == batch->count)
            break;
        if (look.ended > seen)
            start = clock_ns();
        else
            nvme_pause(start, UINT32_MAX);
        seen = look.ended;
    }
    reactor_call(reactor, abandon_here, batch);

    int status = look.ended == batch->count ? batch->status : -ETIMEDOUT;
    trial->hung |= status == -ETIMEDOUT;
    free(batch);
    return rc ?: nvme_check(status, trial->controller->device->address, "a command", error);
}

int trial_run(struct trial *trial, struct nvme_request request, struct error *error)
{
    struct batch *batch = new_batch(trial, 1);

    request.nsid = trial->geometry.nsid;
    batch->commands[0].request = request;
    return run_batch(trial, batch, error);
}

static int transfer_plainly(struct trial *trial, uint8_t opcode, uint64_t first_block,
                            uint32_t blocks, struct error *error)
{
    struct batch *batch = new_batch(trial, blocks);
    size_t block_bytes = BIT(trial->geometry.block_shift);

    for (uint32_t i = 0; i < blocks; i++) {
        struct command *command = &batch->commands[i];

        command->buffer = (struct iovec){trial->plain + i * block_bytes, block_bytes};
        command->request = (struct nvme_request){opcode,          trial->geometry.nsid, .blocks = 1,
                                                 first_block + i, &command->buffer,     1};
    }
    return run_batch(trial, batch, error);
}

static struct iovec plain_buffer(const struct trial *trial, uint32_t blocks)
{
    size_t bytes = (size_t)blocks << trial->geometry.block_shift;

    ASSERT(bytes <= TRIAL_BYTES);
    return (struct iovec){trial->plain, bytes};
}

int trial_write(struct trial *trial, uint64_t first_block, uint32_t blocks, uint32_t stamp,
                struct error *error)
{
    struct iovec buffer = plain_buffer(trial, blocks);

    trial_fill(trial, &buffer, 1, first_block, stamp);
    return transfer_plainly(trial, NVME_WRITE, first_block, blocks, error);
}

int trial_verify(struct trial *trial, uint64_t first_block, uint32_t blocks, uint32_t stamp,
                 struct error *error)
{
    struct iovec buffer = plain_buffer(trial, blocks);

    /* A read that moves nothing must not pass. */
    memset(buffer.iov_base, 0xee, buffer.iov_len);
    return transfer_plainly(trial, NVME_READ, first_block, blocks, error)
               ?: trial_compare(trial, &buffer, 1, first_block, stamp, error);
}
