/* Which disks tell their guests what SPDK told them. All of this runs with the control lock. */
#pragma once

#include "bdev/core/bdev.h"

/* The label of a volume that was imported from SPDK. */
#define SPDK_LABEL_KEY "ringway/identity"
#define SPDK_LABEL_VALUE "spdk"

/* Returns whether a disk on this bdev does so, unless its call says otherwise. */
bool spdk_identity_is_default(const struct bdev *bdev);
/*
 * Reads a call's `identity`, which may be NULL. A record would have it if it were SPDK's, so with
 * `is_record` the default is Ringway's.
 */
int spdk_identity_choose(const struct bdev *bdev, const char *given, bool is_record, bool *is_spdk,
                         struct error *error);
