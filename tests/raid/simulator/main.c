/*
 * raid-simulator LIVES [FIRST_SEED [BARRIER]]
 *
 * A seed is one life of a mirror of two or three legs, under a guest that checks all it reads.
 * Drives fail, hang, vanish and come back, an operator replaces them, and the host crashes at a
 * random request, by a power cut or by the death of the process, or stops cleanly. After that, a
 * random set of the drives is there: whenever the mirror then starts, no read may be stale. With
 * all drives it must start, and once it has been brought in sync its legs must be equal.
 *
 * In one life of three the crashes aim at the superblocks. The process dies while it records that a
 * leg is in sync, and a power cut ends the next start, which has built on what it found.
 *
 * BARRIER is the number of one to leave out (enum mirror_barrier), which must make a run fail.
 */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "bdev/layers/raid/mirror.h"
#include "tests/raid/simulator/guest.h"

#define EXIT_USAGE 2
#define EPISODES 6
#define TURNS_MAX 3000000

static int left_out = -1;
static uint64_t life, now, turns, witnessed;
/* A leg has lost its cache, and the superblocks still call it in sync. */
static bool loss_is_unrecorded;
static struct raid *raid;
static struct error error;
static struct {
    unsigned crashes, partial_starts, refusals, legs_lost, rebuilds;
} counts;

/* What the daemon's saved state would hold. */
static struct raid_settings settings;
static char names[DRIVES][2];

/* These replace bdev/layers/raid/barrier.c and base/log.c. */
bool mirror_needs_barrier(enum mirror_barrier barrier)
{
    return (int)barrier != left_out;
}

void log_line(enum log_level level, const char *format, ...)
{
    counts.legs_lost += strstr(format, "its leg '%s': %s") && !fate.crashed;
}

bool log_limit_allows(struct log_limit *limit)
{
    return false;
}

void log_stop(void)
{
}

void violate(const char *format, ...)
{
    va_list arguments;

    printf("FAILED: seed %lu, request %lu: ", life, fate.requests);
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    printf("\n");
    fflush(stdout);
    _Exit(EXIT_FAILURE);
}

static uint64_t tick(void)
{
    return now += 10 * NS_PER_MS;
}

static uint64_t recall(const uuid_t id)
{
    return witnessed;
}

static int note(const uuid_t id, uint64_t generation)
{
    if (!fate.crashed)
        witnessed = generation;
    return fate.crashed ? -EIO : 0;
}

/* Between the turns of whatever the operator is waiting for. */
static unsigned meddle(struct poller *poller)
{
    static unsigned seen_in_sync;
    struct drive *drive = &drives[pick(DRIVES)];
    const struct mirror *mirror = raid && raid->bdev ? mirror_of(raid->bdev) : NULL;

    if (++turns > TURNS_MAX)
        violate("something waits for ever");
    if (drive->mood == DRIVE_WORKS ? mirror && fate.crash_at && !pick(400) : !pick(150))
        drive->mood = drive->mood == DRIVE_WORKS ? 1 + pick(2) : DRIVE_WORKS;
    if (mirror && !mirror_owes_commit(mirror))
        loss_is_unrecorded = false;
    /* Where legs still differ after a crash, reads follow the first in sync. */
    if (mirror && mirror_in_sync(mirror) != seen_in_sync) {
        seen_in_sync = mirror_in_sync(mirror);
        if (memchr(mirror->unsynced, true, mirror->region_count))
            guest_doubt();
    }
    return 0;
}

static void save_state(void)
{
    if (!raid || !raid->bdev || fate.crashed)
        return;
    settings = raid->settings;
    for (unsigned i = 0; i < DRIVES; i++)
        memcpy(names[i], raid->slots[i].name, 1);
}

static void assemble(bool overwrite)
{
    const char *list[DRIVES];
    unsigned count = 0;

    /* The order in which they are named must not matter. */
    for (unsigned i = 0, start = pick(DRIVES); i < DRIVES; i++)
        if (names[(start + i) % DRIVES][0])
            list[count++] = names[(start + i) % DRIVES];
    if (raid_create("mirror", &settings, list, count, overwrite, &raid, &error) < 0)
        violate("cannot assemble: %s", error.text);
    save_state();
}

static void maintain(void)
{
    raids_reap();
    if (raid_needs_maintenance(raid))
        raid_maintain(raid);
    if (raid->bdev)
        guest_attach(raid->bdev);
}

static void run_for(unsigned count)
{
    while (count-- && !fate.crashed)
        reactor_turn(reactor_self);
}

static void add_leg(struct drive *drive)
{
    bool is_new = !raid_with_slot(drive->bdev.name, NULL);

    if (is_new)
        drive_renew(drive);
    counts.rebuilds += raid_add_leg(raid, &drive->bdev, is_new, &error) == 0;
    /* The daemon saves its state long before the rebuild can end, which here it already has. */
    for (unsigned i = 0; i < DRIVES && !memchr(names, drive->bdev.name[0], sizeof(names)); i++)
        if (!names[i][0])
            names[i][0] = drive->bdev.name[0];
}

static void operate(void)
{
    struct drive *drive = &drives[pick(DRIVES)];
    unsigned slot, choice = pick(8);
    bool is_leg = drive->plugged && raid_with_slot(drive->bdev.name, &slot);

    if (!drive->plugged) {
        drive_plug(drive);
    } else if (choice == 0 && raid->bdev && is_leg &&
               raid->bdev->ops->survives_without(raid->bdev, &drive->bdev) &&
               __builtin_popcount(mirror_in_sync(mirror_of(raid->bdev))) > 1) {
        drive_unplug(drive);
        loss_is_unrecorded = true;
    } else if (choice == 1 && is_leg) {
        raid_remove_leg(raid, slot, &error);
    } else if (choice < 5 && raid->bdev && (is_leg || TAILQ_EMPTY(&drive->bdev.users))) {
        add_leg(drive);
    } else if (choice == 5) {
        raid_start(raid, (struct raid_decision){0}, &error);
    }
    save_state();
}

static void calm_drives(void)
{
    fate.crash_at = 0;
    for (struct drive *drive = drives; drive < drives + DRIVES; drive++)
        drive->mood = DRIVE_WORKS;
}

/* As the daemon's stop does it, or its death. */
static void stop(void)
{
    uint64_t generation = raid_stop(raid);
    uint64_t kept = witnessed;

    raid_delete(raid, false, true, &error);
    raid = NULL;
    witnessed = generation && !fate.crashed ? generation : kept;
    for (struct drive *drive = drives; drive < drives + DRIVES; drive++)
        drive_unplug(drive);
}

static void restart(void)
{
    bool crashed = fate.crashed, strikes_again = fate.aim && crashed && !fate.cuts_power;

    stop();
    counts.crashes += crashed;
    guest_forgive(crashed && !fate.cuts_power && !loss_is_unrecorded);
    loss_is_unrecorded = false;
    fate.crashed = false;
    fate.cuts_power = strikes_again || (fate.aim ? !pick(4) : pick(3));
    fate.crash_at = strikes_again || !pick(5) ? fate.requests + 1 + pick(30) : 0;
    fate.aim = strikes_again ? AIM_SUPER : fate.aim ? AIM_JOIN : AIM_NOWHERE;
    for (struct drive *drive = drives; drive < drives + DRIVES; drive++)
        if (strikes_again || pick(2))
            drive_plug(drive);
    assemble(false);
    if (fate.crashed)
        return;
    if (raid->bdev) {
        counts.partial_starts += __builtin_popcount(mirror_in_sync(mirror_of(raid->bdev))) == 1;
        guest_attach(raid->bdev);
        guest_verify();
    } else {
        counts.refusals++;
    }
}

static void check_whole(void)
{
    calm_drives();
    for (struct drive *drive = drives; drive < drives + DRIVES; drive++)
        drive_plug(drive);
    maintain();
    if (!raid->bdev)
        violate("it does not start with all its drives: %s", raid->why.text);
    raid_start(raid, (struct raid_decision){0}, &error);
    guest_verify();

    const struct mirror *mirror = mirror_of(raid->bdev);
    const struct drive *first = NULL;
    foreach_leg (index, mirror_in_sync(mirror)) {
        const struct drive *drive = container_of(mirror->legs[index]->bdev, struct drive, bdev);

        first = first ?: drive;
        for (unsigned sector = DATA_OFFSET / SECTOR; sector < DRIVE_SECTORS; sector++)
            if (memcmp(first->cache[sector], drive->cache[sector], SECTOR) != 0)
                violate("legs %s and %s differ in sector %llu", first->bdev.name, drive->bdev.name,
                        sector - DATA_OFFSET / SECTOR);
    }
    save_state();
}

static void live(void)
{
    seed = life;
    turns = witnessed = 0;
    fate = (struct fate){.aim = pick(3) ? AIM_NOWHERE : AIM_JOIN, .cuts_power = true};
    settings = (struct raid_settings){RAID_MIRROR, .superblock = true, .timeout_ms = 4000,
                                      .data_offset = DATA_OFFSET, .region_bytes = 4 * KIB};
    guest_reset();
    for (unsigned i = 0, count = 2 + !pick(3); i < DRIVES; i++) {
        drive_renew(&drives[i]);
        drive_plug(&drives[i]);
        names[i][0] = (char)(i < count ? 'a' + i : 0);
    }
    assemble(true);
    for (unsigned episode = 0; episode < EPISODES; episode++) {
        fate.crash_at = fate.requests + 1 + pick(pick(4) ? 1200 : 100);
        for (unsigned steps = 1 + pick(12); steps-- && !fate.crashed;) {
            maintain();
            run_for(pick(400));
            if (!fate.crashed)
                operate();
        }
        do
            restart();
        while (fate.crashed);
        if (pick(2) || !raid->bdev)
            check_whole();
    }
    check_whole();
    stop();
}

int main(int argc, char **argv)
{
    static struct poller poller = {.poll = meddle};

    if (argc < 2 || argc > 4) {
        fprintf(stderr, "usage: raid-simulator LIVES [FIRST_SEED [BARRIER]]\n");
        return EXIT_USAGE;
    }

    uint64_t lives = strtoull(argv[1], NULL, 10),
             first = argc > 2 ? strtoull(argv[2], NULL, 10) : 1;
    left_out = argc > 3 ? (int)strtol(argv[3], NULL, 10) : -1;
    setenv("RINGWAY_HOST_ID", "simulator", true);
    raid_witness = (struct raid_witness){recall, note};
    reactors_start_manual(tick);
    bdevs_start();
    drives_start();
    guest_start();
    reactor_add_poller(reactor_self, POLL_PUBLISH, &poller);
    for (life = first; life < first + lives; life++)
        live();
    printf("%lu lives: %u crashes, %u starts on one leg, %u refusals to start, %u legs lost, "
           "%u legs added\n",
           lives, counts.crashes, counts.partial_starts, counts.refusals, counts.legs_lost,
           counts.rebuilds);
    return EXIT_SUCCESS;
}
