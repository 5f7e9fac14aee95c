#include "bdev/core/device.h"

struct bdev_list bdevs = TAILQ_HEAD_INITIALIZER(bdevs);
