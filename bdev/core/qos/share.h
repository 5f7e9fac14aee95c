/*
 * Shares a drive's queue among the disks that are built on it. It is for bdev/ only.
 *
 * A drive serves in order of arrival, so a disk's part of its time is its part of what is in
 * flight. While several disks use a drive, each may therefore have only so much in flight, and its
 * further requests wait for its own, never for another disk's. That window is the disk's weight
 * times the drive's level. A few dozen times a second the level is scaled so that what the disks
 * really use adds up to the drive's depth.
 *
 * For example, take a depth of 256, and disks of weights 100, 100 and 300, of which the first keeps
 * one request in flight and the others would keep 1,000. The level settles at 255 / 400, and the
 * windows at 64, 64 and 191. The first disk never waits here.
 */
#pragma once

#include "bdev/core/request.h"

/* These run off the reactors. */
void share_attach(struct bdev *bdev);
void share_detach(struct bdev *bdev);

/* The rest is for reactors. */

/*
 * Admits a request that was submitted to `bdev`, and is past its rate limits. It returns true if
 * the request may go on. Otherwise it keeps it, and passes it to the bdev later.
 */
bool share_admit(struct bdev *bdev, struct bdev_io *io);
/* Lets pass all waiting requests whose `unthrottle` is true. */
void share_unthrottle(void);
