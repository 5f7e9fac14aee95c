/* Where one bdev's requests on one reactor are charged, and wait. It is for bdev/ only. */
#pragma once

#include "bdev/core/qos/meter.h"

/* These functions run on the gate's reactor. */

/*
 * Passes a request through the rate limits of `next`, which may be NULL, and of those under it, and
 * then through any drain of `bdev` and its share of the drive.
 */
void gates_pass(struct bdev *bdev, const struct bdev *next, struct bdev_io *io);
/*
 * Charges the zeros that a request with BDEV_PART_PAID has written, once it is back at the gate's
 * bdev.
 */
void gate_charge_zeros(struct gate *gate, const struct bdev_io *io);
/* Takes on the buckets that the bdev and its group now have. The argument is the bdev. */
void gate_rewire(void *bdev);
