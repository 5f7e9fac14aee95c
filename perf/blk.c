#include "perf/blk.h"

#include <inttypes.h>

/* The fields that every version of the device has. */
#define CONFIG_BYTES offsetof(struct virtio_blk_config, max_discard_sectors)

int blk_probe(struct frontend *frontend, const struct options *options,
              struct disk_geometry *geometry, uint64_t *features, struct error *error)
{
    struct virtio_blk_config config = {0};
    uint64_t taken =
        frontend->offered_features & (BIT(VIRTIO_BLK_F_RO) | BIT(VIRTIO_BLK_F_BLK_SIZE) |
                                      BIT(VIRTIO_BLK_F_FLUSH) | BIT(VIRTIO_BLK_F_MQ));

    int rc = frontend_get_config(frontend, &config, CONFIG_BYTES, error);
    if (rc < 0)
        return rc;
    if (options->flush_percent > 0 && !(taken & BIT(VIRTIO_BLK_F_FLUSH)))
        return fail(error, -ENOTSUP, "the disk offers no flush, which --flush-percent needs");
    uint64_t queues = taken & BIT(VIRTIO_BLK_F_MQ) ? frontend->max_queues : 1;
    if (options->queues > queues)
        return fail(error, -ENOTSUP, "--queues is %" PRIu64 ", and the target offers %" PRIu64,
                    options->queues, queues);
    *geometry = (struct disk_geometry){
        .size_bytes = config.capacity * SECTOR_BYTES,
        .sector_bytes =
            taken & BIT(VIRTIO_BLK_F_BLK_SIZE) && config.blk_size ? config.blk_size : SECTOR_BYTES,
        .read_only = taken & BIT(VIRTIO_BLK_F_RO),
    };
    *features |= taken;
    return 0;
}

int blk_explain_status(uint8_t status, const struct io *io, struct error *error)
{
    const char *meaning = "not a virtio-blk status";

    if (status == VIRTIO_BLK_S_IOERR)
        meaning = "IOERR";
    else if (status == VIRTIO_BLK_S_UNSUPP)
        meaning = "UNSUPP";
    else if (status == BLK_STATUS_UNSET)
        meaning = "never written: completed early, or twice";
    return fail(error, -EIO, "a %s at offset %" PRIu64 " failed with status %u (%s)",
                io_kind_name(io->kind), io->offset, status, meaning);
}
