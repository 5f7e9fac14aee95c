/* The life cycle and the configuration space of a blk controller. */
#include "vhost/blk/blk.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "vhost/transport/transport.h"

/*
 * Hints that keep a driver within our limits; larger requests are served too. With its header
 * and status, a request then fits QEMU's default ring even without an indirect table. FreeBSD
 * refuses a disk whose segments are smaller than its maxphys, which is 1 MiB unless it is tuned.
 */
#define SEGMENTS_HINT 126
#define SEGMENT_BYTES_HINT (2 * MIB)
_Static_assert(SEGMENTS_HINT *SEGMENT_BYTES_HINT <= REQUEST_DATA_BYTES_MAX, "hints fit the limit");

/* No CONFIG_WCE: QEMU does not repeat a guest's choice of cache mode after a reconnect. */
#define COMMON_FEATURES                                                                            \
    (BIT(VIRTIO_BLK_F_SIZE_MAX) | BIT(VIRTIO_BLK_F_SEG_MAX) | BIT(VIRTIO_BLK_F_BLK_SIZE) |         \
     BIT(VIRTIO_BLK_F_TOPOLOGY) | BIT(VIRTIO_BLK_F_MQ))
#define WRITE_FEATURES (BIT(VIRTIO_BLK_F_DISCARD) | BIT(VIRTIO_BLK_F_WRITE_ZEROES))

static void read_config(struct vhost_controller *controller, uint8_t bytes[VHOST_CONFIG_BYTES])
{
    const struct vhost_blk *blk = blk_of(controller);
    uint32_t blocks_per_physical = blk->physical_block_size / blk->block_size;
    struct virtio_blk_config config = {
        .capacity = load_relaxed(&blk->size) / BLK_SECTOR_BYTES,
        .size_max = SEGMENT_BYTES_HINT,
        .seg_max = SEGMENTS_HINT,
        .blk_size = blk->block_size,
        .physical_block_exp = __builtin_ctz(blocks_per_physical),
        .min_io_size = blocks_per_physical,
        .wce = !blk->write_through,
        .num_queues = transport_traits.queues_max,
        .max_discard_sectors = BLK_DISCARD_BYTES_MAX / BLK_SECTOR_BYTES,
        .max_discard_seg = 1,
        .discard_sector_alignment = blk->discard_bytes / BLK_SECTOR_BYTES,
        .max_write_zeroes_sectors = BLK_ZEROES_BYTES_MAX / BLK_SECTOR_BYTES,
        .max_write_zeroes_seg = 1,
        .write_zeroes_may_unmap = 1,
    };

    memcpy(bytes, &config, sizeof(config));
}

static const struct queue_handler *handler(struct vhost_controller *controller, unsigned index)
{
    return &vhost_blk_handler;
}

static void destroy(struct vhost_controller *controller)
{
    struct vhost_blk *blk = blk_of(controller);

    bdev_close(&blk->user);
    free(blk);
}

const struct vhost_device_ops vhost_blk_ops = {"blk", handler, read_config, destroy};

static void on_removed(struct bdev_user *user)
{
    struct vhost_blk *blk = container_of(user, struct vhost_blk, user);

    if (load_relaxed(&blk->controller.session_count))
        log_warning("controller '%s' loses bdev '%s' under a connected VM, whose I/O will fail",
                    blk->controller.name, blk->bdev->name);
    vhost_controller_pause(&blk->controller);
    blk->bdev = NULL;
    vhost_controller_resume(&blk->controller);
    bdev_close(user);
}

static void on_resized(struct bdev_user *user)
{
    struct vhost_blk *blk = container_of(user, struct vhost_blk, user);

    store_relaxed(&blk->size, bdev_size(user->bdev));
    vhost_controller_announce_config(&blk->controller);
}

static void on_replaced(struct bdev_user *user)
{
    store_release(&container_of(user, struct vhost_blk, user)->bdev, user->bdev);
}

int vhost_blk_reattach(struct vhost_blk *blk, struct bdev *bdev, struct error *error)
{
    if (bdev->block_size != blk->block_size || bdev->size < blk->size ||
        (bdev->read_only && !blk->read_only) || uuid_compare(bdev->uuid, blk->controller.disk) != 0)
        return fail(
            error, -ENODEV,
            "bdev '%s' is back, but with another UUID or block size, smaller, or read-only, "
            "so controller '%s' does not serve it",
            bdev->name, blk->controller.name);

    int rc = bdev_open(bdev, &blk->user, error);
    if (rc < 0)
        return rc;
    vhost_controller_pause(&blk->controller);
    blk->bdev = bdev;
    vhost_controller_resume(&blk->controller);
    if (bdev->size > blk->size)
        on_resized(&blk->user);
    return 0;
}

int vhost_blk_create(const struct vhost_blk_options *options, struct bdev *bdev,
                     struct error *error)
{
    struct vhost_blk *blk = must_alloc(sizeof(*blk));
    struct vhost_controller *controller = &blk->controller;
    int rc;

    blk->bdev = bdev;
    blk->read_only = options->read_only || bdev->read_only;
    blk->write_through = options->write_through;
    memcpy(blk->serial, options->serial, sizeof(blk->serial));
    blk->size = bdev_size(bdev);
    blk->block_size = bdev->block_size;
    blk->physical_block_size = bdev->physical_block_size;
    blk->discard_bytes = bdev->discard_bytes;

    snprintf(blk->user_name, sizeof(blk->user_name), "controller '%s'", options->common.name);
    blk->user = (struct bdev_user){.name = blk->user_name,
                                   .claim = blk->read_only ? BDEV_CLAIM_READ : BDEV_CLAIM_EXCLUSIVE,
                                   .removed = on_removed,
                                   .resized = on_resized,
                                   .replaced = on_replaced,
                                   .vms = &controller->vms};

    controller->ops = &vhost_blk_ops;
    controller->numa_nodes = bdev->numa_nodes;
    controller->is_exclusive = !blk->read_only && !bdev->shared;
    uuid_copy(controller->disk, bdev->uuid);
    /* A disk with no flush is write-through, to a guest (virtio 1.2, 5.2.5.1). */
    controller->features = COMMON_FEATURES |
                           (blk->read_only ? BIT(VIRTIO_BLK_F_RO) : WRITE_FEATURES) |
                           (blk->write_through ? 0 : BIT(VIRTIO_BLK_F_FLUSH));
    /* On another host, a local disk's name may well mean other data. A store has one host. */
    if (!bdev->on_volume && (bdev->shared || bdev->on_fabric))
        controller->features |= FEATURE_LOG_ALL;
    controller->tolerated_features =
        WRITE_FEATURES | BIT(VIRTIO_BLK_F_RO) | BIT(VIRTIO_BLK_F_FLUSH);

    if ((rc = vhost_controller_init(controller, &options->common, error)) < 0 ||
        (rc = bdev_open(bdev, &blk->user, error)) < 0 ||
        (rc = vhost_controller_publish(controller, error)) < 0)
        destroy(controller);
    return rc;
}
