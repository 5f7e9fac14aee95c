/* A step's I/O, through its private buffer. A write first reads what lies round the guest's bytes.
 */
#include <string.h>

#include "base/iov.h"
#include "bdev/lvol/external.h"
#include "bdev/lvol/writer.h"

/* A larger write is sent first, and hashed while the drive works on it. */
#define HASH_FIRST_BYTES (32 * KIB)

static struct lvol_step *step_of(struct bdev_io *io)
{
    return container_of(io, struct lvol_step, io);
}

static char *buffer_at(const struct lvol_step *step, uint32_t offset)
{
    return step->buffer + (offset - step->start);
}

static void prepare(struct lvol_step *step, enum bdev_op op, uint32_t from, uint32_t to,
                    void (*done)(struct bdev_io *io))
{
    step->iov = (struct iovec){buffer_at(step, from), to - from};
    step->io = (struct bdev_io){.op = op,
                                .flags = BDEV_INTERNAL |
                                         (op == BDEV_WRITE ? step->parent->flags & BDEV_FUA : 0),
                                .paid = true,
                                .iov = &step->iov,
                                .iov_count = 1,
                                .length = to - from,
                                .done = done,
                                .start_ticks = reactor_self->now};
    bdev_io_track(&step->io);
}

/* Reads what the volume shows of whole blocks in one part. */
static void fetch(struct lvol_step *step, uint32_t from, uint32_t to,
                  void (*done)(struct bdev_io *io))
{
    struct lvol_store *store = step->lvol->store;
    uint32_t entry = lvol_map_entry(&step->lvol->map, step->index);
    struct lvol_source source = lvol_resolve(store, entry, from, to);
    const char *fetched =
        lvol_fetched_part(step->parent, lvol_offset_of(store, step->index) + from);

    prepare(step, BDEV_READ, from, to, done);
    if (lvol_is_lost(step->lvol, source)) {
        bdev_complete(&step->io, -EIO);
    } else if (source.cluster >= LVOL_FIRST_CLUSTER) {
        lvol_forward(store, &step->io, lvol_offset_of(store, source.cluster) + from);
    } else {
        if (source.cluster == LVOL_HOLE && fetched)
            memcpy(buffer_at(step, from), fetched, to - from);
        else
            memset(buffer_at(step, from), 0, to - from);
        bdev_complete(&step->io, 0);
    }
}

static void read_done(struct bdev_io *io)
{
    struct lvol_step *step = step_of(io);

    if (!(step->status = io->status))
        iov_scatter(step->parent->iov, step->parent->iov_count, step->skip,
                    buffer_at(step, step->from), step->to - step->from);
    lvol_writer_end_step(step);
}

void lvol_step_read(struct lvol_step *step)
{
    struct lvol_store *store = step->lvol->store;

    prepare(step, BDEV_READ, step->start, step->end, read_done);
    lvol_forward(store, &step->io, lvol_offset_of(store, step->cluster) + step->start);
}

void lvol_step_drop_hold(struct lvol_step *step, int status)
{
    step->status = step->status ?: status;
    if (--step->holds)
        return;
    if (step->logged)
        lvol_log_end_step(step->lvol->store->writer, step);
    lvol_writer_end_step(step);
}

static void write_done(struct bdev_io *io)
{
    lvol_step_drop_hold(step_of(io), io->status);
}

static void write_buffer(struct lvol_step *step, int status)
{
    struct lvol_store *store = step->lvol->store;
    struct bdev_io *parent = step->parent;
    size_t bytes = step->to - step->from;

    if (parent->op == BDEV_WRITE) {
        iov_gather(buffer_at(step, step->from), parent->iov, parent->iov_count, step->skip, bytes);
    } else {
        memset(buffer_at(step, step->from), 0, bytes);
        parent->zeros_written += bytes;
    }
    step->holds = 1;
    prepare(step, BDEV_WRITE, step->start, step->end, write_done);
    if (step->is_urgent && step->slot != LVOL_NO_SLOT)
        step->io.flags |= BDEV_FUA;
    if (status)
        bdev_complete(&step->io, status);
    else
        lvol_forward(store, &step->io, lvol_offset_of(store, step->cluster) + step->start);
    if (step->slot == LVOL_NO_SLOT)
        return;
    lvol_log_append(store->writer, step, status != 0);
    if (bytes <= HASH_FIRST_BYTES)
        lvol_log_send(store->writer);
    else
        lvol_writer_wake(store->writer);
}

static void tail_done(struct bdev_io *io)
{
    write_buffer(step_of(io), io->status);
}

static void read_tail(struct lvol_step *step)
{
    if (step->to == step->end)
        write_buffer(step, 0);
    else
        fetch(step, align_down(step->to, step->lvol->store->super.block_size), step->end,
              tail_done);
}

static void head_done(struct bdev_io *io)
{
    if (io->status)
        write_buffer(step_of(io), io->status);
    else
        read_tail(step_of(io));
}

void lvol_step_write(struct lvol_step *step)
{
    const struct lvol_store *store = step->lvol->store;

    if (step->from == step->start)
        read_tail(step);
    else if ((step->start ^ (step->end - 1)) >> store->part_shift == 0)
        fetch(step, step->start, step->end, tail_done);
    else
        fetch(step, step->start, align_up(step->from, store->super.block_size), head_done);
}
