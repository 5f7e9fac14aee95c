/*
 * Opens missing records. Each try is a task on a thread of its own, and one that stalls is left
 * behind, so a hung device holds up only what depends on it. All of this runs with the control
 * lock.
 */
#pragma once

#include "target/objects/record.h"

/* A try is left behind when it waits for this long. That halves with each, so that they sum up. */
#define RESTORE_STALL_NS (250 * NS_PER_MS)

/* What the tries share with the thread that starts them (retrier.h). */
extern struct restoring {
    bool is_due; /* another round may open something */
    unsigned tries_under_way;
    uint64_t locks_deadline_ns; /* until then, a try waits for a file that is locked */
} restoring;

/* Makes one round of tries, outside a task, and returns whether any has worked. */
bool restore_pass(void);

/* Asks for another round, because something may have come back or gone. */
void restore_soon(void);
/*
 * Gives the volumes of a store that it has opened their limits. It runs in a client's task, after a
 * sync.
 */
void restore_after_change(void);

/* Returns whether a missing record has this very spec. */
bool missing_has_spec(const json_t *spec);

/* Keeps what a call of the configuration file will need from being probed or taken before it. */
void objects_foresee(const char *method, json_t *params);
