/* Opens a namespace's generic device, /dev/ngXnY, safely. All of this runs off the reactors. */
#pragma once

#include "bdev/backends/file/backing.h"
#include "nvme/core/identify.h"

struct generic_device {
    char *path;
    int fd;
    struct backing block; /* the same namespace's block device, held so that nothing mounts it */
    struct nvme_identity identity;
    struct nvme_geometry geometry;
    uint32_t max_transfer_bytes; /* in pages that need not be contiguous */
    bool has_poll_queues;
    bool is_remote;
    int presence_fd; /* a file of the namespace in sysfs */
    int numa_node;   /* negative when unknown */
};

/* Refuses a namespace that is mounted, held or locked, or whose format cannot be served. */
int generic_open(struct generic_device *device, const char *path, const char *identity,
                 bool read_only, struct error *error);
void generic_close(struct generic_device *device);

enum generic_reach {
    GENERIC_PRESENT,
    GENERIC_NO_PATH, /* it has multipath, and all of its paths are down */
    GENERIC_REMOVED, /* for good: if it is connected again, it is a new device */
};

/* This one does not wait, and any thread may call it. */
enum generic_reach generic_reach(const struct generic_device *device);
int generic_identify(struct generic_device *device, struct nvme_geometry *geometry,
                     struct error *error);
int generic_flush(const struct generic_device *device, struct error *error);
