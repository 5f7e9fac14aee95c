#include "bdev/jobs/copy.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/dma.h"
#include "bdev/core/cancel.h"
#include "bdev/core/extents.h"

#define TRANSFERS 8
#define TRANSFER_BYTES (256 * KIB)
/* A device may have to write zeros out, so they go in bounded steps too. */
#define ZEROES_FACTOR 16
#define SKIP_BYTES GIB
#define REST_FACTOR 2
#define REST_NS_MAX (100 * NS_PER_MS)
#define LOOK_PERIOD_NS NS_PER_MS
/* For so long after a guest's request was seen, guests count as busy. */
#define BUSY_NS NS_PER_S

/* A read and then a write, or one write of zeros, or a flush. */
struct transfer {
    struct bdev_io io;
    struct iovec iov;
    uint64_t offset;
    struct engine *engine;
};

struct engine {
    struct copy *copy;
    struct reactor *reactor;
    char *buffers;
    uint32_t unit; /* the larger block size */

    /* The window. The reactor has these from start_window() until `ended`. */
    struct transfer transfers[TRANSFERS];
    unsigned count, pending;
    struct transfer *failed;
    struct event ended;
};

static void look_for_guests(void *found)
{
    for (struct bdev_link *link = bdev_flight()->next; link != bdev_flight(); link = link->next)
        if (!(container_of(link, struct bdev_io, flight)->flags & BDEV_INTERNAL)) {
            *(bool *)found = true;
            return;
        }
}

static bool has_answered_a_guest(const struct reactor *reactor)
{
    uint64_t ticks = load_relaxed(&reactor->guest_ticks);

    return ticks && reactor_read_clock(reactor) < ticks + ticks_from_ns(BUSY_NS);
}

/* A look between two windows sees only slow requests: the others have ended with the window. */
bool copy_guests_are_busy(void)
{
    static uint64_t next_look_ns, busy_until_ns;
    uint64_t now = clock_ns();
    bool found = false;

    if (reactor_self)
        return false;
    for (unsigned i = 0; i < reactor_count; i++)
        if (has_answered_a_guest(reactors[i]))
            return true;
    if (now >= load_relaxed(&next_look_ns)) {
        for (unsigned i = 0; i < reactor_count && !found; i++)
            if (bdev_io_any_in_flight(i))
                reactor_call(reactors[i], look_for_guests, &found);
        store_relaxed(&next_look_ns, now + (found ? BUSY_NS / 4 : LOOK_PERIOD_NS));
        if (found)
            store_relaxed(&busy_until_ns, now + BUSY_NS);
    }
    return now < load_relaxed(&busy_until_ns);
}

int copy_yield(struct job *job, uint64_t worked_ns)
{
    return job_sleep(job, copy_guests_are_busy() ? MIN(REST_FACTOR * worked_ns, REST_NS_MAX) : 0);
}

static void submit(struct transfer *transfer, enum bdev_op op)
{
    const struct copy *copy = transfer->engine->copy;
    struct bdev_io *io = &transfer->io;

    io->op = op;
    io->flags = BDEV_INTERNAL | (op == BDEV_WRITE_ZEROES ? BDEV_MAY_UNMAP : 0);
    io->iov_count = op <= BDEV_WRITE;
    io->offset = transfer->offset;
    bdev_submit(op == BDEV_READ ? copy->source : copy->target, io);
}

static void transfer_done(struct bdev_io *io)
{
    struct transfer *transfer = container_of(io, struct transfer, io);
    struct engine *engine = transfer->engine;

    if (io->status) {
        engine->failed = engine->failed ?: transfer;
    } else if (io->op == BDEV_READ) {
        bool zeros =
            !engine->copy->writes_everything && is_all_zeros(transfer->iov.iov_base, io->length);

        if (!zeros || !engine->copy->target_is_blank) {
            submit(transfer, zeros ? BDEV_WRITE_ZEROES : BDEV_WRITE);
            return;
        }
    }
    if (--engine->pending == 0)
        event_signal(&engine->ended);
}

static void add_transfer(struct engine *engine, enum bdev_op op, uint64_t offset, uint64_t length)
{
    struct transfer *transfer = &engine->transfers[engine->count];

    *transfer = (struct transfer){
        .io = {.op = op, .iov = &transfer->iov, .length = length, .done = transfer_done},
        .iov = {engine->buffers + engine->count * TRANSFER_BYTES, length},
        .offset = offset,
        .engine = engine,
    };
    engine->count++;
}

static void start_window(void *argument)
{
    struct engine *engine = argument;

    engine->pending = engine->count;
    for (unsigned i = 0; i < engine->count; i++)
        submit(&engine->transfers[i], engine->transfers[i].io.op);
}

static void cut_off_if_stuck(void *argument)
{
    struct engine *engine = argument;
    struct bdev_span span = {engine->transfers, sizeof(engine->transfers)};

    if (bdev_is_stuck(span))
        bdev_cut_off(span);
}

/* The wait has no deadline: the buffers are the storage's until it answers or is cut off. */
static int run_transfers(struct engine *engine, struct error *error)
{
    struct copy *copy = engine->copy;

    if (!engine->count)
        return 0;
    engine->ended = (struct event){0};
    reactor_call(engine->reactor, start_window, engine);
    while (!reactor_self && !event_wait_for(&engine->ended, 10 * BDEV_STUCK_CHECK_NS))
        if (job_cancelled(copy->job))
            reactor_call(engine->reactor, cut_off_if_stuck, engine);
    reactor_await(&engine->ended);
    engine->count = 0;
    if (!engine->failed)
        return 0;

    const struct bdev_io *io = &engine->failed->io;
    copy->culprit = io->op == BDEV_READ ? copy->source : copy->target;
    return fail(error, io->status, "a %s at byte %lu of bdev '%s' has failed: %s",
                bdev_op_name(io->op), engine->failed->offset, bdev_title(copy->culprit),
                strerror(-io->status));
}

enum treatment {
    SKIP,
    ZERO,
    COPY,
};

/* Shortens `length` to a stretch that needs one treatment. Returns that, or a negative errno. */
static int classify(const struct engine *engine, uint64_t offset, uint64_t *length,
                    struct error *error)
{
    struct copy *copy = engine->copy;
    struct bdev_extent extent;
    int rc = bdev_extent(copy->source, copy->since, offset, *length, &extent);

    if (rc < 0) {
        copy->culprit = copy->source;
        return fail(error, rc, "cannot tell what bdev '%s' holds at byte %lu", copy->source->name,
                    offset);
    }
    *length = MAX(align_down(extent.length, engine->unit), engine->unit);
    if (extent.length < engine->unit || copy->writes_everything)
        return COPY;
    if (extent.flags & BDEV_EXTENT_UNCHANGED)
        return SKIP;
    return !(extent.flags & BDEV_EXTENT_ZEROS) ? COPY : copy->target_is_blank ? SKIP : ZERO;
}

struct window {
    uint64_t offset, length;
    uint64_t data_bytes_max, data_bytes;
};

/* Makes the window's transfers, and shortens it to what they cover. */
static int plan(struct engine *engine, struct window *window, struct error *error)
{
    uint64_t at = window->offset, end = at + window->length;
    uint64_t room = window->data_bytes_max;

    while (at < end && engine->count < TRANSFERS && room >= engine->unit) {
        uint64_t length = end - at;
        int treatment = classify(engine, at, &length, error);

        if (treatment < 0)
            return treatment;
        if (treatment == COPY) {
            length = MIN(length, MIN(align_down(room, engine->unit), TRANSFER_BYTES));
            add_transfer(engine, BDEV_READ, at, length);
            window->data_bytes += length;
            room -= length;
        } else if (treatment == ZERO) {
            length = MIN(length, align_down(room, engine->unit) * ZEROES_FACTOR);
            add_transfer(engine, BDEV_WRITE_ZEROES, at, length);
            room -= length / ZEROES_FACTOR;
        }
        at += length;
    }
    window->length = at - window->offset;
    return 0;
}

/* No more is locked than is likely to be copied. What it holds is asked again under the lock. */
static int size_window(struct engine *engine, struct window *window, struct error *error)
{
    uint64_t rate = job_rate(engine->copy->job);
    uint64_t most = copy_guests_are_busy() ? COPY_POLITE_BYTES : TRANSFERS * TRANSFER_BYTES;

    if (rate)
        most = MIN(most, align_up(rate / 10 + 1, MAX(engine->unit, 4 * KIB)));
    window->data_bytes_max = most;

    uint64_t length = window->length = MIN(window->length, SKIP_BYTES);
    if (!engine->copy->lock)
        return 0;
    window->length = length = MIN(length, ZEROES_FACTOR * TRANSFERS * TRANSFER_BYTES);

    int treatment = classify(engine, window->offset, &length, error);
    window->length = treatment == COPY   ? MIN(window->length, most)
                     : treatment == ZERO ? MIN(length, most * ZEROES_FACTOR)
                                         : length;
    return MIN(treatment, 0);
}

static int copy_window(struct engine *engine, struct window *window, struct error *error)
{
    struct copy *copy = engine->copy;
    int rc = size_window(engine, window, error);

    if (rc < 0)
        return rc;
    if (copy->lock && (rc = copy->lock(copy, window->offset, window->length)) < 0)
        return fail(error, rc, "the copy of bdev '%s' cannot go on: %s", copy->source->name,
                    strerror(-rc));

    uint64_t start = clock_ns();
    rc = plan(engine, window, error);

    bool has_io = engine->count;
    rc = rc ?: run_transfers(engine, error);
    if (copy->unlock)
        copy->unlock(copy, window->offset, rc < 0 ? 0 : window->length);
    if (rc < 0)
        return rc;
    job_advance(copy->job, window->length - window->data_bytes);
    return copy_yield(copy->job, has_io ? clock_ns() - start : 0)
               ?: job_pace(copy->job, window->data_bytes);
}

int copy_check_pair(const struct bdev *source, const struct bdev *target, struct error *error)
{
    if (source == target)
        return fail(error, -EINVAL, "bdev '%s' cannot be copied onto itself", bdev_title(source));
    if (target->read_only)
        return fail(error, -EROFS, "bdev '%s' is read-only", bdev_title(target));
    if (target->size < source->size)
        return fail(error, -EINVAL, "bdev '%s' has %lu bytes, too few for the %lu of '%s'",
                    bdev_title(target), target->size, source->size, bdev_title(source));
    if (source->size % target->block_size)
        return fail(error, -EINVAL, "the %lu bytes of '%s' are not whole %u-byte blocks of '%s'",
                    source->size, bdev_title(source), target->block_size, bdev_title(target));
    return 0;
}

int copy_run(struct copy *copy, struct error *error)
{
    uint32_t unit = MAX(copy->source->block_size, copy->target->block_size);
    uint64_t end = copy->offset + copy->length;
    int rc = 0;

    ASSERT(!((copy->offset | copy->length) & (unit - 1)));
    copy->culprit = NULL;

    char *buffers = dma_alloc(TRANSFERS * TRANSFER_BYTES);
    if (!buffers)
        return fail(error, -ENOMEM, "no memory is left for a copy's buffers");

    struct engine *engine = must_alloc(sizeof(*engine));
    *engine = (struct engine){copy, reactors[job_id(copy->job) % reactor_count], buffers, unit};
    for (uint64_t at = copy->offset; rc == 0 && at < end;) {
        struct window window = {at, end - at};

        rc = copy_window(engine, &window, error);
        at += window.length;
    }
    if (rc == 0 && !copy->skips_flush) {
        add_transfer(engine, BDEV_FLUSH, 0, 0);
        rc = run_transfers(engine, error);
    }
    free(engine);
    dma_free(buffers, TRANSFERS * TRANSFER_BYTES);
    return rc;
}
