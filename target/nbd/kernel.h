/*
 * Shows a bdev as /dev/nbdN, with the kernel's NBD client. That needs the nbd module and
 * CAP_SYS_ADMIN. These functions need the control lock and a claim on the bdev's stack.
 */
#pragma once

#include "target/nbd/export.h"

/* With NULL for `path`, takes the first device that is free. Deleting the export frees it. */
int nbd_device_start(struct bdev *bdev, const char *path, struct nbd_export **created,
                     struct error *error);
/* Writes what the kernel has cached, and then deletes the export. */
void nbd_device_stop(struct nbd_export *export);
/* Returns the device's path, or NULL for an export of another kind. It needs no claim. */
const char *nbd_device_path(const struct nbd_export *export);
