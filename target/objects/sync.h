/*
 * Brings the records into line with the objects that a task has changed, and with no others, so
 * that its cost does not grow with the host. All of this runs in a task, with the control lock.
 */
#pragma once

#include "target/objects/record.h"

/*
 * Notes that the task may have changed this subject. That goes without saying for bdevs that it has
 * claimed, added or removed.
 */
void objects_touch(enum subject_type type, const char *name);
/* Claims a controller, which need not exist, with the stacks of its disks, and touches it. */
int objects_claim_controller(const char *name, struct error *error);

/*
 * Describes all that was touched. An object that has gone loses its record, unless it has
 * `vanished`, which nobody asked for: then it is missing.
 */
void objects_sync(bool vanished);
/* Frees a record, in the state too. */
void objects_drop(struct record *record);

/*
 * Returns whether a task has just taken objects away that the records still show. Queries may call
 * it too.
 */
bool objects_are_going(void);

/* Lends the task's changes so far, or NULL: a list of {kind, before?, after?}, with specs. */
json_t *objects_changes(void);
/* Makes the changes so far final, so that a failure does not take them back. */
void objects_keep_changes(void);
