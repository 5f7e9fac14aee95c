#include "tests/lvol/simulator/drive.h"

#include <string.h>

#include "base/iov.h"
#include "tests/lvol/simulator/memory_logs.h"
#include "tests/unit/support/unit.h"

#define PENDING_MAX 1024

struct drive drive;
uint64_t seed;

/* `cache` is what reads see, and `medium` what a power cut leaves. */
static uint8_t cache[DRIVE_BYTES_MAX], medium[DRIVE_BYTES_MAX];
static bool dirty[DRIVE_BYTES_MAX / 512];
static uint64_t spoilt_bytes = DRIVE_BYTES_MAX; /* beyond this, both still hold POISON */
static struct bdev_io *pending[PENDING_MAX];
static unsigned pending_count;
static struct poller poller;

uint64_t pick(uint64_t bound)
{
    return random_below(&seed, bound);
}

static void write_back(uint64_t sector)
{
    memcpy(medium + sector * drive.bdev.block_size, cache + sector * drive.bdev.block_size,
           drive.bdev.block_size);
    dirty[sector] = false;
}

/* None, some or all of the sectors go on to the medium unasked. */
static void apply(const struct bdev_io *io, bool torn)
{
    uint32_t bytes = drive.bdev.block_size;
    unsigned eagerness = pick(3);

    spoilt_bytes = MAX(spoilt_bytes, io->offset + io->length);
    for (uint64_t done = 0; done < io->length; done += bytes) {
        uint8_t *to = cache + io->offset + done;

        if (torn && pick(2))
            continue;
        if (io->op == BDEV_WRITE)
            iov_gather(to, io->iov, io->iov_count, done, bytes);
        else
            memset(to, io->op == BDEV_DISCARD ? POISON : 0, bytes);
        dirty[(to - cache) / bytes] = true;
        if (pick(2) < eagerness || (io->flags & BDEV_FUA && !torn))
            write_back((to - cache) / bytes);
    }
}

static bool changes(const struct bdev_io *io)
{
    return io->op != BDEV_READ && io->op != BDEV_FLUSH;
}

void drive_crash_now(enum crash crash)
{
    if (!drive.crashed)
        memory_logs_crash();
    drive.crash = crash;
    drive.crashed = true;
    while (pending_count) {
        struct bdev_io *io = pending[--pending_count];

        if (changes(io))
            apply(io, true);
        bdev_complete(io, -EIO);
    }
    for (uint64_t sector = 0, bytes = drive.bdev.block_size;
         crash == CRASH_POWER && sector < spoilt_bytes / bytes; sector++)
        if (dirty[sector]) {
            memcpy(cache + sector * bytes, medium + sector * bytes, bytes);
            dirty[sector] = false;
        }
}

static void submit(struct bdev *bdev, struct bdev_io *io)
{
    drive.writes += changes(io);
    if (drive.crashed) {
        bdev_complete(io, -EIO);
        return;
    }
    ASSERT(pending_count < PENDING_MAX);
    pending[pending_count++] = io;
    if (++drive.requests == drive.crash_at) {
        drive_crash_now(drive.crash);
        return;
    }
    /* A flush covers what had ended when it arrived, and no more. */
    if (io->op == BDEV_FLUSH && (io->flags & BDEV_INTERNAL || !drive.ignores_guest_flush))
        for (uint64_t sector = 0; sector < spoilt_bytes / bdev->block_size; sector++)
            if (dirty[sector])
                write_back(sector);
}

/* Data moves as a request ends. Some guests' requests linger while the store takes many steps. */
static unsigned end_one(struct poller *unused)
{
    if (!pending_count)
        return 0;

    unsigned place = pick(pending_count);
    struct bdev_io *io = pending[place];
    if (!(io->flags & BDEV_INTERNAL) && io->start_ticks % 4 == 0 && pick(24))
        return 0;
    pending[place] = pending[--pending_count];
    if (io->op == BDEV_READ)
        iov_scatter(io->iov, io->iov_count, 0, cache + io->offset, io->length);
    else if (changes(io))
        apply(io, false);
    bdev_complete(io, 0);
    return 1;
}

static void destroy(struct bdev *bdev)
{
    reactor_remove_poller(reactor_self, &poller);
}

void drive_start(uint32_t block_size, uint64_t size)
{
    static const struct bdev_ops ops = {"simulated", "Simulated drive", submit, destroy};
    struct error error;

    memset(cache, POISON, spoilt_bytes);
    memset(medium, POISON, spoilt_bytes);
    spoilt_bytes = 0;
    memset(dirty, 0, sizeof(dirty));
    drive = (struct drive){.bdev = {.ops = &ops, .size = size, .block_size = block_size}};
    poller = (struct poller){.poll = end_one};
    reactor_add_poller(reactor_self, POLL_DEVICE, &poller);
    ASSERT(bdev_register(&drive.bdev, "drive", NULL, &error) == 0);
}

void drive_stop(void)
{
    bdev_remove(&drive.bdev);
}

void drive_restart(void)
{
    memory_logs_restart(drive.crash);
    drive.crashed = false;
    drive.crash_at = 0;
}

void drive_damage(uint64_t offset)
{
    spoilt_bytes = MAX(spoilt_bytes, offset + 1);
    medium[offset] = cache[offset] = cache[offset] ^ 0x40;
}
