/*
 * A private bdev takes requests but is not registered: no call can find it, use it or remove it,
 * and nothing records it. It is for a job's own use. All of this runs with the control lock.
 */
#pragma once

#include "bdev/core/bdev.h"

/* The creator has set the bdev up as for bdev_register(). The name is only for messages. */
int bdev_private_begin(struct bdev *bdev, const char *name, struct error *error);
/* Undoes bdev_private_begin(), once no request is in flight. It does not call ops->destroy(). */
void bdev_private_end(struct bdev *bdev);
