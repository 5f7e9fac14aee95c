/* The life cycle of a file bdev. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/control.h"
#include "base/log.h"
#include "bdev/backends/file/container.h"
#include "bdev/backends/file/engine.h"
#include "bdev/backends/file/inspection.h"

/* The worker serves requests one at a time. Pieces let others in between. */
#define MAX_DISCARD_BYTES GIB
#define MAX_ZEROES_BYTES (64 * MIB)

static void stop_contexts(struct file_engine *engine, unsigned count)
{
    while (count-- > 0)
        engine->stop(reactors[count]);
}

static int engine_hold(struct file_engine *engine, struct error *error)
{
    for (unsigned i = 0; engine->bdev_count == 0 && i < reactor_count; i++) {
        int rc = engine->start(reactors[i], error);

        if (rc < 0) {
            stop_contexts(engine, i);
            return rc;
        }
    }
    engine->bdev_count++;
    return 0;
}

static void engine_release(struct file_engine *engine)
{
    if (--engine->bdev_count == 0)
        stop_contexts(engine, reactor_count);
}

/* Without libaio, its threads wait for each write. */
static void hold_aio_too(struct file_bdev *file)
{
    struct error error;

    file->holds_aio = file->backing.direct && !file->backing.is_device && !file->bdev.read_only &&
                      engine_hold(&aio_engine, &error) == 0;
}

static void release_engines(struct file_bdev *file)
{
    if (file->holds_aio)
        engine_release(&aio_engine);
    engine_release(file->engine);
}

static int measure(const struct file_bdev *file, uint64_t *size, struct error *error)
{
    int rc = backing_size(&file->backing, size, error);

    if (rc < 0)
        return rc;
    if (*size < file->bdev.block_size)
        return fail(error, -EINVAL, "'%s' is smaller than one block of %u bytes; give it a size",
                    file->backing.path, file->bdev.block_size);
    if (*size % file->bdev.block_size)
        log_warning("the last %lu bytes of '%s' are less than a block, and are left out",
                    *size % file->bdev.block_size, file->backing.path);
    *size = align_down(*size, file->bdev.block_size);
    return 0;
}

static int set_geometry(struct file_bdev *file, uint32_t block_size, struct error *error)
{
    const struct backing *backing = &file->backing;
    struct bdev *bdev = &file->bdev;

    bdev->numa_nodes = backing->numa_nodes;
    bdev->on_fabric = backing->on_fabric;
    /* What a file needs depends on where it is and on its history. A guest's disk must not. */
    bdev->block_size = block_size ?: backing->is_device ? backing->sector_bytes : 512;
    int rc = bdev_check_block_size(bdev->block_size, error);
    if (rc < 0)
        return rc;
    file->alignment = backing->direct ? backing->sector_bytes : 1;
    if (file->alignment > FILE_ALIGNMENT_MAX)
        return fail(error, -EINVAL, "'%s' has sectors of %u bytes, and the limit is 64 KiB",
                    backing->path, backing->sector_bytes);
    /* An emulated write could undo what the other daemon writes to the same sector meanwhile. */
    if (bdev->shared && bdev->block_size < backing->sector_bytes)
        return fail(error, -EINVAL,
                    "block_size %u is too small for a shared %s: '%s' has sectors of %u bytes",
                    bdev->block_size, backing->is_device ? "device" : "file", backing->path,
                    backing->sector_bytes);
    file->always_waits = !backing->direct;
    if (is_power_of_two(backing->physical_sector_bytes) && backing->physical_sector_bytes <= MIB)
        bdev->physical_block_size = MAX(backing->physical_sector_bytes, bdev->block_size);

    bdev->limits = (struct bdev_limits){.max_segments = IOV_MAX,
                                        .max_discard_bytes = MAX_DISCARD_BYTES,
                                        .max_zeroes_bytes = MAX_ZEROES_BYTES};
    if (backing->direct) {
        bdev->limits.address_alignment = MIN(backing->sector_bytes, 4096);
        bdev->limits.length_alignment = MIN(backing->sector_bytes, bdev->block_size);
        bdev->limits.private_buffers = backing->needs_stable_pages;
    }
    return measure(file, &bdev->size, error);
}

int file_create(struct file_engine *engine, const struct bdev_file_options *options,
                struct bdev **created, struct error *error)
{
    enum backing_access access = options->read_only ? BACKING_READ_ONLY
                                 : options->shared  ? BACKING_SHARED
                                                    : BACKING_EXCLUSIVE;
    int rc = bdev_check_name(options->name, error);

    if (rc < 0)
        return rc;
    struct file_bdev *file = must_alloc(sizeof(*file));
    file->engine = engine;
    file->bdev.ops = engine->ops;
    file->bdev.read_only = options->read_only;
    file->bdev.shared = options->shared;
    range_lock_init(&file->range_lock);
    if ((rc = backing_open(&file->backing, options->path, options->identity, access, error)) < 0)
        goto free_file;
    if ((options->refuses_container && (rc = container_refuse(&file->backing, error)) < 0) ||
        (rc = set_geometry(file, options->block_size, error)) < 0 ||
        (rc = engine_hold(engine, error)) < 0)
        goto close_backing;
    file->bdev.awaited_fd = file->backing.fd;
    hold_aio_too(file);
    if ((rc = file_worker_start(file)) < 0) {
        error_format(error, rc, "cannot start a thread for bdev '%s'", options->name);
        goto release_engine;
    }
    file->inspection = inspection_new(&file->backing);
    if ((rc = bdev_register(&file->bdev, options->name, options->uuid, error)) == 0) {
        *created = &file->bdev;
        return 0;
    }

    inspection_free(file->inspection);
    file_worker_stop(file);
release_engine:
    release_engines(file);
close_backing:
    backing_close(&file->backing);
free_file:
    range_lock_free(&file->range_lock);
    free(file);
    return rc;
}

static void finish_io(struct file_bdev *file)
{
    CONTROL_UNLOCKED("its file's last flush");
    file_worker_stop(file);
    if (!file->bdev.read_only && fdatasync(file->backing.fd) < 0)
        log_error("bdev '%s': the last flush of '%s' failed: %s", file->bdev.name,
                  file->backing.path, strerror(errno));
}

void file_destroy(struct bdev *bdev)
{
    struct file_bdev *file = file_of(bdev);

    inspection_free(file->inspection);
    finish_io(file);
    release_engines(file);
    backing_close(&file->backing);
    range_lock_free(&file->range_lock);
    free(file);
}

void file_probe(struct bdev *bdev, struct bdev_finding *finding)
{
    struct file_bdev *file = file_of(bdev);

    inspection_report(file->inspection, bdev_size(bdev), load_relaxed(&file->ran_out_of_space),
                      finding);
    if (load_relaxed(&file->writeback_failed))
        bdev_finding_raise(finding, BDEV_FAILED, "writeback_failed",
                           "the page cache has dropped writes to '%.160s'", file->backing.path);
}

int bdev_file_rescan(struct bdev *bdev, struct error *error)
{
    uint64_t size;
    int rc = measure(file_of(bdev), &size, error);

    return rc < 0 ? rc : bdev_grow(bdev, size, error);
}

const char *bdev_file_path(const struct bdev *bdev)
{
    return file_of(bdev)->backing.path;
}

const char *bdev_file_identity(const struct bdev *bdev)
{
    return file_of(bdev)->backing.identity[0] ? file_of(bdev)->backing.identity : NULL;
}

bool bdev_file_is_direct(const struct bdev *bdev)
{
    return file_of(bdev)->backing.direct;
}

uint32_t bdev_file_alignment(const struct bdev *bdev)
{
    return load_relaxed(&file_of(bdev)->alignment);
}
