/* How a request passes between its reactor, the writer and the worker. */
#include "bdev/lvol/external.h"
#include "bdev/lvol/writer.h"

static void come_back(struct message *message)
{
    struct bdev_io *io = lvol_io_of(message);
    struct lvol_request *request = lvol_request_of(io);

    if (request->fetched)
        lvol_fetch_end(io);
    if (request->next == LVOL_NEXT_SPACE && !io->status) {
        lvol_hold_or_fail(io);
        return;
    }
    if (request->next == LVOL_NEXT_FETCH && !io->status) {
        lvol_fetch(io);
        return;
    }
    lvol_end_hold(io);
    if (io->status || request->issued == io->length)
        bdev_complete(io, io->status);
    else
        lvol_continue(io);
}

static void reach_writer(struct message *message)
{
    lvol_writer_submit(lvol_io_of(message));
}

void lvol_hand_over(struct bdev_io *io)
{
    struct lvol_request *request = lvol_request_of(io);
    struct lvol_store *store = request->lvol->store;
    bool is_over = io->status || request->issued == io->length;
    enum lvol_next next = request->next;

    if (is_over && next != LVOL_NEXT_ERASE)
        next = LVOL_NEXT_ORIGIN;
    if (next == LVOL_NEXT_WRITER) {
        request->message.run = reach_writer;
        if (reactor_self == store->writer->reactor)
            reach_writer(&request->message);
        else
            reactor_send(store->writer->reactor, &request->message);
    } else if (next == LVOL_NEXT_ORIGIN || next >= LVOL_NEXT_SPACE) {
        request->message.run = come_back;
        if (reactor_self == request->origin && is_over)
            come_back(&request->message);
        else
            reactor_send(request->origin, &request->message);
    } else if (mailbox_post(&store->requests, &request->message.mail)) {
        lvol_wake_worker(store);
    }
}
