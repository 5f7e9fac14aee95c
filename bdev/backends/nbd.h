/*
 * Bdevs over NBD exports. Each has one connection, and a thread that makes all calls into libnbd.
 * While the server is away, requests wait and the thread connects again.
 */
#pragma once

#include "bdev/core/bdev.h"

#define NBD_DISKS_MAX 1024
#define NBD_URI_BYTES 2048
#define NBD_DEFAULT_FENCE_MS 5000
#define NBD_FENCE_MS_MAX 600000

struct nbd_options {
    char uri[NBD_URI_BYTES];
    uint32_t block_size; /* 0: 512, or the server's minimum if that is larger */
    uint64_t size;       /* of the export. 0 takes any */
    bool read_only;      /* an export that is read-only makes its bdev so too */
    /* For how long the server may still carry out the writes of a connection that was lost. */
    uint32_t fence_ms;
    bool has_predecessor; /* a daemon that died may have left writes at the server */
    /*
     * 0, or for how long a command may go unanswered. With it, requests fail for good once the
     * connection is lost or that time has passed, instead of waiting for a new one.
     */
    uint32_t give_up_ms;
};

extern const struct bdev_ops bdev_nbd_ops;

/*
 * Copies a URI into `options`. One that could hold a secret is refused, and is not quoted, so a URI
 * that has passed may be shown and logged. Any thread may call it.
 */
int bdev_nbd_set_uri(struct nbd_options *options, const char *uri, struct error *error);

/*
 * Connects, which takes 5 s at most. The caller has the control lock, which a task with a claim
 * gives up meanwhile. The bdev is not registered: pass it to bdev_register(), or else to its
 * `destroy`.
 */
int bdev_nbd_open(const struct nbd_options *options, struct bdev **opened, struct error *error);

/* The options have the export's size and the block size filled in. Any thread may call it. */
const struct nbd_options *bdev_nbd_options(const struct bdev *bdev);
/* Returns "ready", "reconnecting" or "refused". */
const char *bdev_nbd_state(const struct bdev *bdev);

/* Waits a short while for all connections to be closed. It is called when no bdev is left. */
void bdev_nbd_stop(void);
/*
 * Returns whether libnbd is still in use, in which case its destructors must not run. Any thread
 * may call it.
 */
bool bdev_nbd_has_threads(void);
