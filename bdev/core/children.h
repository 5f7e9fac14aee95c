/*
 * The edges of the graph of bdevs. A layer's `base` is its first child, and it may have any number
 * of others. Claims, health, the check for connected VMs, and what a killed daemon's VMs wait for
 * all follow the edges. An edge opens nothing: the parent also has a struct bdev_user on the child.
 *
 * Every function here needs the control lock, and one that changes edges needs claims on both ends.
 */
#pragma once

#include "bdev/core/device.h"

/* Returns whether `bdev` is `lower`, or is built on it. */
bool bdev_is_on(const struct bdev *bdev, const struct bdev *lower);
/* Refuses a cycle, and a stack that would be too tall. `parent` is NULL if it is yet to be made. */
int bdev_check_child(const struct bdev *parent, const struct bdev *child, struct error *error);
/*
 * Adds an edge between two registered bdevs that have passed bdev_check_child(). The edge goes when
 * either is removed.
 */
void bdev_add_child(struct bdev *parent, struct bdev *child);
/* Removes an edge, if there is one. */
void bdev_drop_child(struct bdev *parent, struct bdev *child);

/* The rest is for bdev/ only. */

void bdev_edges_attach(struct bdev *bdev);
void bdev_edges_detach(struct bdev *bdev);
/* Makes the parents of `old` parents of `successor`. */
void bdev_edges_move(struct bdev *old, struct bdev *successor);
/* Claims every lowest bdev that any path of edges, up or down, joins with this one. */
int bdev_claim_lowest(struct bdev *bdev, struct error *error);
/*
 * Records which descriptors under the user's bdev must be idle before its VMs are disconnected,
 * should the daemon be killed (base/fd_deps.h). For a closed user it removes the record.
 */
void bdev_user_update_deps(struct bdev_user *user);
