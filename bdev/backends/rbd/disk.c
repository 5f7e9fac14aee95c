/* The life cycle of an RBD bdev. It can outlive the bdev, until its last writes have ended. */
#include "bdev/backends/rbd/disk.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"

#define POLL_NS (5 * NS_PER_MS)
#define CLOSE_TIMEOUT_NS (5 * NS_PER_S)
/* Short, since local disks wait for the next daemon meanwhile, and that will fence us anyway. */
#define STOP_TIMEOUT_NS (2 * NS_PER_S)

_Static_assert(RBD_DISKS_MAX <= REMOTES_MAX, "each disk is a remote");

static unsigned disk_count;

static void hold(struct rbd_disk *disk)
{
    __atomic_fetch_add(&disk->holds, 1, __ATOMIC_RELAXED);
}

void disk_release(struct rbd_disk *disk)
{
    if (__atomic_sub_fetch(&disk->holds, 1, __ATOMIC_ACQ_REL))
        return;
    /* librbd's last callback may not have left yet. */
    pthread_mutex_lock(&disk->lock);
    pthread_mutex_unlock(&disk->lock);

    remote_free(&disk->remote);
    pthread_mutex_destroy(&disk->lock);
    free(disk);
    __atomic_fetch_sub(&disk_count, 1, __ATOMIC_RELEASE);
}

struct rbd_disk *bdev_rbd_open(const struct rbd_options *options, struct error *error)
{
    pthread_t thread;

    if (load_relaxed(&disk_count) >= RBD_DISKS_MAX) {
        error_format(error, -ENOSPC,
                     "the limit is %d RBD images, with those that are being opened or closed",
                     RBD_DISKS_MAX);
        return NULL;
    }
    struct rbd_disk *disk = must_alloc(sizeof(*disk));
    disk->options = *options;
    disk->opened_ns = clock_ns();
    disk->image =
        (struct image){.options = &disk->options, .closing = &disk->closing, .stage = "its thread"};
    disk->holds = 1;
    remote_init(&disk->remote);
    pthread_mutex_init(&disk->lock, NULL);
    __atomic_fetch_add(&disk_count, 1, __ATOMIC_RELAXED);

    hold(disk);
    int rc = -pthread_create(&thread, NULL, disk_worker_main, disk);
    if (rc == 0) {
        pthread_detach(thread);
        return disk;
    }
    disk->holds = 1;
    disk_release(disk);
    error_format(error, rc, "cannot start a thread for an RBD image");
    return NULL;
}

static int fail_about(const struct rbd_disk *disk, const struct error *cause, struct error *error)
{
    return fail(error, cause->code, "image '%.60s/%.80s': %s", disk->options.pool,
                disk->options.image, cause->text);
}

bool bdev_rbd_has_failed(const struct rbd_disk *disk)
{
    return load_acquire(&disk->state) == DISK_FAILED;
}

int bdev_rbd_poll(struct rbd_disk *disk, struct error *error)
{
    enum disk_state state = load_acquire(&disk->state);
    struct error cause;

    if (state != DISK_OPENING)
        return state == DISK_FAILED ? fail_about(disk, &disk->failure, error) : 0;
    if (clock_ns() - disk->opened_ns < RBD_TIMEOUT_S * NS_PER_S)
        error_format(&cause, -EINPROGRESS, "it is being opened");
    else
        error_format(&cause, -ETIMEDOUT, "it is still waiting for %s after %d s; see 'ceph status'",
                     load_relaxed(&disk->image.stage), RBD_TIMEOUT_S);
    return fail_about(disk, &cause, error);
}

void bdev_rbd_abandon(struct rbd_disk *disk)
{
    store_release(&disk->closing, true);
    sem_post(&disk->remote.wake);
    disk_release(disk);
}

static void destroy(struct bdev *bdev)
{
    remote_stop(&disk_of(bdev)->remote);
    bdev_rbd_abandon(disk_of(bdev));
}

static void submit(struct bdev *bdev, struct bdev_io *io)
{
    remote_submit(&disk_of(bdev)->remote, bdev, io);
}

static void probe(struct bdev *bdev, struct bdev_finding *finding)
{
    enum disk_state state = load_acquire(&disk_of(bdev)->state);

    if (state == DISK_FENCED)
        bdev_finding_raise(finding, BDEV_FAILED, "fenced",
                           "its image has been taken over; delete the bdev, and create it again");
    else if (state == DISK_RECONNECTING)
        bdev_finding_raise(finding, BDEV_SLOW, "reconnecting",
                           "the cluster has blocklisted its connection");
}

const struct bdev_ops bdev_rbd_ops = {"rbd", "Ceph Rbd Disk", submit, destroy, probe};

int bdev_rbd_register(struct rbd_disk *disk, const char *name, const uuid_t uuid,
                      uint32_t block_size, struct bdev **created, struct error *error)
{
    disk->bdev = (struct bdev){.ops = &bdev_rbd_ops,
                               .size = align_down(disk->image_bytes, block_size),
                               .block_size = block_size,
                               .read_only = disk->options.read_only,
                               .shared = disk->options.shared,
                               .remote = true,
                               .on_fabric = true};
    int rc = remote_start(&disk->remote, error);
    if (rc < 0)
        return rc;
    if ((rc = bdev_register(&disk->bdev, name, uuid, error)) < 0) {
        remote_stop(&disk->remote);
        return rc;
    }
    *created = &disk->bdev;
    return 0;
}

bool bdev_rbd_pause(rbd_wait_fn *wait)
{
    uint64_t due = clock_ns() + POLL_NS;

    /* It also says false for a time that has passed already, as when we were preempted. */
    return wait(due) || clock_ns() >= due;
}

static int ask_resize(struct rbd_disk *disk, uint64_t bytes, struct error *error)
{
    if (load_acquire(&disk->state) == DISK_FENCED)
        return fail(error, -ESTALE, "it is fenced; delete its bdev, and create it again");

    pthread_mutex_lock(&disk->lock);
    bool busy = disk->resize.state != RESIZE_NONE;
    if (!busy) {
        disk->resize.state = RESIZE_ASKED;
        disk->resize.awaited = true;
        disk->resize.bytes = bytes;
    }
    pthread_mutex_unlock(&disk->lock);
    sem_post(&disk->remote.wake);
    return busy ? fail(error, -EBUSY, "an earlier resize has not ended") : 0;
}

static int await_resize(struct rbd_disk *disk, uint64_t *bytes, rbd_wait_fn *wait,
                        struct error *error)
{
    uint64_t deadline = clock_ns() + RBD_TIMEOUT_S * NS_PER_S;
    enum resize_state state;

    for (bool waiting = true; waiting;) {
        waiting = bdev_rbd_pause(wait) && clock_ns() < deadline && !disk->closing;
        pthread_mutex_lock(&disk->lock);
        state = disk->resize.state;
        waiting &= state != RESIZE_DONE;
        if (!waiting) {
            disk->resize.state = state == RESIZE_RUNNING ? state : RESIZE_NONE;
            disk->resize.awaited = false;
            *bytes = disk->resize.bytes;
            *error = disk->resize.error;
        }
        pthread_mutex_unlock(&disk->lock);
    }
    if (disk->closing)
        return fail(error, -ENODEV, "its bdev was deleted meanwhile");
    if (state == RESIZE_DONE)
        return error->code;
    return fail(error, -ETIMEDOUT, "the cluster has not answered in %d s, and %s; call again later",
                RBD_TIMEOUT_S, state == RESIZE_RUNNING ? "may yet grow it" : "nothing has changed");
}

int bdev_rbd_resize(struct bdev *bdev, uint64_t bytes, rbd_wait_fn *wait, struct error *error)
{
    struct rbd_disk *disk = disk_of(bdev);
    struct error cause;
    int rc;

    if (bytes && bytes < bdev->size)
        return bdev_grow(bdev, bytes, error);
    if (bdev->read_only)
        return fail(error, -EROFS, "bdev '%s' is read-only; create it again to see a new size",
                    bdev->name);
    hold(disk);
    if (ask_resize(disk, bytes, &cause) < 0 || await_resize(disk, &bytes, wait, &cause) < 0)
        rc = fail_about(disk, &cause, error);
    else
        rc = bdev_claim(bdev, error) ?: bdev_grow(bdev, align_down(bytes, bdev->block_size), error);
    disk_release(disk);
    return rc;
}

struct rbd_disk *bdev_rbd_hold(struct bdev *bdev)
{
    hold(disk_of(bdev));
    return disk_of(bdev);
}

void bdev_rbd_await_close(struct rbd_disk *disk, rbd_wait_fn *wait)
{
    uint64_t deadline = clock_ns() + CLOSE_TIMEOUT_NS;

    while (load_acquire(&disk->state) != DISK_CLOSED && clock_ns() < deadline &&
           bdev_rbd_pause(wait))
        ;
    if (load_acquire(&disk->state) != DISK_CLOSED)
        log_warning("image '%s/%s' stays open and locked until its cluster answers",
                    disk->options.pool, disk->options.image);
    disk_release(disk);
}

const char *bdev_rbd_state(const struct bdev *bdev)
{
    enum disk_state state = load_acquire(&disk_of(bdev)->state);

    return state == DISK_FENCED ? "fenced" : state == DISK_RECONNECTING ? "reconnecting" : "ready";
}

bool bdev_rbd_has_threads(void)
{
    return load_relaxed(&disk_count);
}

void bdev_rbd_stop(void)
{
    uint64_t deadline = clock_ns() + STOP_TIMEOUT_NS;

    while (bdev_rbd_has_threads() && clock_ns() < deadline)
        usleep(POLL_NS / NS_PER_US);
    if (bdev_rbd_has_threads())
        log_warning("%u RBD images are left open, as their cluster does not answer; the next "
                    "daemon to open them will fence this one",
                    load_relaxed(&disk_count));
}

BDEV_MODULE(.stop = bdev_rbd_stop)
