/* Memory logs without files, in place of bdev/lvol/memory_log.c. */
#pragma once

#include "tests/lvol/simulator/drive.h"

extern bool has_memory_logs;
extern uint64_t memory_logs_found; /* in all runs */

/* Starts a life, with none. */
void memory_logs_start(bool enabled);
/* What the store does to them between these two did not happen, since its process was dead. */
void memory_logs_crash(void);
void memory_logs_restart(enum crash crash);
bool memory_logs_are_in_doubt(void);
