#include "bdev/backends/rbd/image.h"

#include "bdev/backends/rbd/cluster.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bdev/backends/rbd/lock.h"

#define OPTIONS_MAX 1024
#define RETRY_US 50000

/* An image's or a pool's own settings outrank the connection's, so all we can do is refuse. */
static int check_settings(struct image *image, struct error *error)
{
    static const char *const needed[][2] = {{"rbd_cache", "false"},
                                            {"rbd_persistent_cache_mode", "disabled"},
                                            {"rbd_blocklist_on_break_lock", "true"}};
    rbd_config_option_t *options = must_alloc(OPTIONS_MAX * sizeof(*options));
    int count = OPTIONS_MAX, rc = ceph.rbd_config_image_list(image->handle, options, &count);

    if (rc < 0) {
        free(options);
        return fail(error, rc, "cannot read its settings");
    }
    for (const rbd_config_option_t *option = options; option < options + count; option++)
        for (size_t i = 0; i < ARRAY_SIZE(needed); i++) {
            const char *level = option->source == RBD_CONFIG_SOURCE_POOL ? "pool" : "image";

            if (strcmp(option->name, needed[i][0]) == 0 && strcmp(option->value, needed[i][1]) != 0)
                rc = fail(error, -EINVAL,
                          "the %s has its own setting of %s, with which a crash could lose "
                          "writes; remove it with 'rbd config %s remove'",
                          level, option->name, level);
        }
    ceph.rbd_config_image_list_cleanup(options, count);
    free(options);
    return MIN(rc, 0);
}

static int identify(struct image *image, struct error *error)
{
    char id[64], header[sizeof(image->header)];
    int rc = ceph.rbd_get_id(image->handle, id, sizeof(id));

    if (rc < 0)
        return fail(error, rc, "it has no id; images of format 1 are not supported");
    snprintf(header, sizeof(header), "rbd_header.%s", id);
    if (image->header[0] && strcmp(image->header, header) != 0)
        return fail(error, -ESTALE, "another image has taken its name");
    memcpy(image->header, header, sizeof(header));
    return 0;
}

static void detach(struct image *image)
{
    if (image->handle)
        ceph.rbd_close(image->handle);
    if (image->pool)
        ceph.rados_ioctx_destroy(image->pool);
    if (image->cluster)
        cluster_put(image->cluster);
    image->handle = image->pool = image->cluster = NULL;
}

/* Even after a failure, detach() is due. */
static int attach(struct image *image, struct error *error)
{
    const struct rbd_options *options = image->options;
    rados_ioctx_t pool;
    rbd_image_t handle;

    store_relaxed(&image->stage, "the cluster's monitors");
    if (!(image->cluster = cluster_get(&options->settings, error)))
        return error->code;
    int rc = ceph.rados_ioctx_create(image->cluster->rados, options->pool, &pool);
    if (rc < 0)
        return fail(error, rc, "cannot open the pool; 'ceph osd pool ls' lists them");
    image->pool = pool;

    store_relaxed(&image->stage, "the cluster's OSDs");
    rc = (options->read_only ? ceph.rbd_open_read_only : ceph.rbd_open)(pool, options->image,
                                                                        &handle, NULL);
    if (rc < 0)
        return fail(error, rc, "cannot open it; %s",
                    rc == -ENOENT ? "'rbd ls' lists a pool's images"
                                  : "check that the user has the rbd profile for the pool");
    image->handle = handle;
    return identify(image, error) ?: check_settings(image, error);
}

static int attach_and_lock(struct image *image, struct error *error)
{
    int rc = attach(image, error);

    if (rc < 0 || image->options->read_only)
        return rc;
    if ((rc = lock_check_kept(image, error)) < 0)
        return rc;
    store_relaxed(&image->stage, "the image's last user");
    do {
        if (load_acquire(image->closing))
            return fail(error, -ECANCELED, "it is no longer wanted");
    } while ((rc = lock_open(image, error)) == -EAGAIN && usleep(RETRY_US) <= 0);
    return rc;
}

static int connect_image(struct image *image, struct error *error)
{
    int rc = attach_and_lock(image, error);

    if (rc == -EBLOCKLISTED && image->cluster)
        cluster_retire(image->cluster);
    if (rc < 0)
        detach(image);
    return rc;
}

static int measure(struct image *image, uint64_t *size, struct error *error)
{
    int rc = ceph.rbd_get_size(image->handle, size);

    return rc < 0 ? fail(error, rc, "cannot read its size") : 0;
}

int image_open(struct image *image, uint64_t *size, struct error *error)
{
    lock_enrol(image);

    int rc = connect_image(image, error);
    /* The connection that we shared may have been blocklisted while it was idle. */
    if (rc == -EBLOCKLISTED)
        rc = connect_image(image, error);
    if (rc == 0)
        rc = measure(image, size, error);
    if (rc < 0)
        image_close(image);
    return rc;
}

int image_reopen(struct image *image, bool needs_turn, struct error *error)
{
    image->has_turn &= needs_turn;
    if (image->cluster)
        cluster_retire(image->cluster);
    detach(image);

    int rc = connect_image(image, error);
    if (rc == -ESTALE || rc == -EBUSY) {
        image->has_open_lock = image->has_turn = false;
        return -ESTALE;
    }
    return rc;
}

void image_close(struct image *image)
{
    /* While it is still watched: the holder of a lock who does not watch counts as dead. */
    if (image->handle)
        lock_release_all(image);
    detach(image);
    lock_withdraw(image);
}

int image_take_turn(struct image *image, struct error *error)
{
    return lock_turn(image, error);
}

void image_yield_turn(struct image *image)
{
    lock_release_turn(image);
}

int image_ping(struct image *image, struct error *error)
{
    uint64_t bytes;
    time_t changed;
    int rc = ceph.rados_stat(image->pool, image->header, &bytes, &changed);

    return rc < 0 ? fail(error, rc, "cannot read its header") : 0;
}

static int ignore_progress(uint64_t done, uint64_t total, void *unused)
{
    return 0;
}

int image_grow(struct image *image, uint64_t *size, struct error *error)
{
    uint64_t wanted = *size;
    int rc = measure(image, size, error);

    if (rc < 0 || *size >= wanted)
        return rc;
    rc = ceph.rbd_resize2(image->handle, wanted, false, ignore_progress, NULL);
    if (image->options->shared && !image->has_turn)
        lock_release_librbd(image);
    if (rc < 0)
        return fail(error, rc, "Ceph refuses to make it %lu bytes long", wanted);
    return measure(image, size, error);
}

static void on_completion(rbd_completion_t completion, void *argument)
{
    struct remote_io *io = argument;

    io->ended(io);
}

/* With no cache, a write is durable when it completes, so BDEV_FUA needs nothing. */
static int start(rbd_image_t handle, const struct remote_io *io)
{
    switch (io->op) {
    case BDEV_READ:
        return ceph.rbd_aio_read(handle, io->offset, io->length, io->buffer, io->completion);
    case BDEV_WRITE:
        return ceph.rbd_aio_write(handle, io->offset, io->length, io->buffer, io->completion);
    case BDEV_FLUSH:
        return ceph.rbd_aio_flush(handle, io->completion);
    case BDEV_DISCARD:
        return ceph.rbd_aio_discard(handle, io->offset, io->length, io->completion);
    default:
        return ceph.rbd_aio_write_zeroes(handle, io->offset, io->length, io->completion,
                                         io->may_unmap ? 0 : RBD_WRITE_ZEROES_FLAG_THICK_PROVISION,
                                         0);
    }
}

void image_submit(struct image *image, struct remote_io *io)
{
    io->completion = NULL;
    io->status = ceph.rbd_aio_create_completion(io, on_completion, &io->completion)
                     ?: start(image->handle, io);
    if (io->status < 0)
        io->ended(io);
}

int image_finish(struct remote_io *io)
{
    ssize_t result = io->status < 0 ? io->status : ceph.rbd_aio_get_return_value(io->completion);

    if (io->completion)
        ceph.rbd_aio_release(io->completion);
    if (result < 0)
        return result;
    /* A short read: the image has been shrunk. The rest of the buffer holds other data. */
    return io->op == BDEV_READ && (uint64_t)result != io->length ? -EIO : 0;
}
