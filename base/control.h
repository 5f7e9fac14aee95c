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
 * 4. Queries claim nothing and never give the lock up, so they see claimed objects between two
 *    steps of a change. At each wait, whatever is listed must be whole enough to be described.
 * 5. A lock that can be held over a device wait, such as a store's or a controller's, is waited for
 *    only inside CONTROL_UNLOCKED(). Its holder may take the control lock again.
 */
#pragma once

#include "base/name.h"

/* These take and release the control lock. It is not recursive, and reactors must not take it. */
void control_lock(void);
void control_unlock(void);
/* Gives the lock up until another holder has come and gone, or until clock_ns() is `deadline`. */
void control_wait_until(uint64_t deadline_ns);
/*
 * A holder that changes something between two calls of control_wait_until() calls this, so that its
 * next wait wakes the other waiters.
 */
void control_note_change(void);

/* All that follows needs the lock. */

struct control_claim {
    const char *kind; /* "bdev" */
    char name[NAME_BYTES];
};

/* One change in progress, such as an RPC call. It belongs to one thread, which owns its memory. */
struct control_task {
    const char *what; /* for messages: a method's name */
    struct control_claim *claims;
    unsigned claim_count;
    uint64_t unlocked_since_ns; /* 0 while it holds the lock */
    const char *awaited;        /* what it has unlocked to wait for: "its storage" */
    /* After a refused claim, this is the `unlocked_since_ns` of the task that had the claim. */
    uint64_t owner_unlocked_since_ns;
    /* From the moment that it begins to take a bdev away, until that is on record. Otherwise 0. */
    uint64_t removing_since_ns;
    LIST_ENTRY(control_task) link;
};

extern LIST_HEAD(control_task_list, control_task) control_tasks;
/* The task that the calling thread is running, or NULL. */
extern __thread struct control_task *control_task;

/* Makes `task` the calling thread's task. Tasks do not nest. `what` must outlive it. */
void control_task_begin(struct control_task *task, const char *what);
/* Ends the calling thread's task, and drops its claims. */
void control_task_end(void);

/*
 * Claims an object for the calling thread's task. It returns -EBUSY, with the reason "busy", if
 * another task has the claim. Outside a task it does nothing. `kind` must be a string literal.
 */
int control_claim(const char *kind, const char *name, struct error *error);
/*
 * Adds a claim without looking for a conflict. It is for an object that no other task can have
 * claimed, because of the claims that the caller already has.
 */
void control_keep(const char *kind, const char *name);
/* Returns whether any task has this claim, the caller's included. */
bool control_is_claimed(const char *kind, const char *name);
/* Drops the task's claims early. It must keep no pointer to what it had claimed. */
void control_drop_claims(void);

/*
 * Gives the lock up until the end of the enclosing block, if rule 3 allows it, and otherwise does
 * nothing. So any thread may use it, and it may be nested. `awaited` names the wait in messages.
 */
#define CONTROL_UNLOCKED(awaited)                                                                  \
    __attribute__((cleanup(control_relock), unused)) const bool unlocked_ =                        \
        control_unlock_for_wait(awaited)
/* These two are the halves of CONTROL_UNLOCKED(), and are not called directly. */
bool control_unlock_for_wait(const char *awaited);
void control_relock(const bool *was_unlocked);
/* Gives the lock up until another holder has cleared `*flag`. The task must have a claim. */
void control_await_clear(const bool *flag, const char *awaited);
