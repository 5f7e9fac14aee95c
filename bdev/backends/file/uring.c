/* File bdevs on io_uring: one ring on each reactor, and one submit call a turn. */
#include <liburing.h>

#include "bdev/backends/file/engine.h"

#define SUBMISSION_ENTRIES 256
/* No bound on requests in flight follows from this: the kernel keeps what overflows. */
#define COMPLETION_ENTRIES 4096
#define REAP_BATCH 128

struct context {
    struct io_uring ring;
    struct poller poller;
    struct bdev_io_list waiting; /* for room in the submission ring */
    unsigned in_flight;
} CACHE_ALIGNED;

static struct context contexts[REACTORS_MAX];

static bool try_to_queue(struct context *context, struct bdev_io *io)
{
    struct io_uring_sqe *sqe = io_uring_get_sqe(&context->ring);
    int fd = file_of_io(io)->backing.fd;
    bool reading = io->op == BDEV_READ;

    if (!sqe)
        return false;
    if (io->iov_count == 1)
        io_uring_prep_rw(reading ? IORING_OP_READ : IORING_OP_WRITE, sqe, fd, io->iov[0].iov_base,
                         io->length, io->offset);
    else
        io_uring_prep_rw(reading ? IORING_OP_READV : IORING_OP_WRITEV, sqe, fd, io->iov,
                         io->iov_count, io->offset);
    sqe->rw_flags = RWF_NOWAIT | file_sync_flag(io);
    io_uring_sqe_set_data(sqe, io);
    context->in_flight++;
    return true;
}

static void uring_submit(struct bdev *bdev, struct bdev_io *io)
{
    struct context *context = &contexts[reactor_self->index];

    if (file_begin(file_of(bdev), io) &&
        unlikely(context->waiting.first || !try_to_queue(context, io)))
        bdev_io_list_push(&context->waiting, io);
}

static unsigned uring_poll(struct poller *poller)
{
    struct context *context = container_of(poller, struct context, poller);
    struct io_uring_cqe *cqes[REAP_BATCH];
    int submitted = 0;

    while (context->waiting.first && try_to_queue(context, context->waiting.first))
        bdev_io_list_pop(&context->waiting);
    if (!context->in_flight)
        return 0;
    /* What the kernel has no room for stays in the ring until the next turn. */
    if (io_uring_sq_ready(&context->ring))
        submitted = io_uring_submit(&context->ring);

    unsigned reaped = io_uring_peek_batch_cqe(&context->ring, cqes, REAP_BATCH);
    for (unsigned i = 0; i < reaped; i++) {
        struct bdev_io *io = io_uring_cqe_get_data(cqes[i]);

        file_complete(file_of_io(io), io, cqes[i]->res);
    }
    io_uring_cq_advance(&context->ring, reaped);
    context->in_flight -= reaped;
    return reaped + MAX(submitted, 0);
}

static uint64_t uring_prepare_sleep(struct poller *poller)
{
    struct context *context = container_of(poller, struct context, poller);

    /* A completion after this wakes the reactor through the ring's descriptor. */
    return context->waiting.first || io_uring_sq_ready(&context->ring) ||
                   io_uring_cq_ready(&context->ring)
               ? 0
               : SLEEP_FOREVER;
}

static int init_ring(struct io_uring *ring, unsigned flags)
{
    struct io_uring_params parameters = {.flags = flags | IORING_SETUP_CQSIZE,
                                         .cq_entries = COMPLETION_ENTRIES};

    return io_uring_queue_init_params(SUBMISSION_ENTRIES, ring, &parameters);
}

static int uring_start(struct reactor *reactor, struct error *error)
{
    struct context *context = &contexts[reactor->index];
    int rc = -EINVAL;

#ifdef IORING_SETUP_TASKRUN_FLAG
    /* Since Linux 5.19, completions can wait for our next poll instead of interrupting us. */
    rc = init_ring(&context->ring, IORING_SETUP_COOP_TASKRUN | IORING_SETUP_TASKRUN_FLAG);
#endif
    if (rc == -EINVAL)
        rc = init_ring(&context->ring, 0);
    if (rc < 0)
        return fail(error, rc, "this host does not allow io_uring; use bdev_aio_create instead");
    if ((rc = reactor_watch(reactor, context->ring.ring_fd)) < 0) {
        io_uring_queue_exit(&context->ring);
        return fail(error, rc, "cannot watch an io_uring");
    }
    context->poller = (struct poller){.poll = uring_poll, .prepare_sleep = uring_prepare_sleep};
    reactor_add_poller(reactor, POLL_DEVICE, &context->poller);
    return 0;
}

static void uring_stop(struct reactor *reactor)
{
    struct context *context = &contexts[reactor->index];

    reactor_remove_poller(reactor, &context->poller);
    ASSERT(!context->in_flight);
    reactor_unwatch(reactor, context->ring.ring_fd);
    io_uring_queue_exit(&context->ring);
}

const struct bdev_ops bdev_uring_ops = {"uring",
                                        "URING bdev",
                                        uring_submit,
                                        file_destroy,
                                        file_probe,
                                        file_extent,
                                        .stamp = file_modified_ns};

int bdev_uring_create(const struct bdev_file_options *options, struct bdev **created,
                      struct error *error)
{
    static struct file_engine engine = {&bdev_uring_ops, uring_start, uring_stop};

    return file_create(&engine, options, created, error);
}
