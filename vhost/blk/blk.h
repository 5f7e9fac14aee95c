/* The vhost-user-blk controller: one bdev as one disk. */
#pragma once

#include <linux/virtio_blk.h>

#include "bdev/core/bdev.h"
#include "vhost/session/controller.h"

#define BLK_SECTOR_BYTES 512 /* virtio's unit, whatever the block size */
#define BLK_DISCARD_BYTES_MAX GIB
#define BLK_ZEROES_BYTES_MAX (64 * MIB)

struct vhost_blk_options {
    struct vhost_controller_options common;
    bool read_only;
    bool write_through;
    char serial[VIRTIO_BLK_ID_BYTES]; /* padded with zeros */
};

struct vhost_blk {
    /* Requests read these. They change only while the controller is paused. */
    struct bdev *bdev; /* NULL once it has been removed. A move replaces it atomically */
    bool read_only;    /* by the option, or because the bdev is */
    bool write_through;
    char serial[VIRTIO_BLK_ID_BYTES];

    /* As last known, since a guest keeps its disk when the bdev goes. */
    uint64_t size;
    uint32_t block_size, physical_block_size, discard_bytes;

    struct vhost_controller controller;
    struct bdev_user user;
    char user_name[NAME_BYTES + 16];
};

extern const struct vhost_device_ops vhost_blk_ops;
extern const struct queue_handler vhost_blk_handler;

/* Creates and publishes a controller that serves `bdev`. These two need the control lock. */
int vhost_blk_create(const struct vhost_blk_options *options, struct bdev *bdev,
                     struct error *error);
/* Gives a controller that has lost its bdev the same disk back. It refuses any other. */
int vhost_blk_reattach(struct vhost_blk *blk, struct bdev *bdev, struct error *error);

static inline struct vhost_blk *blk_of(const struct vhost_controller *controller)
{
    return container_of(controller, struct vhost_blk, controller);
}
