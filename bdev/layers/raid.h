/*
 * RAID 0, a stripe, and RAID 1, a mirror. docs/raid.md has the format and the rules.
 *
 * An array has slots, each with the name of a bdev. The bdev that fills a slot is a leg. An array
 * exists from raid_create() to raid_delete(), and has a bdev of its own only while it is online. It
 * takes its legs as they appear, and starts as soon as that is safe.
 *
 * Every function here needs the control lock. One that changes an array needs raid_claim(), and may
 * give the lock up while it waits for storage.
 */
#pragma once

#include "bdev/jobs/job.h"

#define RAIDS_MAX 256
#define RAID_LEGS_MAX 32
#define MIRROR_LEGS_MAX 4
#define RAID_TIMEOUT_MS_DEFAULT (BDEV_HUNG_S * 1000)

enum raid_level {
    RAID_STRIPE,
    RAID_MIRROR,
};

struct raid_settings {
    enum raid_level level;
    uint32_t strip_bytes; /* of a stripe */
    bool superblock;      /* always, for a mirror */
    uint32_t timeout_ms;  /* after which a mirror gives up on a leg that does not answer */
    uuid_t uuid;          /* of its bdev; null for one that follows from the name */
    /* Null, or what the superblocks must say. With an id, the array is never made anew. */
    uuid_t id, lineage;
    /* 0, except in tests that need small arrays. */
    uint32_t data_offset, region_bytes;
};

struct raid_slot {
    char name[NAME_BYTES]; /* empty if the slot is */
    struct raid_leg *leg;
    char trouble[256]; /* why the leg was lost or is not in use, or empty */
};

struct raid {
    char name[NAME_BYTES];
    struct raid_settings settings;
    struct raid_slot slots[RAID_LEGS_MAX];
    unsigned leg_count; /* how many it should have */
    struct bdev *bdev;  /* NULL unless it is online */
    bool was_online;
    struct error why; /* it is not online */
    struct job *job;  /* the rebuild or resync that runs, or NULL */

    /* For bdev/layers/raid/. */
    bool overwrites, paused, has_news, has_been_told;
    uint64_t waiting_since_ns;
    TAILQ_ENTRY(raid) link;
};

extern TAILQ_HEAD(raid_list, raid) raids;
extern const struct bdev_ops raid_stripe_ops, raid_mirror_ops;
/* The limit of rebuilds that start from now on, in bytes a second, or 0. */
extern uint64_t raid_rebuild_rate;

/*
 * Optional. Keeps the generation at which the daemon stopped a mirror, somewhere other than on its
 * legs. While that note is there the mirror has not run, so a leg of that generation is current.
 */
extern struct raid_witness {
    uint64_t (*recall)(const uuid_t id); /* 0 if there is no note */
    /* 0 removes the note. Returns 0 once the change is durable, or a negative errno. */
    int (*note)(const uuid_t id, uint64_t generation);
} raid_witness;

/*
 * Makes an array of these bdevs, or assembles the one that their superblocks describe. It succeeds
 * also if the array cannot start yet. With `overwrite` it makes a new one, whatever they hold.
 */
int raid_create(const char *name, const struct raid_settings *settings, const char *const *names,
                unsigned count, bool overwrite, struct raid **created, struct error *error);
/* Deletes an array, and with `erase` its superblocks too. It does not wait for a hung leg. */
int raid_delete(struct raid *raid, bool erase, bool force, struct error *error);

/*
 * Finds an array by name, and claims nothing. If there is none it returns NULL, and fills `error`
 * unless that is NULL.
 */
struct raid *raid_find(const char *name, struct error *error);
/* Returns the array that has a slot with this name, or NULL. `slot` may be NULL. */
struct raid *raid_with_slot(const char *bdev_name, unsigned *slot);
struct raid *raid_of(const struct bdev *bdev);
/* Claims the array, and the stacks of its legs. */
int raid_claim(struct raid *raid, struct error *error);

/* What the operator may decide, where an array cannot. */
struct raid_decision {
    const struct bdev *from; /* start from this leg, whatever the absent or other ones may hold */
    bool adopt;              /* believe superblocks that lack this host's seal */
};

/* Starts an array that is not online, or resumes a rebuild that was cancelled or has failed. */
int raid_start(struct raid *raid, struct raid_decision decision, struct error *error);
/* Adds a leg to a mirror, and starts to rebuild it. `overwrite` allows a bdev that holds data. */
int raid_add_leg(struct raid *raid, struct bdev *bdev, bool overwrite, struct error *error);
/* Empties a slot of a mirror that is online. It refuses the last leg that is in sync. */
int raid_remove_leg(struct raid *raid, unsigned slot, struct error *error);

/*
 * Reactors cannot take the control lock, so a monitor thread asks this periodically, and then calls
 * raid_maintain(). That drops failed legs, adds those that have appeared, and starts what can
 * start.
 */
bool raid_needs_maintenance(const struct raid *raid);
void raid_maintain(struct raid *raid);
/* Closes former legs whose last request has ended. It needs no claim. */
void raids_reap(void);

struct raid_leg_info {
    const struct bdev *bdev; /* NULL unless the array has it open */
    /* "in_sync", "rebuilding", "failed", "left_out", "waiting", "missing" or "empty" */
    const char *state;
    uint64_t data_offset, data_bytes;
};

struct raid_leg_info raid_leg_info(const struct raid *raid, unsigned slot);
/*
 * Returns whether it has legs to bring in sync, but the job for that was cancelled or has failed.
 */
bool raid_is_paused(const struct raid *raid);
/* Returns how much of a mirror that is online would have to be compared after a crash now. */
uint64_t raid_dirty_bytes(const struct raid *raid);
