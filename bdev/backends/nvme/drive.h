/* What a drive needs of its transport, and offers to it. It is for bdev/backends/nvme/ only. */
#pragma once

#include "bdev/backends/nvme/namespace.h"

struct nvme_bdev {
    struct namespace_bdev disk;
    union {
        struct nvme_channel *channels;
        struct nvme_tcp_channel *tcp_channels;
    };
    const struct nvme_namespace *ns;
    const struct nvme_drive *drive;
};

static inline struct nvme_bdev *nvme_bdev_of(const struct bdev *bdev)
{
    return container_of(bdev, struct nvme_bdev, disk.bdev);
}

/* With the control lock, as all that follows. */
struct nvme_transport {
    /* Sets all of a new bdev but its `ns` and its `drive`, which it has. */
    void (*init_bdev)(struct nvme_bdev *nvme);
    /* Whether it is to be detached. */
    bool (*is_removed)(const struct nvme_drive *drive);
    /* This may give the control lock up. */
    int (*reset)(struct nvme_drive *drive, struct error *error);
    /* Its bdevs have gone, and it is no longer listed. This may give the control lock up. */
    void (*close)(struct nvme_drive *drive);
};

/* Checks and claims the name of a new drive. */
int nvme_drive_claim_name(const char *name, struct error *error);
/* Lists a drive, of which the caller goes on to set the transport's fields. */
struct nvme_drive *nvme_drive_new(const char *name, const struct drive_identity *expected,
                                  void (*appeared)(struct bdev *bdev));
/*
 * Registers a bdev for each namespace that can be served. After a failure the caller detaches the
 * drive.
 */
int nvme_drive_add_bdevs(struct nvme_drive *drive, struct error *error);
void nvme_bdev_destroy(struct bdev *bdev);
/*
 * Has the drives looked at again soon, and does not wait. Any thread may call it, without the lock.
 */
void nvme_drive_on_change(void);
