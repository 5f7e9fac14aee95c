/* The folder for what must outlive the daemon. For the main thread. */
#pragma once

#include "base/error.h"

/* Creates it if need be, and keeps any other daemon out until it is closed. `path` may be NULL. */
int state_dir_open(const char *path, struct error *error);
void state_dir_close(void);
