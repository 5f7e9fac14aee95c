/*
 * The last step of the start, which --wait-for-rpc puts off. All of this runs with the control
 * lock.
 */
#pragma once

#include "target/config.h"

/* How long a call of the configuration file waits for a file that another process has locked. */
extern uint64_t startup_lock_timeout_ns;

/* Takes over `config`, which may be NULL. */
void startup_set_config(struct config *config);
/* Applies the configuration file. Only the first call does anything. */
int startup_finish(struct error *error);
bool startup_is_finished(void);
bool startup_holds_config(void);
bool startup_has_failed(void);
