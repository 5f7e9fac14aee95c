/*
 * Runs a task (base/control.h) on a thread of its own. A wait for a device cannot be called off,
 * but whoever wanted the result can stop waiting. All of this runs with the control lock, outside a
 * task.
 */
#pragma once

#include "base/control.h"

#define TASKS_MAX 1024
#define CALL_TIMEOUT_S_DEFAULT 20

/* How long one wait for a device may last, before the caller is told. Set before any thread. */
extern uint64_t call_timeout_ns;

/*
 * `function` runs with the control lock. Returns 0 once it has ended, or -ETIMEDOUT, with what it
 * waits for, when one of its waits has lasted `stall_ns`: it then goes on, and `argument` must
 * outlive it. With any other error it was not started.
 */
int task_run(const char *what, void (*function)(void *), void *argument, uint64_t stall_ns,
             struct error *error);
/* Waits, with no deadline, until no task of any thread is left. */
void tasks_await_all(void);
