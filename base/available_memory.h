/* How much more memory the process can take without swapping or being killed. */
#pragma once

#include <stdint.h>

/*
 * Returns the least that the host, each cgroup and the process's own limits leave, or UINT64_MAX.
 */
uint64_t available_memory_bytes(void);
/* Does the same for the host and the cgroups alone, with /proc and /sys under `root`. */
uint64_t available_memory_under(const char *root);
