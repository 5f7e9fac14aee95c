/* How a method's handler waits for something that another task, or a job, will bring about. */
#pragma once

#include "base/util.h"

/*
 * Gives it up until something has changed, and gives up the task's claims for good. Returns false
 * at the deadline, or at shutdown. It runs with the control lock.
 */
bool rpc_wait_for_change(uint64_t deadline_ns);
/* At shutdown. Makes those waits return false, now and from now on. */
void rpc_end_waits(void);
/* Any thread may call this. */
bool rpc_waits_have_ended(void);
