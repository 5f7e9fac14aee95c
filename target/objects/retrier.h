/*
 * Decides when missing records are tried (restore.h): at the start, when something may have come
 * back, and every second. All of this runs with the control lock, unless noted.
 */
#pragma once

#include "base/error.h"

/*
 * Tries all once, waits a little for those that are slow, and keeps trying. It runs outside a task.
 */
int retrier_start(struct error *error);
/* Waits a few seconds more for disks that are still being opened. */
void retrier_await_openings(void);
/* Stops the retrying, and is called without the lock. Tries that are under way go on. */
void retrier_stop(void);
