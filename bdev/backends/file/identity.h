/*
 * What a kernel block device is, whatever its name is after this boot. All of this runs off the
 * reactors.
 */
#pragma once

#include "base/error.h"

#define IDENTITY_BYTES 1024
#define DEVICE_PATH_BYTES 288

/*
 * Fills in the WWID, serial and namespace id of the block device that has this folder in sysfs, as
 * far as it has them, and the place of a partition. It returns false when it has none.
 */
bool identity_of_folder(const char *folder, char identity[IDENTITY_BYTES]);
/*
 * Returns whether it is the device that `identity` was taken from. The two texts need not be equal.
 */
bool identity_matches(const char *folder, const char *identity);
/* Finds the one device that matches. */
int identity_find(const char *identity, char path[DEVICE_PATH_BYTES], struct error *error);
