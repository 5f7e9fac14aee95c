/*
 * A guest's flush. The base's flush makes first writes durable only if the drive has their intents.
 * Where some are only in the memory log, the flush first waits at the writer: for a write of the
 * drive's log, or for a checkpoint if they are too many or their hashes are spoilt.
 */
#include "bdev/lvol/writer.h"

/* The drive may have dropped first writes, which the next checkpoint would enter as valid. */
static bool came_back(struct bdev_io *io, void *context)
{
    struct lvol_store *store = context;

    if (unlikely(io->status) && io->status != -ECANCELED && load_relaxed(&store->has_intents))
        lvol_fail_flush(store, io->status);
    return true;
}

static void flush_base(struct lvol_store *store, struct bdev_io *io)
{
    if (io->status || load_relaxed(&store->flush_failed)) {
        bdev_complete(io, -EIO);
        return;
    }
    bdev_on_return(io, came_back, store);
    bdev_forward(store->base, io);
}

static void reach_origin(struct message *message)
{
    struct bdev_io *io = lvol_io_of(message);

    flush_base(lvol_request_of(io)->lvol->store, io);
}

static void pass(struct bdev_io *io, struct reactor *reactor, void (*run)(struct message *message))
{
    struct message *message = &lvol_request_of(io)->message;

    message->run = run;
    if (reactor == reactor_self)
        run(message);
    else
        reactor_send(reactor, message);
}

/* Returns false if it has to wait, and then has asked for what it waits for. */
static bool secure(struct lvol_writer *writer, struct bdev_io *io)
{
    const struct lvol_request *request = lvol_request_of(io);
    struct lvol_store *store = writer->store;
    struct lvol_log *log = &writer->log;

    if (log->checkpointed >= request->stop)
        return true;
    if (!writer->is_ready)
        lvol_want(store, LVOL_WANT_REPAIR);
    if (!writer->is_ready || writer->paused)
        return false;

    bool log_will_do = load_relaxed(&store->repaired) && !log->write_failed &&
                       request->lvol->rewritten_until <= log->checkpointed;
    if (log_will_do && log->confirmed >= request->stop)
        return true;
    if (log_will_do && lvol_log_request(writer, request->stop))
        return false;
    if (load_relaxed(&store->failed)) {
        io->status = -EIO;
        return true;
    }
    lvol_writer_await_checkpoint(writer);
    return false;
}

static void go_on(struct lvol_writer *writer, struct bdev_io *io)
{
    if (secure(writer, io))
        pass(io, lvol_request_of(io)->origin, reach_origin);
    else
        bdev_io_list_push(&writer->flushes, io);
}

void lvol_sync_retry(struct lvol_writer *writer)
{
    struct bdev_io_list flushes = writer->flushes;

    writer->flushes = (struct bdev_io_list){0};
    for (struct bdev_io *io; (io = bdev_io_list_pop(&flushes));)
        go_on(writer, io);
    lvol_log_send(writer);
}

static void reach_writer(struct message *message)
{
    struct bdev_io *io = lvol_io_of(message);
    struct lvol_request *request = lvol_request_of(io);
    struct lvol *lvol = request->lvol;
    struct lvol_writer *writer = lvol->store->writer;

    request->stop = lvol->noted_until;
    lvol->relied_until = MAX(lvol->relied_until, request->stop);
    go_on(writer, io);
    lvol_log_send(writer);
}

void lvol_sync(struct lvol *lvol, struct bdev_io *io)
{
    struct lvol_store *store = lvol->store;

    io->status = 0;
    if (load_relaxed(&lvol->noted_until) <= load_relaxed(&store->writer->log.checkpointed)) {
        flush_base(store, io);
        return;
    }
    *lvol_request_of(io) = (struct lvol_request){.lvol = lvol, .origin = reactor_self};
    pass(io, store->writer->reactor, reach_writer);
}
