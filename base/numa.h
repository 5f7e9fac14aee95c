/* NUMA nodes, as masks with a bit for each. 0 means "unknown". Off the reactors. */
#pragma once

#include "base/util.h"

uint64_t numa_nodes_of_cpu(int cpu);
/* Of a device's folder in sysfs, or of the nearest one above it that names a node. */
uint64_t numa_nodes_of_device(const char *sysfs_path);
