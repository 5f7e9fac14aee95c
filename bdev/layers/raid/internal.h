/*
 * What the files of bdev/layers/raid/ share. All of this runs with the control lock, unless a
 * function says otherwise.
 */
#pragma once

#include "bdev/layers/raid/format.h"

struct mirror;

/* A bdev that an array has open. It outlives its slot until its last request has ended. */
struct raid_leg {
    struct bdev_user user;
    char title[NAME_BYTES + 16];
    struct raid *raid; /* NULL once it has left its slot */
    enum {
        LEG_WAITING,  /* the array has not started */
        LEG_ACTIVE,   /* a child of the array's bdev */
        LEG_FAILED,   /* it stays open, so that nobody changes it before it is added again */
        LEG_LEFT_OUT, /* likewise, but it was never active */
    } state;
    bool closing;
    struct raid_label label;
    struct label_read *read;     /* of the label, while the bdev has not answered it */
    struct mirror_leg *mirrored; /* once it has been active in a mirror */
    LIST_ENTRY(raid_leg) link;   /* among those without a slot */
};

/* Says why the array is not online, where that may pass or the operator can decide. */
#define wait_for(raid, reason, ...)                                                                \
    fail_for(&(raid)->why, -EAGAIN, reason, "bdev", (raid)->name, __VA_ARGS__)

/* legs.c */

/* Opens the bdev into the slot, and reads its label, for no longer than the array's time-out. */
int leg_open(struct raid *raid, unsigned slot, struct bdev *bdev, struct error *error);
/* Takes a leg that is not active out of its slot, which keeps its name. It does not wait. */
void leg_release(struct raid *raid, unsigned slot);
/* Returns whether all its requests have ended. */
bool leg_is_idle(const struct raid_leg *leg);
void leg_leave_out(struct raid *raid, unsigned slot, const char *why);
/*
 * Makes an active leg a failed one, unless it is a mirror's last in sync. Returns whether it did.
 */
bool leg_retire(struct raid *raid, unsigned slot, const char *why);

/* assemble.c */

/* Opens the legs that have appeared. Returns the first refusal, having tried all. */
int raid_gather(struct raid *raid, struct error *error);
/* Fills raid->why on failure, whose code is -EAGAIN if the array is merely waiting. */
int raid_assemble(struct raid *raid, struct raid_decision decision);
/* Returns whether it has waited for its legs long enough to start on the word of the witness. */
bool raid_wait_has_expired(const struct raid *raid);
/* Removes its bdev, and releases its legs. Returns a mirror's generation if it stopped cleanly. */
uint64_t raid_stop(struct raid *raid);

/* verdict.c */

/*
 * Returns NULL if the leg's superblock is believed and of this array, and otherwise why it is not.
 */
const char *leg_objection(const struct raid *raid, const struct raid_leg *leg, bool adopt);
/* Returns whether the leg of `other` may hold writes that the history of `head` lacks. */
bool raid_has_diverged(const struct raid_super *head, const struct raid_super *other);
/* Returns whether the leg of `other` is one of the members of `head`, and no older copy of one. */
bool raid_is_member(const struct raid_super *head, const struct raid_super *other);
/* Refuses a bdev that seems to hold anything. */
int leg_check_blank(const struct raid_leg *leg, struct error *error);

/* stripe.c */

/* Returns a bdev that is ready to be registered. */
struct bdev *stripe_new(struct raid *raid, const struct raid_super *super);

/* rebuild.c */

/* Checks that a bdev could be a leg of a mirror that is online. */
int raid_check_fit(const struct raid *raid, const struct bdev *bdev, struct error *error);
/* Makes a waiting leg of a mirror that is online active. Unless `whole`, it is a member. */
int raid_enlist(struct raid *raid, unsigned slot, bool whole, struct error *error);
/* Decides what becomes of a waiting leg of a mirror that is online. */
void raid_welcome(struct raid *raid, unsigned slot, bool adopt);
bool raid_has_work(const struct raid *raid);
/* Starts the job that brings the legs in sync, if there is anything for it to do. */
int raid_start_job(struct raid *raid, struct error *error);
void raid_stop_job(struct raid *raid, const char *why);

/* The start of the struct of an array's bdev. */
struct raid_bdev {
    struct bdev bdev;
    struct raid *raid;
    uint64_t data_offset, data_bytes;
};
