/* A back end from one line of text, for programs that have no configuration file. */
#pragma once

#include "bdev/core/bdev.h"

/*
 * Creates a back end, with the control lock. `spec` is null[:SIZE], malloc[:SIZE], uring:PATH,
 * aio:PATH, uring_cmd:PATH or nvme:ADDRESS. The last gives `name` to the drive, and yields its
 * first namespace. `read_only` concerns those with a PATH.
 */
int bdev_create_from_spec(const char *name, const char *spec, bool read_only, struct bdev **bdev,
                          struct error *error);
