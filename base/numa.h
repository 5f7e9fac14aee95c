/* Finds NUMA nodes, as masks with a bit for each node; 0 means unknown. Not for reactors. */
#pragma once

#include "base/util.h"

uint64_t numa_nodes_of_cpu(int cpu);
/* Returns the node of a device's folder in sysfs, or of the nearest one above that names one. */
uint64_t numa_nodes_of_device(const char *sysfs_path);
