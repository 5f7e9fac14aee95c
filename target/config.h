/* Configuration files, in SPDK's format: a list of RPC calls for each subsystem. */
#pragma once

#include "base/error.h"

struct config;

/* Reads a file and checks its shape. Every error names the file and the line. */
struct config *config_read(const char *path, struct error *error);
/* The calls whose method starts with `prefix`, a literal, will not be made. */
void config_leave_out(struct config *config, const char *prefix);
/*
 * Makes the calls in order, and stops at the first that fails, unless a flag says to go on. It runs
 * in a task.
 */
int config_apply(struct config *config, struct error *error);
/* Frees it, and accepts NULL. */
void config_free(struct config *config);
