/* What sysfs says of a kernel block device. Off the reactors. */
#pragma once

#include <sys/types.h>

#include "base/util.h"

#define DEVICE_FOLDER_BYTES 48

/* Returns `folder`. */
const char *device_folder(dev_t device, char folder[DEVICE_FOLDER_BYTES]);
/* The path of an attribute of the device or, for a partition, of its disk. Has PATH_MAX bytes. */
const char *disk_attribute(const char *folder, const char *name, char *path);
/* Its value, or 0 when there is none. */
unsigned long disk_number(const char *folder, const char *name);
