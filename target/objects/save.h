/*
 * Keeps the records in the state folder. With the control lock, which is given up for each write:
 * the caller must be a task. One task writes at a time, and takes along the changes of all that
 * wait for it. Without a folder, nothing is written and nothing fails.
 */
#pragma once

#include "target/objects/record.h"

/* Adds the saved records, as missing ones. Returns 1 if there was a state. `folder` may be NULL. */
int state_load(const char *folder, struct error *error);
/* Whenever `condition` holds, changes are noted, and nothing is written. */
void state_suspend_while(bool (*condition)(void));
/* Notes that a record has been added or changed, or is about to be freed. */
void state_note(const struct record *record, bool gone);
/*
 * This is called ahead of a change. It refuses unless all so far is saved and there is room for
 * more.
 */
int state_prepare(struct error *error);
/* Returns when all that was noted is durable. */
int state_save(struct error *error);
/*
 * The first returns a mark for all that has been noted so far, and the second whether the file has
 * all that.
 */
uint64_t state_mark(void);
bool state_has_reached(uint64_t mark);
/* Folds the changes into the file's first list, and drops all records. */
void state_close(void);

const char *state_folder(void);
/* Returns whether the file lacks something that was noted. */
bool state_is_behind(void);
/* Returns why the last write or reservation failed, or NULL if it did not. */
const struct error *state_failure(void);
