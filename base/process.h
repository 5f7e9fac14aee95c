/* Another process, known across our own restarts, though not across the host's. */
#pragma once

#include <sys/types.h>

#include "base/util.h"

struct process_id {
    pid_t pid;
    uint64_t start_time; /* tells it from a later one with that pid. 0 where /proc hides it */
};

struct process_id process_identify(pid_t pid);
/* Returns true if the process has exited or is a zombie, and false when that is in doubt. */
bool process_has_ended(struct process_id process);
