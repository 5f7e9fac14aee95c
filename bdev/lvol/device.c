/* The store's own I/O. */
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "bdev/core/cancel.h"
#include "bdev/lvol/writer.h"

static void transfer_done(struct bdev_io *io)
{
    struct lvol_batch *batch = container_of(io, struct lvol_transfer, io)->batch;

    batch->status = batch->status ?: io->status;
    if (--batch->running == 0)
        event_signal(&batch->done);
}

static void submit_all(void *argument)
{
    struct lvol_batch *batch = argument;

    batch->running = batch->count;
    for (unsigned i = 0; i < batch->count; i++)
        bdev_submit(batch->base, &batch->transfers[i].io);
}

void lvol_batch_start(struct lvol_batch *batch)
{
    if (batch->started || !batch->count || batch->status)
        return;
    batch->started = true;
    batch->done = (struct event){0};
    reactor_call(reactors[0], submit_all, batch);
}

static void cut_off(void *argument)
{
    struct lvol_batch *batch = argument;

    bdev_cut_off((struct bdev_span){batch->transfers, sizeof(batch->transfers)});
}

int lvol_batch_wait(struct lvol_batch *batch)
{
    lvol_batch_start(batch);
    if (batch->started && batch->gives_up && !reactor_self)
        for (uint64_t start = clock_ns(); !event_wait_for(&batch->done, BDEV_STUCK_CHECK_NS);)
            if (batch->gives_up(batch->context, clock_ns() - start))
                reactor_call(reactors[0], cut_off, batch);
    if (batch->started)
        reactor_await(&batch->done);
    batch->started = false;
    batch->count = 0;
    return batch->status;
}

void lvol_batch_add(struct lvol_batch *batch, enum bdev_op op, uint64_t offset, uint64_t length,
                    void *buffer)
{
    if (batch->count) {
        struct lvol_transfer *last = &batch->transfers[batch->count - 1];

        if (last->io.op == op && last->io.offset + last->io.length == offset &&
            (!buffer || (char *)last->iov.iov_base + last->io.length == buffer)) {
            last->iov.iov_len = last->io.length += length;
            return;
        }
    }
    if (batch->count == ARRAY_SIZE(batch->transfers))
        lvol_batch_wait(batch);

    struct lvol_transfer *transfer = &batch->transfers[batch->count++];
    *transfer = (struct lvol_transfer){.io = {.op = op,
                                              .flags = BDEV_INTERNAL,
                                              .iov = &transfer->iov,
                                              .iov_count = buffer ? 1 : 0,
                                              .offset = offset,
                                              .length = length,
                                              .done = transfer_done},
                                       .iov = {buffer, length},
                                       .batch = batch};
}

int lvol_fail_store(struct lvol_store *store, int rc, const char *what)
{
    if (rc == 0)
        return 0;
    if (!__atomic_exchange_n(&store->failed, true, __ATOMIC_RELAXED))
        log_error("the store on bdev '%s' has failed, in %s: %s. It allocates and changes nothing "
                  "until it is opened again",
                  store->base->name, what, strerror(-rc));
    return -EIO;
}

int lvol_fail_flush(struct lvol_store *store, int rc)
{
    struct lvol_memory_log *notes = load_acquire(&store->writer->log.memory);

    if (notes)
        store_relaxed(&notes->is_in_doubt, true);
    store_relaxed(&store->flush_failed, true);
    return lvol_fail_store(store, rc, "a flush");
}

int lvol_flush(struct lvol_store *store, enum lvol_flush purpose)
{
    int rc = lvol_flush_base(store->base, purpose);

    return rc < 0 ? lvol_fail_flush(store, rc) : 0;
}

int lvol_write_metadata(struct lvol_store *store, uint64_t offset, uint64_t length, void *data)
{
    int rc =
        bdev_io_wait(store->base, data ? BDEV_WRITE : BDEV_WRITE_ZEROES, 0, offset, length, data);

    return lvol_fail_store(store, rc, "a write of metadata");
}
