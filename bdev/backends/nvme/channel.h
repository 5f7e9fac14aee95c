/* The I/O path of bdevs on PCIe drives. It is for bdev/backends/nvme/ only. */
#pragma once

#include "bdev/backends/nvme/drive.h"
#include "bdev/backends/nvme/staging.h"

/* One reactor's use of one drive. */
struct nvme_channel {
    struct poller poller;
    struct nvme_queue *queue;
    struct backlog backlog;
    bool may_pin;
    uint64_t next_ask_ticks;
    uint64_t copies; /* other threads may load it */
    struct staging staging;
} CACHE_ALIGNED;

/*
 * These run with the control lock. `may_pin` needs dma_pinning_begin(). It returns NULL when memory
 * is short.
 */
struct nvme_channel *nvme_channels_start(struct nvme_controller *controller, bool may_pin);
void nvme_channels_stop(struct nvme_channel *channels);

/* It runs on a reactor. */
void nvme_channel_submit(struct bdev *bdev, struct bdev_io *io);
