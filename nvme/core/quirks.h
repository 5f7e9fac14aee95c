/* The known faults of models of drive. Any thread may use this. */
#pragma once

#include "base/util.h"

enum nvme_quirk {
    NVME_QUIRK_NO_WRITE_ZEROES = 1 << 0,
    NVME_QUIRK_NO_SGL = 1 << 1,
    NVME_QUIRK_WAIT_AFTER_DISABLE = 1 << 2, /* before its status may be read */
    NVME_QUIRK_WAIT_AFTER_FUNCTION_RESET = 1 << 3,
    NVME_QUIRK_NO_DESCRIPTORS = 1 << 4,     /* it must not be asked for that page of Identify */
    NVME_QUIRK_SHARED_IDENTIFIERS = 1 << 5, /* other namespaces have the same */
};

#define NVME_QUIRKS 6

/* By the number of the bit. Saved state holds these. */
extern const char *const nvme_quirk_names[NVME_QUIRKS];

/* Returns the quirks of the model that has these PCI ids. */
unsigned nvme_quirks_of(uint16_t vendor_id, uint16_t device_id);
