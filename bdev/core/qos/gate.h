/* Where one bdev's requests on one reactor are charged, and wait. For bdev/ only. */
#pragma once

#include "bdev/core/qos/meter.h"

/* On the gate's reactor. */

/*
 * The slow way into `bdev`: past the rate limits of `next`, which may be NULL, and of those under
 * it, and then past any drain and its share of the drive.
 */
void gates_pass(struct bdev *bdev, const struct bdev *next, struct bdev_io *io);
/* For a request with BDEV_PART_PAID that is back at the gate's bdev. Charges the zeros written. */
void gate_charge_zeros(struct gate *gate, const struct bdev_io *io);
/* Takes on the buckets that the bdev and its group now have. The argument is the bdev. */
void gate_rewire(void *bdev);
