/*
 * Keeps a dead daemon's writes from landing after its successor's. A target may still carry out
 * what it had been sent, and NVMe has no way to ask, only a time after which it will not.
 *
 * So before a daemon sends I/O, it notes the longest such time in a file, which an orderly stop
 * removes. A daemon that finds the file sends no I/O until that time has passed. Off the reactors.
 */
#pragma once

#include "base/error.h"

/* Once the last daemon is known to be dead. The file's path is these two and ".nvme-tcp". */
void nvme_tcp_fence_start(const char *stem, const char *separator);
/* No write is in flight or in doubt, and none will be sent. */
void nvme_tcp_fence_stop(void);

/* Any thread, before I/O on an association. `open_ns` gets the clock_ns() at which that may begin.
 */
int nvme_tcp_fence_cover(uint32_t settle_ms, uint64_t *open_ns, struct error *error);
