/*
 * Bdevs over Ceph RBD images. These need the control lock, and none of them waits for a cluster
 * while it holds that: each disk has a thread that makes all calls into Ceph's libraries.
 */
#pragma once

#include "bdev/core/bdev.h"

#define RBD_DISKS_MAX 1024
#define RBD_NAME_BYTES 256
#define RBD_SETTINGS_BYTES 8192
/* How long a call waits for a cluster. */
#define RBD_TIMEOUT_S 12

/* How to reach a cluster. Disks with the same settings share a connection. It may hold a key. */
struct rbd_settings {
    char user[RBD_NAME_BYTES]; /* empty: Ceph's default */
    enum {
        RBD_DEFAULT_FILE_UNUSED,
        RBD_DEFAULT_FILE_OPTIONAL,
        RBD_DEFAULT_FILE_NEEDED,
    } default_file;                   /* Ceph's own, where there is no config_file */
    char config_file[1024];           /* may be empty */
    char options[RBD_SETTINGS_BYTES]; /* names and values in turn, up to an empty name */
};

struct rbd_options {
    struct rbd_settings settings; /* with zeros in all that is unused */
    char pool[RBD_NAME_BYTES], image[RBD_NAME_BYTES];
    bool read_only;
    bool shared; /* with another daemon, for a migration */
};

struct rbd_disk;
/*
 * Gives the control lock up until `deadline_ns` at most. It returns false when the wait is to end.
 */
typedef bool rbd_wait_fn(uint64_t deadline_ns);

extern const struct bdev_ops bdev_rbd_ops;

/* Lets a disk's thread get on for a moment. It returns false when the daemon is stopping. */
bool bdev_rbd_pause(rbd_wait_fn *wait);

/* Before the first disk. A daemon with the same RPC socket on this host is our predecessor. */
void bdev_rbd_set_owner(const char *rpc_socket);

/* Starts to open an image. The disk is then to be registered or abandoned. */
struct rbd_disk *bdev_rbd_open(const struct rbd_options *options, struct error *error);
/*
 * Returns 0 once the image is open, -EINPROGRESS until then, and -ETIMEDOUT when that takes too
 * long.
 */
int bdev_rbd_poll(struct rbd_disk *disk, struct error *error);
bool bdev_rbd_has_failed(const struct rbd_disk *disk);
/* Registers a disk that is open. On failure it is still the caller's. */
int bdev_rbd_register(struct rbd_disk *disk, const char *name, const uuid_t uuid,
                      uint32_t block_size, struct bdev **created, struct error *error);
void bdev_rbd_abandon(struct rbd_disk *disk);

/* Grows the image to at least `bytes`, and the bdev to the image's size. */
int bdev_rbd_resize(struct bdev *bdev, uint64_t bytes, rbd_wait_fn *wait, struct error *error);

/*
 * Takes a reference to a bdev's disk. A removed bdev's image is closed in the background, so a
 * caller that wants to wait for that calls this before the removal.
 */
struct rbd_disk *bdev_rbd_hold(struct bdev *bdev);
/* Waits a short while for the image to be closed, and drops the reference. */
void bdev_rbd_await_close(struct rbd_disk *disk, rbd_wait_fn *wait);

/* Returns "ready", "reconnecting" or "fenced". */
const char *bdev_rbd_state(const struct bdev *bdev);

/* Waits a short while for all images to be closed. It is called when no bdev is left. */
void bdev_rbd_stop(void);
/*
 * Returns whether Ceph's libraries are still in use, in which case their destructors must not run.
 * Any thread may call it.
 */
bool bdev_rbd_has_threads(void);
