/* How long a controller may take over a command. */
#pragma once

#include "base/util.h"

#define NVME_TIMEOUT_MS_DEFAULT 30000
#define NVME_ADMIN_TIMEOUT_MS_DEFAULT 60000

/* For all controllers. Any thread may store a field at any time. */
extern struct nvme_timeouts {
    uint32_t io_ms, admin_ms;
    bool skip_abort;
} nvme_timeouts;
