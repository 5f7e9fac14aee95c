/* The I/O path of the user-space driver's bdevs. For bdev/nvme/ only. */
#pragma once

#include "bdev/nvme/namespace.h"

/* One reactor's use of one drive. */
struct nvme_channel {
    struct poller poller;
    struct nvme_queue *queue;
    struct backlog backlog;
} CACHE_ALIGNED;

struct nvme_bdev {
    struct namespace_bdev disk;
    struct nvme_channel *channels;
    const struct nvme_namespace *ns;
    const struct nvme_drive *drive;
};

static inline struct nvme_bdev *nvme_bdev_of(const struct bdev *bdev)
{
    return container_of(bdev, struct nvme_bdev, disk.bdev);
}

/* With the control lock. */
struct nvme_channel *nvme_channels_start(struct nvme_controller *controller);
void nvme_channels_stop(struct nvme_channel *channels);

/* On a reactor. */
void nvme_channel_submit(struct bdev *bdev, struct bdev_io *io);
