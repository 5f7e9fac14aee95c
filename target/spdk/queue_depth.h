/*
 * Samples of how many requests a bdev has in flight, for bdev_set_qd_sampling_period. A thread of
 * its own takes them, so the request path does nothing for it.
 */
#pragma once

#include <jansson.h>

#include "bdev/core/bdev.h"

/*
 * Adds the figures to an entry of bdev_get_iostat, if it is sampled. It runs with the control lock.
 */
void queue_depth_describe(const struct bdev *bdev, json_t *entry);
/* Stops sampling a bdev that is being removed. It needs the control lock. */
void queue_depth_forget(const struct bdev *bdev);
/* Stops the thread, once no more calls come and before the reactors stop. */
void queue_depth_stop(void);
