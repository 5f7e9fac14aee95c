#include "perf/pair.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/dma.h"
#include "nvme/core/status.h"

struct pair_io {
    struct io io;
    struct iovec iov;
    struct pair *pair;
    struct pair_io *next_unsent;
    bool active;
} CACHE_ALIGNED;

static void retire(struct pair *pair, struct pair_io *io)
{
    io->active = false;
    pair->active--;
    pair->last_completion_ticks = reactor_self->now;
}

static COLD void stop_on(struct pair *pair, const struct error *error)
{
    if (!pair->error.code)
        pair->error = *error;
    pair->workload.remaining = 0;
}

/* A request that found the queue stopped, or that a reset took, is sent again by the poller. */
static COLD void set_back(struct pair *pair, struct pair_io *io, int status)
{
    char text[NVME_STATUS_TEXT_BYTES];
    struct error error;

    if (status == -EAGAIN || status == -ECANCELED) {
        io->next_unsent = pair->unsent;
        pair->unsent = io;
        return;
    }
    error_format(&error, -EIO, "a %s at offset %" PRIu64 " failed: %s", io_kind_name(io->io.kind),
                 io->io.offset, nvme_status_text(status, text));
    stop_on(pair, &error);
    retire(pair, io);
}

static inline void send(struct pair *pair, struct pair_io *io)
{
    static const uint8_t opcodes[IO_KINDS] = {NVME_READ, NVME_WRITE, NVME_FLUSH};
    struct nvme_request request = pair->request;

    request.opcode = opcodes[io->io.kind];
    request.first_block = io->io.offset >> pair->ns->geometry.block_shift;
    request.iov = &io->iov;
    int rc = load_relaxed(&pair->ns->gone) ? -ENODEV : nvme_queue_submit(pair->queue, &request, io);
    if (unlikely(rc < 0))
        set_back(pair, io, rc);
}

static inline void begin(struct pair *pair, struct pair_io *io)
{
    if (unlikely(!pair->workload.remaining)) {
        retire(pair, io);
        return;
    }
    workload_next(&pair->workload, &io->io);
    io->io.start_ticks = reactor_self->now;
    send(pair, io);
}

static void command_done(void *context, int status, uint32_t result)
{
    struct pair_io *io = context;
    struct pair *pair = io->pair;
    struct error error;

    if (unlikely(status)) {
        set_back(pair, io, status);
        return;
    }
    if (unlikely(workload_complete(&pair->workload, &io->io, &error) < 0))
        stop_on(pair, &error);
    stats_count(&pair->stats, &io->io, reactor_self->now);
    begin(pair, io);
}

static unsigned pair_poll(struct poller *poller)
{
    struct pair *pair = container_of(poller, struct pair, poller);
    unsigned reaped = nvme_queue_reap(pair->queue);
    struct pair_io *io = pair->unsent, *next;

    for (pair->unsent = NULL; unlikely(io); io = next) {
        next = io->next_unsent;
        send(pair, io);
    }
    nvme_queue_ring(pair->queue);
    return reaped;
}

void pair_fill(struct pair *pair)
{
    reactor_update_now(reactor_self);
    pair->active = pair->run->options->depth;
    for (unsigned i = 0; i < pair->run->options->depth; i++) {
        pair->ios[i].active = true;
        begin(pair, &pair->ios[i]);
    }
}

void pair_check_stalls(struct pair *pair)
{
    struct error error;

    for (unsigned i = 0; i < pair->run->options->depth; i++)
        if (pair->ios[i].active &&
            run_check_deadline(pair->run, &pair->ios[i].io, reactor_self->now, &error) < 0)
            stop_on(pair, &error);
}

static int check_limits(const struct options *options, const struct nvme_controller *controller,
                        struct error *error)
{
    if (options->depth > controller->queues[0]->depth)
        return fail(error, -EINVAL, "--depth is at most %u for this drive",
                    controller->queues[0]->depth);
    if (options->block_bytes > nvme_max_transfer_bytes(controller))
        return fail(error, -EINVAL, "--block-size is at most %u for this drive",
                    nvme_max_transfer_bytes(controller));
    if (options->misalign_bytes % NVME_ALIGNMENT)
        return fail(error, -EINVAL, "--misalign must be a multiple of %d", NVME_ALIGNMENT);
    return 0;
}

int pair_init(struct pair *pair, const struct run *run, unsigned disk, unsigned reactor,
              const struct nvme_controller *controller, const struct nvme_namespace *ns,
              struct error *error)
{
    const struct options *options = run->options;
    unsigned shift = ns->geometry.block_shift;
    struct disk_geometry geometry = {ns->geometry.blocks << shift, 1U << shift,
                                     ns->geometry.read_only};
    uint64_t address;
    int rc;

    *pair = (struct pair){
        .queue = controller->queues[reactor],
        .request = {.nsid = ns->geometry.nsid,
                    .blocks = options->block_bytes >> shift,
                    .iov_count = 1},
        .run = run,
        .ns = ns,
    };
    if ((rc = check_limits(options, controller, error)) < 0 ||
        (rc = workload_buffers_size(options, run->disk_count * reactor_count, &pair->buffers_bytes,
                                    error)) < 0 ||
        (rc = workload_init(&pair->workload, options, &geometry, disk, reactor, reactor_count,
                            error)) < 0)
        return rc;
    if (!(pair->buffers = dma_alloc(pair->buffers_bytes)))
        return fail(error, -ENOMEM, "no memory is left for the buffers");
    if ((rc = dma_locate(pair->buffers, &address, error)) < 0)
        return rc;

    pair->ios = must_alloc(options->depth * sizeof(*pair->ios));
    for (unsigned i = 0; i < options->depth; i++) {
        struct pair_io *io = &pair->ios[i];

        workload_assign_buffer(&pair->workload, options, pair->buffers, i, &io->io);
        io->iov = (struct iovec){io->io.buffer, options->block_bytes};
        io->pair = pair;
    }
    pair->queue->done = command_done;
    pair->poller.poll = pair_poll;
    reactor_add_poller(reactors[reactor], POLL_DEVICE, &pair->poller);
    return 0;
}

void pair_destroy(struct pair *pair, unsigned reactor)
{
    reactor_remove_poller(reactors[reactor], &pair->poller);
    workload_destroy(&pair->workload);
    dma_free(pair->buffers, pair->buffers_bytes);
    free(pair->ios);
}
