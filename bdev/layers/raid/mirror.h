/*
 * A mirror that is online. mirror.c has its requests, on all reactors, and ledger.c its metadata,
 * on one of them, the home. What they keep true, so that no read ever sees a stale leg:
 *
 * 1. A write starts only once its region is durably marked as dirty. The mark is cleared only after
 *    every member has ended and flushed all writes to the region. So members differ only in dirty
 *    regions, after any crash.
 * 2. A leg that fails or hangs is dropped, unless it is the last in sync. A write or a flush is
 *    acknowledged only when no superblock that counts can still call a dropped leg in sync.
 * 3. A leg is in sync only once the superblocks of those in sync say so. So each generation shares
 *    a leg with the one before, and the legs that a superblock names would know of any newer one.
 * 4. All legs get the same bytes in the same order: data is copied out of the guest's memory first,
 *    and writes that overlap take turns.
 *
 * Reads go through private buffers too, since a leg that hangs keeps the buffer that it was given.
 */
#pragma once

#include "base/host_id.h"
#include "bdev/core/pool.h"
#include "bdev/core/range_lock.h"
#include "bdev/layers/raid/internal.h"

#define MIRROR_TRANSFER_BYTES (256 * KIB)
#define MIRROR_TURN_WORDS 4096
/* A request is overdue when it has been seen by so many rounds of a watchdog. */
#define MIRROR_WATCH_ROUNDS 4

#define foreach_leg(index, mask)                                                                   \
    for (unsigned rest_ = (mask), (index); rest_ && ((index) = __builtin_ctz(rest_), true);        \
         rest_ &= rest_ - 1)

/* Each of these makes something durable, and the simulator shows that each is needed. */
enum mirror_barrier {
    MIRROR_BARRIER_INTENT,  /* a dirty mark, before the write */
    MIRROR_BARRIER_MEMBERS, /* a superblock, before anything relies on it */
    MIRROR_BARRIER_FOUND,   /* the same, for one that is read from a leg */
    MIRROR_BARRIER_CLEAN,   /* data, before its mark is cleared */
    MIRROR_BARRIER_JOIN,    /* a rebuilt leg's data, before it is called in sync */
    MIRROR_BARRIER_GUEST,   /* data, at a flush of the mirror */
    MIRROR_BARRIERS,
};

bool mirror_needs_barrier(enum mirror_barrier barrier);

enum region_state {
    REGION_CLEAN,
    REGION_WANTED,   /* the next write of the bitmap will mark it */
    REGION_MARKING,  /* the one under way does */
    REGION_DIRTY,    /* writes may start */
    REGION_CLEANING, /* it is still marked, but writes must ask first */
};

enum region_sync {
    REGION_SYNCED,
    REGION_UNSYNCED,
    REGION_SYNCING, /* the job is copying it, and no write to it has been cut off since it began */
};

enum ledger_activity {
    LEDGER_WRITE,
    LEDGER_FLUSH,
    LEDGER_ACTIVITIES,
};

struct mirror_leg {
    struct mirror *mirror;
    struct bdev *bdev;
    unsigned index;
    int failure; /* a negative errno, which is -ETIMEDOUT for a hang; set before it is dropped */
    unsigned read_errors;
    struct message dropped;
    bool is_telling; /* that message is on its way to the home */

    /* The home's. */
    struct ledger_io {
        struct bdev_io io;
        struct iovec iov;
        struct mirror_leg *leg;
    } ios[LEDGER_ACTIVITIES];
    char *pages;
    bool needs_label, gets_super;

    struct {
        unsigned count;
    } CACHE_ALIGNED in_flight[]; /* for each reactor */
};

/* A request or a thread that waits for the ledger. */
struct ledger_wait {
    struct message message;
    struct mirror *mirror;
    int region; /* to be marked, or -1 */
    int status;
    /* Runs on the home. */
    void (*done)(struct ledger_wait *wait);
    struct ledger_wait *next;
};

/* One request to each of several legs. */
struct ledger_round {
    bool busy;
    unsigned awaited, age;
    int status;
    struct ledger_wait *waiting, *riding; /* for the next round, and for this one */
};

struct ledger {
    struct raid_super super; /* as last written, but for changes that `super_is_behind` announces */
    bool super_is_behind, bitmap_is_behind, writes_super;
    bool is_closed; /* its legs may be gone */
    unsigned joining;
    uint8_t bits[RAID_REGIONS_MAX / 8];
    struct ledger_round rounds[LEDGER_ACTIVITIES];
    struct timer watchdog, cleaner;
    char host[HOST_ID_BYTES];

    /* Cleaning. */
    struct message survey;
    enum mirror_barrier purpose, next_purpose;
    unsigned flushed;
    bool cleans_all;
};

struct mirror_lane {
    struct mirror *mirror;
    TAILQ_HEAD(, mirror_request) active, contending;
    struct timer watchdog, retry;
} CACHE_ALIGNED;

struct mirror {
    struct raid_bdev common;
    /* Not registered. Its reads come from `source` alone, and its writes go to all other legs. */
    struct bdev inside;
    unsigned source;

    unsigned leg_count, region_shift, region_count;
    uint64_t watch_ticks;
    struct reactor *home;
    struct mirror_leg *legs[MIRROR_LEGS_MAX];
    /* A bit for each leg that gets writes, and 8 bits higher one for each that is in sync. */
    unsigned masks;
    unsigned claimed; /* the legs that a superblock may call in sync; written by the home */

    /* For each region. */
    uint8_t *states;   /* written by the home */
    uint8_t *touched;  /* written to since the last cleaning */
    uint8_t *unsynced; /* enum region_sync: if the legs may differ, the first in sync is read */

    struct bdev_pool small, large;
    struct range_lock lock;
    struct mirror_lane *lanes;
    uint64_t *turns; /* a bit for each 4 KiB that is being written, by a hash of its offset */
    unsigned holds;  /* by its bdev and by each leg; under the control lock */

    struct ledger ledger CACHE_ALIGNED;
};

static inline struct mirror *mirror_of(const struct bdev *bdev)
{
    return container_of(bdev, struct mirror, common.bdev);
}

/*
 * Any thread may call these three. Of a drop and a change of `claimed` that race, one side sees the
 * other.
 */
static inline unsigned mirror_live(const struct mirror *mirror)
{
    return __atomic_load_n(&mirror->masks, __ATOMIC_SEQ_CST) & 0xff;
}

static inline unsigned mirror_in_sync(const struct mirror *mirror)
{
    return __atomic_load_n(&mirror->masks, __ATOMIC_SEQ_CST) >> 8;
}

static inline bool mirror_owes_commit(const struct mirror *mirror)
{
    return __atomic_load_n(&mirror->claimed, __ATOMIC_SEQ_CST) & ~mirror_live(mirror);
}

/* mirror.c, on a reactor. */

void mirror_submit(struct bdev *bdev, struct bdev_io *io);
void mirror_submit_inside(struct bdev *bdev, struct bdev_io *io);
/* Drops a leg, or returns false if it is the last in sync, which stays. */
bool mirror_drop(struct mirror_leg *leg, int failure);
/* Drops those of the `overdue` legs that the mirror can do without. */
void mirror_drop_overdue(struct mirror *mirror, unsigned overdue);
/* Stops waiting for legs that have been dropped. The argument is the mirror. */
void mirror_abandon_dropped(void *mirror);
/* Sets `touched` for each region with a write in flight here. */
void mirror_touch_active(struct mirror *mirror);
/* These run off the reactors. */
void mirror_requests_init(struct mirror *mirror);
void mirror_requests_free(struct mirror *mirror);

/* ledger.c */

void ledger_init(struct mirror *mirror);
/*
 * Asks the ledger, from a reactor. `done` follows once the region is marked, and all drops so far
 * are recorded.
 */
void ledger_ask(struct ledger_wait *wait);
/* Goes on after a leg has been dropped. It runs on the home. */
void ledger_review(void *mirror);

/*
 * These are for other threads. They wait for the legs, but for none that hangs and can be dropped.
 */
int ledger_commit(struct mirror *mirror);
/* Makes the leg a member that gets writes. With `whole` it is a new one, and all is dirty. */
int ledger_add(struct mirror_leg *leg, bool whole);
/* Stops keeping track of a leg that has been dropped or is absent. */
int ledger_forget(struct mirror *mirror, unsigned index);
/* Calls all legs that get writes in sync. Each has every acknowledged write. */
int ledger_join(struct mirror *mirror);
/* Clears what marks it can, and stops the timers. The mirror has no requests. */
int ledger_close(struct mirror *mirror);
struct raid_super ledger_super(struct mirror *mirror);

/* mirror_life.c, with the control lock. */

/* The waiting legs that `super` calls in sync become its legs. Its bdev is yet to be registered. */
struct mirror *mirror_new(struct raid *raid, const struct raid_super *super, const uint8_t *dirty);
struct mirror_leg *mirror_leg_new(struct mirror *mirror, unsigned index, struct bdev *bdev);
/*
 * Drops the leg, and sees to it that nothing waits for it any more. It returns false as
 * mirror_drop() does.
 */
bool mirror_leg_detach(struct mirror_leg *leg);
bool mirror_leg_is_idle(const struct mirror_leg *leg);
void mirror_leg_free(struct mirror_leg *leg);
void mirror_put(struct mirror *mirror);
