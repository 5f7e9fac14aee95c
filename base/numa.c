#include "base/numa.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NODES_MAX 64

uint64_t numa_nodes_of_cpu(int cpu)
{
    char path[64];

    for (int node = 0; node < NODES_MAX; node++) {
        snprintf(path, sizeof(path), "/sys/devices/system/cpu/cpu%d/node%d", cpu, node);
        if (access(path, F_OK) == 0)
            return BIT(node);
    }
    return 0;
}

uint64_t numa_nodes_of_device(const char *sysfs_path)
{
    static const char attribute[] = "/numa_node";
    char path[PATH_MAX + sizeof(attribute)], line[16];

    if (!realpath(sysfs_path, path))
        return 0;
    for (char *end = strchr(path, '\0'); end && end > path; end = strrchr(path, '/')) {
        memcpy(end, attribute, sizeof(attribute));
        if (read_line(path, line, sizeof(line)) == 0) {
            long node = strtol(line, NULL, 10);

            return node >= 0 && node < NODES_MAX ? BIT(node) : 0;
        }
        *end = '\0';
    }
    return 0;
}
