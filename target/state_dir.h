/* The folder for what must outlive the daemon. It is for the main thread. */
#pragma once

#include "base/error.h"

/* Creates it if need be, and keeps any other daemon out until it is closed. `path` may be NULL. */
int state_dir_open(const char *path, struct error *error);
void state_dir_close(void);

/*
 * For the state's one writer. If the daemon is killed while this is set, the folder stays locked
 * until it has exited: a write that hangs would otherwise land among the next daemon's.
 */
void state_dir_set_writing(bool writing);
