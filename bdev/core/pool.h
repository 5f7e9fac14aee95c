/*
 * Child requests, for a layer that serves one request with several. Each such layer has a pool of
 * its own, so a request never waits for room that only its own parent's end could make. A pool has
 * a fixed number of slots on each reactor, whose pages cost nothing until they are used.
 */
#pragma once

#include "bdev/core/cancel.h"

struct bdev_pool {
    /* Goes on with a request that had to wait, on its reactor. `slot` is the callee's. */
    void (*start)(struct bdev_pool *pool, struct bdev_io *io, void *slot);
    unsigned spare_count; /* further slots, for bdev_pool_set_aside() */
    bool for_dma;         /* the slots hold buffers. Those that are not spare may be pinned */

    size_t slot_bytes;
    unsigned slot_count;
    struct bdev_pool_lane *lanes;
};

/*
 * Allocates the slots, which start at a page boundary. The caller has set the first three fields.
 * It runs off the reactors.
 */
void bdev_pool_init(struct bdev_pool *pool, size_t slot_bytes, unsigned slot_count);
/* Frees a pool that has no slot in use. A pool that is all zeros may be freed too. */
void bdev_pool_free(struct bdev_pool *pool);

/*
 * Returns a slot, which is not zeroed. With none free it returns NULL and keeps `io`, which `start`
 * gets later, unless it is cut off meanwhile. It runs on a reactor.
 */
void *bdev_pool_take(struct bdev_pool *pool, struct bdev_io *io);
/* Returns a slot, on the reactor that took it. It may call `start` for a waiting request. */
void bdev_pool_give(struct bdev_pool *pool, void *slot);
/*
 * This replaces bdev_pool_give() for a slot that hung storage is still using: a spare slot takes
 * its place. bdev_pool_take_back() follows once the storage is done with it. Both may call `start`.
 */
void bdev_pool_set_aside(struct bdev_pool *pool);
void bdev_pool_take_back(struct bdev_pool *pool, void *slot);

/*
 * Makes `child` the same request as `parent`, on the same buffers. The caller may then change it,
 * and sends it with bdev_submit_child(), once. Cutting off the parent cuts off the child.
 */
void bdev_child_init(struct bdev_io *child, struct bdev_io *parent,
                     void (*done)(struct bdev_io *child));
