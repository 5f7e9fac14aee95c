/* File bdevs on libaio: one context on each reactor, and one submit call a turn. */
#include <libaio.h>

#include "bdev/backends/file/engine.h"

#define DEPTH 1024
#define BATCH 128

struct context {
    io_context_t aio;
    struct poller poller;
    struct bdev_io_list waiting;
    unsigned in_flight;
    unsigned taken; /* waiting or in flight */
} CACHE_ALIGNED;

/* In the low bit of an event's data: a thread has begun it. */
#define OFFLOADED 1

static struct context contexts[REACTORS_MAX];

static void aio_submit(struct bdev *bdev, struct bdev_io *io)
{
    struct file_bdev *file = file_of(bdev);
    struct context *context = &contexts[reactor_self->index];

    if (!file_begin(file, io))
        return;
    /*
     * io_submit() waits for a frozen file system even with RWF_NOWAIT. And the context may be full
     * of the requests of disks that hang.
     */
    if ((io->op == BDEV_WRITE && !file->backing.is_device) || unlikely(context->taken == DEPTH)) {
        file_offload(file, io);
    } else {
        context->taken++;
        bdev_io_list_push(&context->waiting, io);
    }
}

static void prepare(struct iocb *iocb, struct bdev_io *io, const struct reactor *reactor,
                    bool offloaded)
{
    int fd = file_of_io(io)->backing.fd, flags = offloaded ? 0 : RWF_NOWAIT;

    if (io->op == BDEV_READ)
        io_prep_preadv2(iocb, fd, io->iov, io->iov_count, io->offset, flags);
    else
        io_prep_pwritev2(iocb, fd, io->iov, io->iov_count, io->offset, flags | file_sync_flag(io));
    io_set_eventfd(iocb, reactor->wake_fd);
    iocb->data = (char *)io + (offloaded ? OFFLOADED : 0);
}

bool aio_reserve(void)
{
    struct context *context = &contexts[reactor_self->index];

    if (context->taken == DEPTH)
        return false;
    context->taken++;
    context->in_flight++;
    return true;
}

/* The worker serves it, or finds the cause. */
static void take_back_refused(struct message *message)
{
    struct context *context = &contexts[reactor_self->index];

    context->taken--;
    context->in_flight--;
    file_complete_offloaded(file_io_of(message), -EAGAIN);
}

static struct file_request *request_of(struct mail *job)
{
    return container_of(job, struct file_request, message.mail);
}

static struct message *message_of(const struct iocb *offloaded)
{
    struct bdev_io *io = (struct bdev_io *)((char *)offloaded->data - OFFLOADED);

    return &bdev_io_scratch(io, struct file_request)->message;
}

void aio_begin_writes(struct mail *jobs)
{
    while (jobs) {
        struct reactor *reactor = request_of(jobs)->reactor;
        struct iocb iocbs[BATCH], *pointers[BATCH];

        int count = 0;

        for (; jobs && count < BATCH && request_of(jobs)->reactor == reactor; count++) {
            struct bdev_io *io = file_io_of(&request_of(jobs)->message);

            request_of(jobs)->message.run = take_back_refused;
            jobs = jobs->next;
            pointers[count] = &iocbs[count];
            prepare(&iocbs[count], io, reactor, true);
            store_release(&io->status, 0); /* pairs with aio_poll() */
        }
        for (int done = 0; done < count;) {
            int taken = io_submit(contexts[reactor->index].aio, count - done, pointers + done);

            if (taken <= 0)
                reactor_send(reactor, message_of(&iocbs[done]));
            done += MAX(taken, 1);
        }
    }
}

static unsigned submit_waiting(struct context *context)
{
    struct iocb iocbs[BATCH], *pointers[BATCH]; /* the kernel copies them during the call */
    unsigned count = 0;

    for (struct bdev_io *io = context->waiting.first; io && count < BATCH; io = io->next, count++) {
        prepare(&iocbs[count], io, reactor_self, false);
        pointers[count] = &iocbs[count];
    }
    if (count == 0)
        return 0;

    int taken = io_submit(context->aio, count, pointers);
    if (taken < 0) {
        /* The error belongs to the first request. A thread serves it, or finds the cause. */
        struct bdev_io *io = bdev_io_list_pop(&context->waiting);

        context->taken--;
        file_complete(file_of_io(io), io, taken == -EOPNOTSUPP ? taken : -EAGAIN);
        return 1;
    }
    for (int i = 0; i < taken; i++)
        bdev_io_list_pop(&context->waiting);
    context->in_flight += taken;
    return taken;
}

static unsigned aio_poll(struct poller *poller)
{
    struct context *context = container_of(poller, struct context, poller);
    unsigned submitted = context->waiting.first ? submit_waiting(context) : 0;
    struct io_event events[BATCH];

    if (!context->in_flight)
        return submitted;
    int reaped = io_getevents(context->aio, 0, BATCH, events, &(struct timespec){0});
    if (reaped <= 0)
        return submitted;
    context->in_flight -= reaped;
    context->taken -= reaped;
    for (int i = 0; i < reaped; i++) {
        uintptr_t offloaded = (uintptr_t)events[i].data & OFFLOADED;
        struct bdev_io *io = (struct bdev_io *)((char *)events[i].data - offloaded);

        if (offloaded) {
            (void)load_acquire(&io->status);
            file_complete_offloaded(io, (long)events[i].res);
        } else {
            file_complete(file_of_io(io), io, (long)events[i].res);
        }
    }
    return submitted + reaped;
}

static uint64_t aio_prepare_sleep(struct poller *poller)
{
    struct context *context = container_of(poller, struct context, poller);

    /* An event that the last poll did not take has signalled the reactor since it last slept. */
    return context->waiting.first ? 0 : SLEEP_FOREVER;
}

static int aio_start(struct reactor *reactor, struct error *error)
{
    struct context *context = &contexts[reactor->index];

    *context = (struct context){.poller = {.poll = aio_poll, .prepare_sleep = aio_prepare_sleep}};
    int rc = io_setup(DEPTH, &context->aio);
    if (rc < 0)
        return fail(error, rc, "cannot set up libaio; each reactor needs %d of fs.aio-max-nr",
                    DEPTH);
    reactor_add_poller(reactor, POLL_DEVICE, &context->poller);
    return 0;
}

static void aio_stop(struct reactor *reactor)
{
    struct context *context = &contexts[reactor->index];

    reactor_remove_poller(reactor, &context->poller);
    ASSERT(!context->in_flight);
    io_destroy(context->aio);
}

const struct bdev_ops bdev_aio_ops = {"aio",
                                      "AIO disk",
                                      aio_submit,
                                      file_destroy,
                                      file_probe,
                                      file_extent,
                                      .stamp = file_modified_ns};

struct file_engine aio_engine = {&bdev_aio_ops, aio_start, aio_stop};

int bdev_aio_create(const struct bdev_file_options *options, struct bdev **created,
                    struct error *error)
{
    return file_create(&aio_engine, options, created, error);
}
