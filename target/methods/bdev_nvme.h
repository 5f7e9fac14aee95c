/* What the files of methods for the user-space NVMe driver share. With the control lock. */
#pragma once

#include "bdev/backends/nvme.h"
#include "target/rpc/method.h"

/* `names` may be NULL. */
bool parse_quirks(json_t *names, unsigned *quirks, struct error *error);
json_t *quirks_to_json(unsigned quirks);

/* Each of these may be NULL. The record's identity is to be cleared, also after a failure. */
bool parse_drive_record(const char *serial, json_t *saved, struct nvme_drive_record *record,
                        struct error *error);
/* The parameters of bdev_nvme_attach_controller. */
json_t *drive_params(const struct nvme_drive *drive);
