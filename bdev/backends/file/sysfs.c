#include "bdev/backends/file/sysfs.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/sysmacros.h>
#include <unistd.h>

const char *device_folder(dev_t device, char folder[DEVICE_FOLDER_BYTES])
{
    snprintf(folder, DEVICE_FOLDER_BYTES, "/sys/dev/block/%u:%u", major(device), minor(device));
    return folder;
}

const char *disk_attribute(const char *folder, const char *name, char *path)
{
    snprintf(path, PATH_MAX, "%s/partition", folder);

    bool is_partition = access(path, F_OK) == 0;
    snprintf(path, PATH_MAX, "%s/%s%s", folder, is_partition ? "../" : "", name);
    return path;
}

unsigned long disk_number(const char *folder, const char *name)
{
    char path[PATH_MAX], line[32];

    if (read_line(disk_attribute(folder, name, path), line, sizeof(line)) < 0)
        return 0;
    return strtoul(line, NULL, 10);
}
