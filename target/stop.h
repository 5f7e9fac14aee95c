/*
 * The signals that stop the daemon, and the deadline of that stop. All of this runs on the main
 * thread.
 */
#pragma once

#include "base/error.h"

/* Blocks those signals. It comes before there are threads, which inherit the mask. */
void stop_block_signals(void);
/* From now on, the process ends at most `timeout_ns` after such a signal, whatever it waits for. */
int stop_watch(uint64_t timeout_ns, struct error *error);
/* Feeds the supervisor's watchdog until a signal comes, and returns its number. */
int stop_await_signal(void);
/* Starts the deadline, if no signal has. */
void stop_begin(void);
