#include "nvme/core/timeouts.h"

struct nvme_timeouts nvme_timeouts = {NVME_TIMEOUT_MS_DEFAULT, NVME_ADMIN_TIMEOUT_MS_DEFAULT};
