#include "tests/raid/simulator/drives.h"

#include <stdio.h>
#include <string.h>

#include "base/iov.h"
#include "bdev/layers/raid/format.h"
#include "tests/unit/support/unit.h"

#define PENDING_MAX 512

struct drive drives[DRIVES];
struct fate fate;
uint64_t seed;

static struct pending {
    struct drive *drive;
    struct bdev_io *io;
    bool lingers, is_void; /* the second: a flush that has covered nothing */
} pending[PENDING_MAX];
static unsigned pending_count;

uint64_t pick(uint64_t bound)
{
    return random_below(&seed, bound);
}

static void land(struct drive *drive, const struct bdev_io *io, bool torn)
{
    ASSERT(io->op != BDEV_DISCARD);
    for (uint64_t done = 0; io->op != BDEV_READ && done < io->length; done += SECTOR) {
        uint64_t sector = (io->offset + done) / SECTOR;

        if (torn && pick(2))
            continue;
        memset(drive->cache[sector], 0, SECTOR);
        if (io->op == BDEV_WRITE)
            iov_gather(drive->cache[sector], io->iov, io->iov_count, done, SECTOR);
        if ((io->flags & BDEV_FUA && !torn) || !pick(3))
            memcpy(drive->medium[sector], drive->cache[sector], SECTOR);
    }
}

static void end(unsigned place, bool fails)
{
    struct pending one = pending[place];

    pending[place] = pending[--pending_count];
    land(one.drive, one.io, fails);
    if (one.io->op == BDEV_READ && !fails)
        iov_scatter(one.io->iov, one.io->iov_count, 0, one.drive->cache[one.io->offset / SECTOR],
                    one.io->length);
    bdev_complete(one.io, fails ? -EIO : 0);
}

static void lose_cache(struct drive *drive)
{
    memcpy(drive->cache, drive->medium, sizeof(drive->cache));
}

void drives_crash(void)
{
    fate.crashed = true;
    while (pending_count)
        end(pending_count - 1, true);
    for (unsigned i = 0; fate.cuts_power && i < DRIVES; i++)
        lose_cache(&drives[i]);
}

static bool is_aimed_at(const struct drive *drive, const struct bdev_io *io)
{
    struct raid_super old, new;

    if (fate.aim == AIM_NOWHERE || !fate.crash_at || io->op != BDEV_WRITE || io->offset)
        return false;
    if (fate.aim == AIM_SUPER)
        return pick(2);
    memcpy(&old, drive->cache[0], sizeof(old));
    iov_gather(&new, io->iov, io->iov_count, 0, sizeof(new));
    return new.generation == old.generation + 1 && new.in_sync & ~old.in_sync;
}

static void submit(struct bdev *bdev, struct bdev_io *io)
{
    struct drive *drive = container_of(bdev, struct drive, bdev);

    if (fate.crashed || !drive->plugged) {
        bdev_complete(io, -EIO);
        return;
    }
    ASSERT(pending_count < PENDING_MAX);
    pending[pending_count++] =
        (struct pending){drive, io, !pick(8), io->op == BDEV_FLUSH && drive->mood != DRIVE_WORKS};
    if (++fate.requests == fate.crash_at || is_aimed_at(drive, io))
        drives_crash();
    else if (io->op == BDEV_FLUSH && drive->mood == DRIVE_WORKS)
        /* A flush covers what had ended when it arrived, and no more. */
        memcpy(drive->medium, drive->cache, sizeof(drive->cache));
}

static unsigned end_one(struct poller *unused)
{
    if (!pending_count)
        return 0;

    unsigned place = pick(pending_count);
    const struct pending *one = &pending[place];
    if (one->drive->mood == DRIVE_HANGS || (one->lingers && pick(12)))
        return 0;
    end(place, one->drive->mood == DRIVE_FAILS || one->is_void);
    return 1;
}

void drives_start(void)
{
    static struct poller poller = {.poll = end_one};

    reactor_add_poller(reactor_self, POLL_DEVICE, &poller);
}

void drive_renew(struct drive *drive)
{
    memset(drive->medium, 0, DATA_OFFSET);
    memset(drive->medium[DATA_OFFSET / SECTOR], 0xd0 + (int)(drive - drives),
           (size_t)SECTORS * SECTOR);
    lose_cache(drive);
}

static void destroy(struct bdev *bdev)
{
}

void drive_plug(struct drive *drive)
{
    static const struct bdev_ops ops = {"simulated", "Simulated drive", submit, destroy};
    char name[] = {(char)('a' + (drive - drives)), '\0'};
    struct error error;

    if (drive->plugged)
        return;
    drive->bdev = (struct bdev){&ops, sizeof(drive->cache), SECTOR};
    drive->plugged = true;
    drive->mood = DRIVE_WORKS;
    ASSERT(bdev_register(&drive->bdev, name, NULL, &error) == 0);
}

void drive_unplug(struct drive *drive)
{
    if (!drive->plugged)
        return;
    drive->plugged = false;
    for (unsigned place = pending_count; place-- > 0;)
        if (pending[place].drive == drive)
            end(place, true);
    if (!fate.crashed)
        lose_cache(drive);
    bdev_remove(&drive->bdev);
}
