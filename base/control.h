/*
 * The control lock, and the claims that let its holder give it up while a device is slow.
 *
 * Whoever creates, changes, lists or deletes bdevs or controllers holds the lock. Reactors and
 * vhost-user message handling never take it. Code that changes things runs as a task, in blocking
 * style. What keeps that safe:
 *
 * 1. A task claims what it will change or keep a pointer to, by kind and name, before it does. A
 *    stack of bdevs is claimed as a whole, by the name of its lowest (bdev_claim()). A controller
 *    is claimed with the stacks of all its disks. A name that is to be taken is claimed too.
 * 2. A claim is refused, never waited for, so claims cannot deadlock. The task then fails, having
 *    changed nothing, and may be run again. Claims last until the task ends.
 * 3. The lock is given up only inside CONTROL_UNLOCKED(), and only by a task that has a claim.
 * There it touches nothing that the lock guards. Afterwards only what it has claimed is as it was.
 * 4. Queries claim nothing and never step away, so they see claimed objects between two steps of a
 *    change. At each wait, whatever is listed must be whole enough to be described.
 * 5. A lock that can be held over a device wait, such as a store's or a controller's, is waited for
 *    only inside CONTROL_UNLOCKED(). Its holder may take the control lock again.
 */
#pragma once

#include "base/name.h"

void control_lock(void);
void control_unlock(void);
/* Gives the lock up until another holder has come and gone, or until clock_ns() is `deadline`. */
void control_wait_until(uint64_t deadline_ns);
/* For a holder that changes something between two such waits. Its next one wakes the others. */
void control_note_change(void);

/* All that follows needs the lock. */

struct control_claim {
    const char *kind; /* "bdev" */
    char name[NAME_BYTES];
};

struct control_task {
    const char *what; /* for messages: a method's name */
    struct control_claim *claims;
    unsigned claim_count;
    uint64_t unlocked_since_ns; /* 0 unless it is away */
    const char *awaited;        /* while it is away: "its storage" */
    /* The last refusal of a claim, if any: since when that claim's owner had been away, or 0. */
    uint64_t owner_unlocked_since_ns;
    LIST_ENTRY(control_task) link;
};

extern LIST_HEAD(control_task_list, control_task) control_tasks;
/* This thread's, or NULL. */
extern __thread struct control_task *control_task;

void control_task_begin(struct control_task *task, const char *what);
void control_task_end(void);

/* -EBUSY, with the reason "busy", if another task has it. Outside a task it does nothing. */
int control_claim(const char *kind, const char *name, struct error *error);
/* Keeps new claims off something that the caller's claims already keep from being claimed. */
void control_keep(const char *kind, const char *name);
bool control_is_claimed(const char *kind, const char *name);
/* The task must hold no pointer to what it had claimed. */
void control_drop_claims(void);

/* Any thread. Gives the lock up to the end of the block, if rule 3 allows it. It may be nested. */
#define CONTROL_UNLOCKED(awaited)                                                                  \
    __attribute__((cleanup(control_relock), unused)) const bool unlocked_ =                        \
        control_unlock_for_wait(awaited)
bool control_unlock_for_wait(const char *awaited);
void control_relock(const bool *was_unlocked);
/* For a task with a claim. Steps away until another holder of the lock has cleared the flag. */
void control_await_clear(const bool *flag, const char *awaited);
