/* What sysfs says of a kernel block device. All of this runs off the reactors. */
#pragma once

#include <sys/types.h>

#include "base/util.h"

#define DEVICE_FOLDER_BYTES 48

/* Writes the path of the device's folder in sysfs, and returns `folder`. */
const char *device_folder(dev_t device, char folder[DEVICE_FOLDER_BYTES]);
/*
 * Returns the path of an attribute of the device or, for a partition, of its disk. `path` has room
 * for PATH_MAX bytes.
 */
const char *disk_attribute(const char *folder, const char *name, char *path);
/* Returns an attribute's value, or 0 when there is none. */
unsigned long disk_number(const char *folder, const char *name);
