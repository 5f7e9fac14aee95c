/* The I/O path of bdevs on NVMe/TCP. It is for bdev/backends/nvme/ only. */
#pragma once

#include "bdev/backends/nvme/drive.h"

/* These run off the reactors. There is one channel for each reactor. */
struct nvme_tcp_channel *nvme_tcp_channels_start(struct nvme_tcp_controller *controller);
void nvme_tcp_channels_stop(struct nvme_tcp_channel *channels);

/* It runs on a reactor. */
void nvme_tcp_channel_submit(struct bdev *bdev, struct bdev_io *io);
nvme_tcp_done_fn nvme_tcp_channel_done;
