/*
 * Keeps a dead daemon's writes from landing after its successor's. A target may still carry out
 * what it had been sent, and NVMe has no way to ask, only a time after which it will not.
 *
 * So before a daemon sends I/O, it notes the longest such time in a file, which an orderly stop
 * removes. A daemon that finds the file sends no I/O until that time has passed. All of this runs
 * off the reactors.
 */
#pragma once

#include "base/error.h"

/*
 * Reads the file, once the last daemon is known to be dead. Its path is these two and ".nvme-tcp".
 */
void nvme_tcp_fence_start(const char *stem, const char *separator);
/* Removes the file. No write may be in flight or in doubt, and none will be sent. */
void nvme_tcp_fence_stop(void);

/*
 * Notes `settle_ms` in the file, and sets `open_ns` to the clock_ns() at which I/O may begin. Any
 * thread may call it, before I/O on an association.
 */
int nvme_tcp_fence_cover(uint32_t settle_ms, uint64_t *open_ns, struct error *error);
