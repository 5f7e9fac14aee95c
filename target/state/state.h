/*
 * The saved state: the calls that would make the daemon's bdevs, limits and controllers again.
 * All of this does nothing without a folder, and needs the control lock unless it says otherwise.
 */
#pragma once

#include "target/rpc/method.h"

/* Restores what was saved in `folder`, which may be NULL. Returns 1 if there was a state, which
 * takes the place of the configuration file. */
int state_restore(const char *folder, struct error *error);
/* Writes the state, if it has changed. */
int state_commit(struct error *error);
/* rpc_call() for a client: a change is on disk before this returns. */
json_t *state_call(const char *method, json_t *params, struct error *error);
/* Without the control lock. Waits a few seconds for saved disks that are still being opened. */
void state_await_openings(void);
/* Without the control lock. */
void state_stop(void);
