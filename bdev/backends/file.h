/* Bdevs over a file or a kernel block device. These need the control lock. */
#pragma once

#include "bdev/core/bdev.h"

struct bdev_file_options {
    const char *name;
    const unsigned char *uuid; /* may be NULL */
    const char *path;
    const char *identity; /* may be NULL. The drive that is meant, whatever `path` now is */
    uint32_t block_size;  /* 0: 512 for a file, and a block device's sector size */
    bool read_only;
    bool shared;            /* with another daemon, for a migration */
    bool refuses_container; /* such as a qcow2 image; see bdev/backends/file/container.h */
};

extern const struct bdev_ops bdev_uring_ops;
int bdev_uring_create(const struct bdev_file_options *options, struct bdev **created,
                      struct error *error);

extern const struct bdev_ops bdev_aio_ops;
int bdev_aio_create(const struct bdev_file_options *options, struct bdev **created,
                    struct error *error);

/* The rest are for a bdev of either kind. */

/* Takes on the file's present size. */
int bdev_file_rescan(struct bdev *bdev, struct error *error);
const char *bdev_file_path(const struct bdev *bdev);
/* Returns the drive's identity, or NULL for a file and for a device that has none. */
const char *bdev_file_identity(const struct bdev *bdev);
/* Returns false where the file system has no direct I/O, and the page cache is used. */
bool bdev_file_is_direct(const struct bdev *bdev);
/* Returns the unit in which the file is read and written. Smaller requests are emulated. */
uint32_t bdev_file_alignment(const struct bdev *bdev);
