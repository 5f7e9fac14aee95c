/*
 * A check for calls that would overwrite a whole bdev. It needs the control lock, and a claim on
 * the bdev's stack.
 */
#pragma once

#include "bdev/core/bdev.h"

/* Refuses, with the reason "holds_data", unless both of its ends read as zeros. */
int bdev_check_blank(struct bdev *bdev, struct error *error);
