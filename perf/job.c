#include "perf/job.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/dma.h"

struct job_request {
    struct io io;
    struct job *job;
    struct iovec iov;
    bool in_flight;
    struct bdev_io bdev_io;
} CACHE_ALIGNED;

static inline void submit(struct job *job, struct job_request *request, uint64_t now)
{
    static const uint8_t ops[IO_KINDS] = {BDEV_READ, BDEV_WRITE, BDEV_FLUSH};
    struct bdev_io *bdev_io = &request->bdev_io;

    workload_next(&job->workload, &request->io);
    bool has_data = request->io.kind != IO_FLUSH;
    request->io.start_ticks = now;
    bdev_io->op = ops[request->io.kind];
    bdev_io->iov_count = has_data;
    bdev_io->offset = has_data ? request->io.offset : 0;
    bdev_io->length = has_data ? request->iov.iov_len : 0;
    bdev_submit(job->bdev, bdev_io);
}

static COLD void record_failure(struct job *job, const struct error *error)
{
    if (!job->error.code) {
        memcpy(job->error.text, error->text, sizeof(error->text));
        store_release(&job->error.code, error->code);
    }
    job->workload.remaining = 0;
}

static __attribute__((noinline)) void check(struct job *job, const struct job_request *request)
{
    const struct io *io = &request->io;
    int rc = request->bdev_io.status;
    struct error error;

    if (rc < 0)
        error_format(&error, rc, "a %s at offset %" PRIu64 " failed: %s", io_kind_name(io->kind),
                     io->offset, strerror(-rc));
    else
        rc = workload_complete(&job->workload, io, &error);
    if (rc < 0)
        record_failure(job, &error);
}

static void request_done(struct bdev_io *bdev_io)
{
    struct job_request *request = container_of(bdev_io, struct job_request, bdev_io);
    struct job *job = request->job;
    uint64_t now = job->reactor->now;

    if (unlikely(bdev_io->status || job->workload.verifier))
        check(job, request);
    stats_count(&job->stats, &request->io, now);
    if (likely(job->workload.remaining)) {
        submit(job, request, now);
        return;
    }
    request->in_flight = false;
    job->last_completion_ticks = now;
    /* Pairs with the main thread's acquiring load, and is the last touch of the job. */
    store_release(&job->in_flight, job->in_flight - 1);
}

int job_init(struct job *job, const struct run *run, struct bdev *bdev, unsigned disk,
             struct reactor *reactor, size_t buffers_bytes, struct error *error)
{
    const struct options *options = run->options;
    struct disk_geometry geometry = {bdev_size(bdev), bdev->block_size, bdev->read_only};

    *job = (struct job){.bdev = bdev, .reactor = reactor, .depth = options->depth, .run = run};
    int rc = workload_init(&job->workload, options, &geometry, disk, reactor->index, reactor_count,
                           error);
    if (rc < 0)
        return rc;
    job->buffers_bytes = buffers_bytes;
    job->buffers = dma_alloc(buffers_bytes);
    if (!job->buffers)
        return fail(error, -ENOMEM, "no memory for %zu bytes of buffers", buffers_bytes);
    job->requests = must_alloc(job->depth * sizeof(*job->requests));
    for (unsigned i = 0; i < job->depth; i++) {
        struct job_request *request = &job->requests[i];
        workload_assign_buffer(&job->workload, options, job->buffers, i, &request->io);
        request->job = job;
        request->iov = (struct iovec){request->io.buffer, options->block_bytes};
        request->bdev_io.iov = &request->iov;
        request->bdev_io.done = request_done;
    }
    return 0;
}

void job_destroy(struct job *job)
{
    workload_destroy(&job->workload);
    if (job->buffers)
        dma_free(job->buffers, job->buffers_bytes);
    free(job->requests);
}

void job_fill(void *argument)
{
    struct job *job = argument;
    uint64_t now = reactor_update_now(job->reactor);
    unsigned count = MIN(job->depth, job->workload.remaining);

    store_relaxed(&job->in_flight, count);
    for (unsigned i = 0; i < count; i++) {
        job->requests[i].in_flight = true;
        submit(job, &job->requests[i], now);
    }
}

void job_reset_stats(void *argument)
{
    struct job *job = argument;

    job->stats = (struct stats){0};
}

void job_drain(void *argument)
{
    struct job *job = argument;

    job->workload.remaining = 0;
}

void job_check_stalls(void *argument)
{
    struct job *job = argument;
    uint64_t now = clock_ticks();
    struct error error;

    for (unsigned i = 0; i < job->depth; i++) {
        const struct job_request *request = &job->requests[i];
        if (request->in_flight && run_check_deadline(job->run, &request->io, now, &error) < 0)
            record_failure(job, &error);
    }
}
