/*
 * Tells a disk image in a container, or a packed one, from a raw disk. All of this runs off the
 * reactors.
 */
#pragma once

#include "bdev/backends/file/backing.h"

/* Refuses a file that looks like one, with the reason "container". It waits for the storage. */
int container_refuse(const struct backing *backing, struct error *error);
