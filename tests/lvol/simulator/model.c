#include "tests/lvol/simulator/model.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <wchar.h>

#include "tests/lvol/simulator/memory_logs.h"

#define REQUESTS_MAX 6
#define REQUEST_BYTES_MAX (32 * KIB)

struct request {
    struct bdev_io io;
    struct iovec iov;
    struct volume *volume; /* NULL when the slot is free */
    struct lvol *lvol;
    unsigned first, count;
    uint32_t stamp;
    uint64_t started;
    bool reading_back; /* reading back a change that may or may not have been made */
    uint32_t data[REQUEST_BYTES_MAX / sizeof(uint32_t)];
};

struct volume volumes[VOLUMES_MAX];
uint32_t block_size;
char violation[256];
bool guests_run, guests_use_fua;
uint64_t guests_refused;

static struct request requests[REQUESTS_MAX];
static struct poller poller;
static uint64_t now;

void violate(const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    if (!violation[0])
        vsnprintf(violation, sizeof(violation), format, arguments);
    va_end(arguments);
}

static unsigned block_words(void)
{
    return block_size / sizeof(uint32_t);
}

static uint32_t stamp_in(const uint32_t *data, unsigned block)
{
    data += block * block_words();
    if (memcmp(data, data + 1, block_size - sizeof(*data)) != 0)
        violate("a block holds something that no guest wrote");
    return data[0];
}

static void set_only(struct history *history, uint32_t stamp)
{
    history->count = 1;
    history->versions[0] = (struct version){stamp, ++now};
}

/* The last version that was acknowledged by `time`. */
static unsigned latest_by(const struct history *history, uint64_t time)
{
    unsigned place = history->count - 1;

    while (place &&
           (!history->versions[place].acknowledged || history->versions[place].acknowledged > time))
        place--;
    return place;
}

static void make_durable(struct history *history, uint64_t time)
{
    unsigned first = latest_by(history, time);

    history->count -= first;
    memmove(history->versions, history->versions + first, history->count * sizeof(struct version));
}

static void check(const struct volume *volume, unsigned block, uint32_t stamp, bool power_was_cut)
{
    const struct history *history = &volume->history[block];
    unsigned first = power_was_cut ? 0 : latest_by(history, now);

    for (unsigned i = first; i < history->count; i++)
        if (history->versions[i].stamp == stamp)
            return;
    violate("block %u of %s holds %#x, where %#x or a later write was due", block, volume->name,
            stamp, history->versions[first].stamp);
}

void model_clear(struct volume *volume, unsigned from)
{
    for (unsigned block = from; block < BLOCKS_MAX; block++) {
        set_only(&volume->history[block], 0);
        volume->history[block].busy = false;
    }
}

void model_copy(struct volume *copy, const struct volume *volume)
{
    for (unsigned block = 0; block < BLOCKS_MAX; block++) {
        copy->history[block] = volume->history[block];
        copy->history[block].busy = false;
        make_durable(&copy->history[block], now);
    }
}

void model_expect(struct volume *volume, const struct volume *snapshot)
{
    for (unsigned block = 0; block < BLOCKS_MAX; block++) {
        struct history *history = &volume->history[block];

        history->versions[history->count++] =
            (struct version){snapshot->history[block].versions[0].stamp};
    }
}

static void flushed(struct bdev_io *io)
{
    io->done = NULL;
}

int model_flush(struct lvol *lvol)
{
    struct bdev_io io = {.op = BDEV_FLUSH, .done = flushed};

    bdev_submit(&lvol->bdev, &io);
    while (io.done) {
        reactor_turn(reactor_self);
        lvol_store_step(lvol->store);
    }
    return io.status;
}

bool model_verify(struct volume *volume, struct lvol *lvol, bool power_was_cut)
{
    static uint32_t data[BLOCKS_MAX * LVOL_PAGE / sizeof(uint32_t)];
    int rc = bdev_io_wait(&lvol->bdev, BDEV_READ, 0, 0, lvol->bdev.size, data);

    /* What only a memory log had is not durable before that. */
    if (has_memory_logs && !lvol->bdev.read_only)
        rc = rc ?: model_flush(lvol);
    if (drive.crashed)
        return false;
    if (rc < 0)
        violate("%s cannot be read: %s", volume->name, strerror(-rc));
    for (unsigned block = 0; block < lvol->bdev.size / block_size; block++) {
        uint32_t stamp = stamp_in(data, block);

        check(volume, block, stamp, power_was_cut);
        set_only(&volume->history[block], stamp);
    }
    return true;
}

static void submit(struct request *request, enum bdev_op op, unsigned flags);

static void learn_block(struct request *request, unsigned i)
{
    struct history *history = &request->volume->history[request->first + i];
    struct version *last = &history->versions[history->count - 1];

    if (request->io.op == BDEV_READ) {
        uint32_t stamp = stamp_in(request->data, i);

        check(request->volume, request->first + i, stamp, false);
        if (!request->reading_back)
            return;
        last->stamp = stamp;
    }
    last->acknowledged = ++now;
    if (request->io.flags & BDEV_FUA)
        make_durable(history, now);
}

/* Returns false when the request goes on, to find out what it did. */
static bool learn(struct request *request)
{
    const struct bdev_io *io = &request->io;
    struct volume *volume = request->volume;

    if (io->status && (io->status != -ENOSPC || volume->thick || io->op == BDEV_READ)) {
        violate("a %s of %s failed: %s", bdev_op_name(io->op), volume->name, strerror(-io->status));
        return true;
    }
    if (io->status || io->op == BDEV_DISCARD) {
        guests_refused += io->status != 0;
        request->reading_back = true;
        submit(request, BDEV_READ, 0);
        return false;
    }
    for (unsigned block = 0; io->op == BDEV_FLUSH && block < BLOCKS_MAX; block++)
        make_durable(&volume->history[block], request->started);
    for (unsigned i = 0; i < request->count; i++)
        learn_block(request, i);
    return true;
}

static void done(struct bdev_io *io)
{
    struct request *request = container_of(io, struct request, io);

    if (!drive.crashed && !learn(request))
        return;
    for (unsigned i = 0; i < request->count; i++)
        request->volume->history[request->first + i].busy = false;
    request->volume->requests--;
    request->volume = NULL;
}

static void submit(struct request *request, enum bdev_op op, unsigned flags)
{
    uint64_t bytes = request->count * block_size;

    request->iov = (struct iovec){request->data, bytes};
    request->io = (struct bdev_io){.op = op,
                                   .flags = flags,
                                   .iov = &request->iov,
                                   .iov_count = op <= BDEV_WRITE,
                                   .offset = request->first * block_size,
                                   .length = bytes,
                                   .done = done};
    bdev_submit(&request->lvol->bdev, &request->io);
}

static bool has_room(const struct volume *volume, unsigned block)
{
    return !volume || volume->history[block].count < VERSIONS_MAX;
}

static void add_version(struct volume *volume, unsigned block, uint32_t stamp)
{
    if (volume)
        volume->history[block].versions[volume->history[block].count++] = (struct version){stamp};
}

/* A third of them start at a cluster's edge, so that whole clusters are often freed. */
static bool choose_range(struct request *request, const struct volume *volume)
{
    unsigned cluster = volume->lvol->store->super.cluster_bytes / block_size;
    unsigned first = pick(volume->blocks), count = 1 + pick(pick(2) ? 2 * cluster : 3);

    if (!pick(3)) {
        first = align_down(first, cluster);
        count = align_up(count, cluster);
    }
    request->first = first;
    request->count = MIN(count, volume->blocks - first);
    for (unsigned block = first; block < first + request->count; block++)
        if (volume->history[block].busy || !has_room(volume, block) ||
            !has_room(volume->shadow, block))
            return false;
    return true;
}

static unsigned start_one(struct poller *unused)
{
    static const uint8_t ops[] = {BDEV_READ,  BDEV_READ,        BDEV_WRITE,   BDEV_WRITE,
                                  BDEV_WRITE, BDEV_WRITE,       BDEV_DISCARD, BDEV_DISCARD,
                                  BDEV_FLUSH, BDEV_WRITE_ZEROES};
    struct request *request = &requests[pick(REQUESTS_MAX)];
    struct volume *volume = &volumes[pick(VOLUMES_MAX)];

    if (!guests_run || drive.crashed || request->volume || !volume->lvol)
        return 0;

    enum bdev_op op = volume->read_only ? BDEV_READ : ops[pick(ARRAY_SIZE(ops))];
    unsigned flags =
        (op == BDEV_WRITE || op == BDEV_WRITE_ZEROES) && guests_use_fua && !pick(4) ? BDEV_FUA : 0;
    request->first = request->count = 0;
    if (op != BDEV_FLUSH && !choose_range(request, volume))
        return 0;
    request->volume = volume;
    request->started = ++now;
    request->stamp = op == BDEV_WRITE ? now : 0;
    request->reading_back = false;
    request->lvol = volume->lvol;
    wmemset((wchar_t *)request->data, op == BDEV_WRITE ? (wchar_t)request->stamp : -1,
            (size_t)request->count * block_words());
    for (unsigned block = request->first; block < request->first + request->count; block++) {
        volume->history[block].busy = true;
        if (op != BDEV_READ) {
            add_version(volume, block, request->stamp);
            add_version(volume->shadow, block, request->stamp);
        }
    }
    volume->requests++;
    submit(request, op, flags | (op == BDEV_WRITE_ZEROES && pick(2) ? BDEV_MAY_UNMAP : 0));
    return 1;
}

void guests_start(void)
{
    memset(volumes, 0, sizeof(volumes));
    violation[0] = '\0';
    now = 0;
    guests_run = false;
    poller = (struct poller){.poll = start_one};
    reactor_add_poller(reactor_self, POLL_HARVEST, &poller);
}

void guests_stop(void)
{
    reactor_remove_poller(reactor_self, &poller);
}
