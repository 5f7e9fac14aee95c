/* Block devices whose storage is across a network. All of this runs off the reactors. */
#pragma once

#include <sys/types.h>

#include "base/error.h"

/* Returns whether other hosts can reach the same storage. `folder` is a block device's in sysfs. */
bool is_on_fabric(const char *folder);

/* Of a namespace of NVMe over Fabrics. */
enum fabrics_state {
    FABRICS_NONE, /* any other device */
    FABRICS_LIVE,
    FABRICS_DOWN, /* the kernel is trying to reconnect each of its controllers */
};

/* Returns the state of the block device that has this folder in sysfs. */
enum fabrics_state fabrics_state_of(const char *folder);
/*
 * Refuses one that is down, since its first read would wait with the control lock. It counts as
 * busy, so that its guests wait for it.
 */
int fabrics_check_live(const char *folder, const char *path, struct error *error);
