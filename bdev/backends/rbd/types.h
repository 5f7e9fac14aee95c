/* What bdev/backends/rbd/image.h and lock.h share. */
#pragma once

#include "bdev/backends/rbd.h"

/* What Ceph answers a connection that it has blocklisted. */
#define EBLOCKLISTED ESHUTDOWN

struct image {
    /* Set by the disk. */
    const struct rbd_options *options;
    const bool *closing; /* any thread may set it: the image is no longer wanted */

    const char *stage; /* what it is waiting for while it opens. Any thread may read it */
    struct cluster *cluster;
    void *pool, *handle;
    char header[96]; /* the object that describes it, whose name is unique */

    /* See bdev/backends/rbd/lock.h. */
    char cookie[160];
    bool has_open_lock, has_turn;
    LIST_ENTRY(image) link;
};
