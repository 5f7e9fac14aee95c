/*
 * A block device that has gone, as when a fabric gives up, is another device when it comes back.
 * Its bdev then vanishes, and the records of it and of all that was on it are opened again. All of
 * this runs with the control lock, outside a task.
 */
#pragma once

#include "base/util.h"

/* Gives the lock up. A removal that waits for longer than `stall_ns` goes on alone. */
void reconnect_devices(uint64_t stall_ns);
