/*
 * The last steps of a stop, for the daemon and the library. All of this runs without the control
 * lock.
 */
#pragma once

#include <stdbool.h>

/* Ends the threads that look after bdevs by themselves. Those that never started are skipped. */
void stop_background_work(void);
/* Waits for all tasks, and removes every controller and bdev. They keep their saved records. */
void take_down(bool has_vhost);
