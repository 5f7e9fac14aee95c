/* What the daemon tells systemd, when it runs under it. From the main thread. */
#pragma once

#include "base/util.h"

void supervisor_ready(void);
/* The stop ends within `timeout_ns`, whatever storage does. */
void supervisor_stopping(uint64_t timeout_ns);
/* From the sweeper. Poses as the main process, so that its exit counts as the dead daemon's. */
void supervisor_take_over(void);

/* How often supervisor_beat() is due. UINT64_MAX without a watchdog. */
uint64_t supervisor_period_ns(void);
/* Feeds the watchdog, once every reactor has shown that it still turns. */
void supervisor_beat(void);
