/* What the daemon tells systemd, when it runs under it. All of this runs on the main thread. */
#pragma once

#include "base/util.h"

void supervisor_ready(void);
/* Says that the stop ends within `timeout_ns`, whatever storage does. */
void supervisor_stopping(uint64_t timeout_ns);
/*
 * Poses as the main process, so that its exit counts as the dead daemon's. It runs on the sweeper.
 */
void supervisor_take_over(void);

/* Returns how often supervisor_beat() is due, or UINT64_MAX without a watchdog. */
uint64_t supervisor_period_ns(void);
/* Feeds the watchdog, once every reactor has shown that it still turns. */
void supervisor_beat(void);
