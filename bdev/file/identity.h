/* What a kernel block device is, whatever its name is after this boot. Off the reactors. */
#pragma once

#include <sys/types.h>

#include "base/error.h"

#define IDENTITY_BYTES 512
#define DEVICE_PATH_BYTES 288

/* Its WWID or serial, with the place of a partition. Returns false when it has none. */
bool identity_of_device(dev_t device, char identity[IDENTITY_BYTES]);
/* The same, for a folder of sysfs. */
bool identity_of_folder(const char *folder, char identity[IDENTITY_BYTES]);
/* Finds the one device that has it. */
int identity_find(const char *identity, char path[DEVICE_PATH_BYTES], struct error *error);
