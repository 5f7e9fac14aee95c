/* Gives requests their turns at the writer. A request is never dropped for lack of room: it waits.
 */
#include "bdev/lvol/writer.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/dma.h"

/* Bounds the copying that one turn of the reactor does for a store. */
#define TURN_BYTES MIB

static unsigned units_of(const struct lvol_step *step)
{
    return howmany(step->end - step->start, LVOL_STAGE_UNIT);
}

/* The lowest that fits, so that the same few pages are used again. */
static char *take_buffer(struct lvol_writer *writer, unsigned units)
{
    for (unsigned at = 0, free = 0; at < ARRAY_SIZE(writer->staged); at++) {
        free = writer->staged[at] ? 0 : free + 1;
        if (free == units) {
            memset(&writer->staged[at + 1 - units], true, units);
            return writer->stage + (at + 1 - units) * LVOL_STAGE_UNIT;
        }
    }
    return NULL;
}

static struct lvol_step *next_step(struct lvol_writer *writer)
{
    if (LIST_EMPTY(&writer->free_steps) && writer->touched_steps < LVOL_STEPS) {
        struct lvol_step *step = &writer->steps[writer->touched_steps++];

        LIST_INSERT_HEAD(&writer->free_steps, step, link);
    }
    return LIST_FIRST(&writer->free_steps);
}

/* Returns false for a read that goes on where the writer is not needed. */
static bool place_step(struct lvol_step *step, struct bdev_io *io)
{
    const struct lvol_request *request = lvol_request_of(io);
    const struct lvol_store *store = request->lvol->store;
    uint64_t offset = io->offset + request->issued;
    uint64_t bytes = MIN(BIT(store->layout.shift), LVOL_INTENT_BYTES_MAX);

    step->parent = io;
    step->lvol = request->lvol;
    step->skip = request->issued;
    step->index = offset >> store->layout.shift;
    step->from = offset & (BIT(store->layout.shift) - 1);
    step->to = step->from + MIN(request->stop - request->issued, bytes - offset % bytes);
    step->slot = LVOL_NO_SLOT;
    step->logged = NULL;
    step->status = 0;
    step->contended = false;
    step->is_urgent = io->flags & BDEV_FUA || lvol_is_on_fabric(store);
    if (io->op == BDEV_READ) {
        uint32_t entry = lvol_map_entry(&step->lvol->map, step->index);
        struct lvol_source source = lvol_resolve(store, entry, step->from, step->to);

        if (source.cluster < LVOL_FIRST_CLUSTER || lvol_is_lost(step->lvol, source))
            return false;
        step->cluster = source.cluster;
        step->to = source.end;
    }
    step->start = align_down(step->from, store->super.block_size);
    step->end = align_up(step->to, store->super.block_size);
    return true;
}

static void drop_hold(struct bdev_io *io)
{
    if (--lvol_request_of(io)->holds == 0)
        lvol_hand_over(io);
}

/* Starts the next step of the first request. Returns its bytes, or -1 when it has to wait. */
static int64_t serve_first(struct lvol_writer *writer)
{
    struct bdev_io *io = writer->waiting.first;
    struct lvol_request *request = lvol_request_of(io);
    struct lvol_step *step = next_step(writer);

    if (!step)
        return -1;

    enum lvol_verdict verdict = !io->status && place_step(step, io) ? LVOL_GO : LVOL_ELSEWHERE;
    if (verdict == LVOL_GO && io->op != BDEV_READ)
        verdict = lvol_admit(writer, step);
    if (verdict == LVOL_GO && !(step->buffer = take_buffer(writer, units_of(step))))
        return -1;
    bdev_io_list_pop(&writer->waiting);
    if (verdict == LVOL_BLOCKED)
        bdev_io_list_push(&writer->blocked, io);
    else if (verdict == LVOL_ELSEWHERE)
        drop_hold(io);
    if (verdict != LVOL_GO)
        return LVOL_PAGE; /* so that many such make a turn too */

    request->issued += step->to - step->from;
    if (request->issued < request->stop) {
        request->holds++;
        bdev_io_list_push(&writer->waiting, io);
    }
    LIST_REMOVE(step, link);
    if (io->op == BDEV_READ) {
        lvol_step_read(step);
    } else {
        LIST_INSERT_HEAD(&writer->writing, step, link);
        lvol_bind(writer, step);
        lvol_step_write(step);
    }
    return step->end - step->start;
}

/* While a request has to wait, a step is under way, whose end comes here again. */
static void serve(struct lvol_writer *writer)
{
    int64_t bytes = 0;

    for (uint64_t total = 0; writer->waiting.first && bytes >= 0; total += bytes) {
        if (total >= TURN_BYTES) {
            lvol_writer_wake(writer);
            return;
        }
        bytes = serve_first(writer);
    }
}

static void woken(struct message *message)
{
    struct lvol_writer *writer = container_of(message, struct lvol_writer, wake);

    writer->is_woken = false;
    lvol_log_send(writer);
    serve(writer);
}

void lvol_writer_wake(struct lvol_writer *writer)
{
    if (writer->is_woken)
        return;
    writer->is_woken = true;
    reactor_send(writer->reactor, &writer->wake);
}

void lvol_writer_submit(struct bdev_io *io)
{
    struct lvol_request *request = lvol_request_of(io);
    struct lvol_writer *writer = request->lvol->store->writer;
    bool is_first = !writer->waiting.first;

    request->holds = 1;
    request->next = LVOL_NEXT_ORIGIN;
    bdev_io_list_push(&writer->waiting, io);
    if (is_first && !writer->is_woken)
        serve(writer);
}

void lvol_writer_retry(struct lvol_writer *writer)
{
    writer->needs_checkpoint = false;
    if (writer->flushes.first)
        lvol_sync_retry(writer);
    if (!writer->blocked.first)
        return;
    /* They have waited longest. */
    for (struct bdev_io *io; (io = bdev_io_list_pop(&writer->waiting));)
        bdev_io_list_push(&writer->blocked, io);
    writer->waiting = writer->blocked;
    writer->blocked = (struct bdev_io_list){0};
    serve(writer);
}

void lvol_writer_await_checkpoint(struct lvol_writer *writer)
{
    writer->needs_checkpoint = true;
    lvol_want(writer->store, LVOL_WANT_CHECKPOINT);
}

void lvol_writer_check_drained(struct lvol_writer *writer)
{
    if (writer->drained && LIST_EMPTY(&writer->writing) &&
        writer->log.confirmed == writer->log.sent) {
        event_signal(writer->drained);
        writer->drained = NULL;
    }
}

void lvol_writer_end_step(struct lvol_step *step)
{
    struct lvol_writer *writer = step->lvol->store->writer;
    struct bdev_io *io = step->parent;
    bool contended = step->contended;

    io->status = io->status ?: step->status;
    if (step->status && step->logged)
        lvol_request_of(io)->next = LVOL_NEXT_ERASE;
    if (io->op != BDEV_READ)
        LIST_REMOVE(step, link);
    memset(&writer->staged[(step->buffer - writer->stage) / LVOL_STAGE_UNIT], false,
           units_of(step));
    LIST_INSERT_HEAD(&writer->free_steps, step, link);
    drop_hold(io);
    lvol_writer_check_drained(writer);
    if (contended)
        lvol_writer_retry(writer);
    if (writer->waiting.first)
        lvol_writer_wake(writer);
}

/* The writer is followed by its log's entries, and by as many overlays, which count from 1. */
static size_t writer_bytes(void)
{
    return sizeof(struct lvol_writer) +
           (lvol_bounds.notes + 1) * (sizeof(struct lvol_entry) + sizeof(struct lvol_overlay));
}

int lvol_writer_start(struct lvol_store *store)
{
    static unsigned stores_started;
    struct lvol_writer *writer = store->writer = pages_alloc(writer_bytes());

    if (!writer || !(writer->stage = dma_alloc(LVOL_STAGE_BYTES + LVOL_LOG_WRITE_BYTES)))
        return -ENOMEM;
    madvise(writer->stage, LVOL_STAGE_BYTES, MADV_HUGEPAGE); /* fewer segments in a large write */
    writer->store = store;
    writer->reactor = reactors[stores_started++ % reactor_count];
    writer->wake.run = woken;
    writer->log.entries = (struct lvol_entry *)(writer + 1);
    store->overlays = (struct lvol_overlay *)(writer->log.entries + lvol_bounds.notes);
    return 0;
}

struct last_message {
    struct message message;
    struct event arrived;
};

static void arrive(struct message *message)
{
    event_signal(&container_of(message, struct last_message, message)->arrived);
}

void lvol_writer_stop(struct lvol_store *store)
{
    struct lvol_writer *writer = store->writer;
    struct last_message last = {.message.run = arrive};

    if (!writer)
        return;
    /* No request is left, but the last wake-up may still be on its way. */
    if (writer->reactor) {
        reactor_send(writer->reactor, &last.message);
        reactor_await(&last.arrived);
    }
    while (writer->leaf_count)
        free(writer->leaves[--writer->leaf_count]);
    if (writer->stage)
        dma_free(writer->stage, LVOL_STAGE_BYTES + LVOL_LOG_WRITE_BYTES);
    lvol_memory_log_close(store->super.uuid, writer->log.memory,
                          writer->log.memory && !writer->log.memory->is_needed);
    pages_free(writer, writer_bytes());
}
