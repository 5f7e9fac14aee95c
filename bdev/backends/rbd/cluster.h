/*
 * Connections to clusters, which disks share. These functions run on the disks' threads, and may
 * block for long.
 */
#pragma once

#include "bdev/backends/rbd.h"
#include "bdev/backends/rbd/library.h"

struct cluster {
    void *rados;
    uint64_t client_id; /* the cluster's name for this connection */

    /* The module's own. */
    struct rbd_settings settings;
    unsigned users;
    bool connecting, retired;
    struct error failure;
    LIST_ENTRY(cluster) link;
};

struct cluster *cluster_get(const struct rbd_settings *settings, struct error *error);
void cluster_put(struct cluster *cluster);
/* The cluster has blocklisted this connection, so the next user is to get a new one. */
void cluster_retire(struct cluster *cluster);
