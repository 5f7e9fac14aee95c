/* The life cycle of an NBD bdev. Its worker can outlive it, while a host's name is looked up. */
#include "bdev/backends/nbd/disk.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/control.h"
#include "bdev/backends/nbd/link.h"

#define OPEN_TIMEOUT_NS (LINK_TIMEOUT_S * NS_PER_S + 500 * NS_PER_MS)
#define STOP_TIMEOUT_NS NS_PER_S

_Static_assert(NBD_DISKS_MAX <= REMOTES_MAX / 2, "each disk is a remote, as each of Ceph's is");

static unsigned disk_count;

static struct nbd_disk *disk_of(const struct bdev *bdev)
{
    return container_of(bdev, struct nbd_disk, bdev);
}

void nbd_disk_release(struct nbd_disk *disk)
{
    if (__atomic_sub_fetch(&disk->holds, 1, __ATOMIC_ACQ_REL))
        return;
    close_fd(&disk->remote.wake_fd);
    remote_free(&disk->remote);
    pthread_mutex_destroy(&disk->lock);
    free(disk);
    __atomic_fetch_sub(&disk_count, 1, __ATOMIC_RELEASE);
}

static void abandon(struct nbd_disk *disk)
{
    store_release(&disk->closing, true);
    remote_wake(&disk->remote);
    nbd_disk_release(disk);
}

static void destroy(struct bdev *bdev)
{
    remote_stop(&disk_of(bdev)->remote);
    abandon(disk_of(bdev));
}

static void submit(struct bdev *bdev, struct bdev_io *io)
{
    remote_submit(&disk_of(bdev)->remote, bdev, io);
}

static struct error failure_of(struct nbd_disk *disk)
{
    pthread_mutex_lock(&disk->lock);
    struct error failure = disk->failure;
    pthread_mutex_unlock(&disk->lock);
    return failure;
}

static void probe(struct bdev *bdev, struct bdev_finding *finding)
{
    struct nbd_disk *disk = disk_of(bdev);
    enum disk_state state = load_acquire(&disk->state);
    struct error failure = failure_of(disk);

    if (state == DISK_REFUSED)
        bdev_finding_raise(finding, BDEV_FAILED, "export_changed", "%.200s", failure.text);
    else if (state == DISK_RECONNECTING)
        bdev_finding_raise(finding, BDEV_HUNG, "server_away",
                           "its NBD server cannot be reached: %.200s", failure.text);
    else if (load_relaxed(&disk->writes_lost))
        bdev_finding_raise(finding, BDEV_FAILED, "writeback_failed",
                           "its NBD server may have lost writes that were not flushed");
}

static int describe_extent(struct bdev *bdev, struct bdev *since, uint64_t offset,
                           struct bdev_extent *extent)
{
    struct question question = {.offset = offset, .extent = extent};

    if (since)
        return -EINVAL;
    mailbox_post(&disk_of(bdev)->questions, &question.mail);
    remote_wake(&disk_of(bdev)->remote);
    event_wait(&question.answered); /* the worker keeps the deadline */
    return 0;
}

static uint64_t stamp(struct bdev *bdev)
{
    return load_relaxed(&disk_of(bdev)->stamp);
}

const struct bdev_ops bdev_nbd_ops = {"nbd", "NBD disk",      submit,        destroy,
                                      probe, describe_extent, .stamp = stamp};

static int start_worker(struct nbd_disk *disk, struct error *error)
{
    pthread_t thread;

    if ((disk->remote.wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return fail(error, last_errno(), "cannot make a descriptor for an NBD bdev");
    disk->holds++;

    int rc = -pthread_create(&thread, NULL, nbd_worker_main, disk);
    if (rc == 0)
        return -pthread_detach(thread);
    disk->holds--;
    return fail(error, rc, "cannot start a thread for an NBD bdev");
}

static int await_connection(struct nbd_disk *disk, struct error *error)
{
    CONTROL_UNLOCKED("its NBD server");

    if (!event_wait_for(&disk->opened, OPEN_TIMEOUT_NS))
        return fail(error, -ETIMEDOUT, "%.180s: its host's name was not found in %d s",
                    disk->options.uri, LINK_TIMEOUT_S);
    if (load_acquire(&disk->state) != DISK_FAILED)
        return 0;

    struct error failure = failure_of(disk);
    return fail(error, failure.code, "%.180s: %.320s", disk->options.uri, failure.text);
}

int bdev_nbd_open(const struct nbd_options *options, struct bdev **opened, struct error *error)
{
    int rc;

    if (load_relaxed(&disk_count) >= NBD_DISKS_MAX)
        return fail_for(error, -ENOSPC, "limit", NULL, "", "the limit is %d NBD connections",
                        NBD_DISKS_MAX);

    struct nbd_disk *disk = must_alloc(sizeof(*disk));
    disk->options = *options;
    disk->holds = 1;
    remote_init(&disk->remote);
    pthread_mutex_init(&disk->lock, NULL);
    __atomic_fetch_add(&disk_count, 1, __ATOMIC_RELAXED);
    if ((rc = start_worker(disk, error)) < 0 || (rc = await_connection(disk, error)) < 0 ||
        (rc = remote_start(&disk->remote, error)) < 0) {
        abandon(disk);
        return rc;
    }
    disk->bdev = (struct bdev){.ops = &bdev_nbd_ops,
                               .size = align_down(disk->options.size, disk->options.block_size),
                               .block_size = disk->options.block_size,
                               .read_only = disk->options.read_only,
                               .remote = true};
    *opened = &disk->bdev;
    return 0;
}

const struct nbd_options *bdev_nbd_options(const struct bdev *bdev)
{
    return &disk_of(bdev)->options;
}

const char *bdev_nbd_state(const struct bdev *bdev)
{
    enum disk_state state = load_acquire(&disk_of(bdev)->state);

    return state == DISK_READY ? "ready" : state == DISK_REFUSED ? "refused" : "reconnecting";
}

bool bdev_nbd_has_threads(void)
{
    return load_acquire(&disk_count);
}

void bdev_nbd_stop(void)
{
    for (uint64_t end = clock_ns() + STOP_TIMEOUT_NS; bdev_nbd_has_threads() && clock_ns() < end;)
        usleep(1000);
}

BDEV_MODULE(.stop = bdev_nbd_stop)
