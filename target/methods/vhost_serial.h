/*
 * Chooses the serials of disks. All of this runs with the control lock.
 *
 * A blk disk's serial is by default its bdev's name, cut to 20 bytes, as in SPDK. A new disk gets
 * none that a disk of another bdev has, whether that one is open or missing. A disk that has been
 * served before keeps its serial even so, because its guest finds it by that.
 */
#pragma once

#include "vhost/blk/blk.h"

struct serial_options {
    const char *given; /* NULL asks for the default */
    bool keep;         /* the caller says that the disk is not new */
};

/* While this is set, calls make disks that have been served before, as a configuration's do. */
extern __thread bool replaying_disks;

/* Fills in `serial`, which is not terminated if it is full, and claims it for the task. */
int serial_choose_blk(const struct bdev *bdev, struct serial_options options,
                      char serial[VIRTIO_BLK_ID_BYTES], struct error *error);
/* Does the same for a LUN. `serial` is terminated, and is left empty for the default. */
int serial_choose_lun(const struct bdev *bdev, struct serial_options options, char *serial,
                      size_t size, struct error *error);
