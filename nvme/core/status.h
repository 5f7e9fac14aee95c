/*
 * How a command ended: 0, a positive status of the drive's, or a negative errno. Any thread may use
 * this.
 */
#pragma once

#include "base/error.h"

#define NVME_STATUS_TEXT_BYTES 80

int nvme_status_errno(int status);
const char *nvme_status_text(int status, char text[NVME_STATUS_TEXT_BYTES]);
/* Returns a negative errno, with a message about `drive` and `command`, unless `status` is 0. */
int nvme_check(int status, const char *drive, const char *command, struct error *error);
