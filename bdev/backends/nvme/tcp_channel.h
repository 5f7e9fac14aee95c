/* The I/O path of bdevs on NVMe/TCP. For bdev/backends/nvme/ only. */
#pragma once

#include "bdev/backends/nvme/drive.h"

/* Off the reactors. There is one channel for each reactor. */
struct nvme_tcp_channel *nvme_tcp_channels_start(struct nvme_tcp_controller *controller);
void nvme_tcp_channels_stop(struct nvme_tcp_channel *channels);

/* On a reactor. */
void nvme_tcp_channel_submit(struct bdev *bdev, struct bdev_io *io);
nvme_tcp_done_fn nvme_tcp_channel_done;
