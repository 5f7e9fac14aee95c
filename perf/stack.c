#include "perf/stack.h"

#include <stdio.h>
#include <string.h>

#include "bdev/backends/file.h"
#include "bdev/backends/memory.h"
#include "bdev/backends/nvme.h"
#include "bdev/layers/split.h"
#include "bdev/lvol.h"

static void ignore_namespace(struct bdev *bdev)
{
}

/* The drive's first namespace that can be served. */
static int create_on_drive(const struct bdev_file_options *options, struct bdev **bdev,
                           struct error *error)
{
    const struct nvme_namespace *ns;
    struct nvme_drive *drive;

    int rc = nvme_drive_attach(options->name, options->path, ignore_namespace, &drive, error);
    if (rc < 0)
        return rc;
    nvme_foreach_namespace (ns, drive->controller)
        if ((*bdev = nvme_drive_bdev(drive, ns)))
            return 0;
    return fail(error, -ENODEV, "%s has no namespace that can be served", options->path);
}

/* A bdev is named after its kind, and from the second on its number. Exactly one of the functions
 * is set. */
static const struct kind {
    const char *name;
    uint64_t default_bytes;
    int (*create_in_memory)(const struct bdev_memory_options *, struct bdev **, struct error *);
    int (*create_on_file)(const struct bdev_file_options *, struct bdev **, struct error *);
} kinds[] = {
    {"null", 64 * GIB, .create_in_memory = bdev_null_create},
    {"malloc", 256 * MIB, .create_in_memory = bdev_malloc_create},
    {"uring", .create_on_file = bdev_uring_create},
    {"aio", .create_on_file = bdev_aio_create},
    {"uring_cmd", .create_on_file = bdev_uring_cmd_create},
    {"nvme", .create_on_file = create_on_drive},
};

static int create_in_memory(const struct kind *kind, const char *name, const char *size,
                            struct bdev **bdev, struct error *error)
{
    uint64_t bytes = kind->default_bytes;

    if (size && (parse_size(size, &bytes) < 0 || !bytes || bytes % SECTOR_BYTES))
        return fail(error, -EINVAL, "%s needs a size in whole sectors, such as 64M, not '%s'",
                    kind->name, size);
    struct bdev_memory_options memory = {
        .name = name, .num_blocks = bytes / SECTOR_BYTES, .block_size = SECTOR_BYTES};
    return kind->create_in_memory(&memory, bdev, error);
}

static int create_base(const struct options *options, unsigned index, struct bdev **bdev,
                       struct error *error)
{
    const char *spec = options->operands[index];
    size_t length = strcspn(spec, ":");
    const char *argument = spec[length] ? spec + length + 1 : NULL;
    char name[NAME_BYTES];

    for (const struct kind *kind = kinds; kind < kinds + ARRAY_SIZE(kinds); kind++) {
        if (strlen(kind->name) != length || strncmp(kind->name, spec, length) != 0)
            continue;
        snprintf(name, sizeof(name), index ? "%s-%u" : "%s", kind->name, index + 1);
        if (kind->create_in_memory)
            return create_in_memory(kind, name, argument, bdev, error);
        if (options->volume_depth)
            return fail(error, -EINVAL, "--volume needs null or malloc: it would destroy a file");
        struct bdev_file_options file = {
            .name = name,
            .path = argument,
            .read_only = !options_write(options) && options->flush_percent == 0,
        };
        if (argument && *argument)
            return kind->create_on_file(&file, bdev, error);
    }
    return fail(error, -EINVAL,
                "'%s' is none of null[:SIZE], malloc[:SIZE], uring:PATH, aio:PATH, uring_cmd:PATH, "
                "nvme:ADDRESS",
                spec);
}

/* Each layer owns an equal share of the clusters. The rest of the store is for copies of them. */
static int create_volume(struct bdev **disk, unsigned depth, struct error *error)
{
    static char block[SECTOR_BYTES];
    struct lvol_store *store;
    struct lvol *lvol, *snapshot;
    char name[16];

    int rc = lvol_store_create(*disk, &(struct lvol_store_options){(*disk)->name}, &store, error);
    if (rc < 0)
        return rc;

    uint32_t clusters = MAX(lvol_store_space(store).total / 2, 1);
    struct lvol_options volume = {"volume", clusters * LVOL_DEFAULT_CLUSTER_BYTES};
    if ((rc = lvol_create(store, &volume, &lvol, error)) < 0)
        return rc;
    *disk = &lvol->bdev;
    for (unsigned layer = 0; rc == 0 && layer < depth; layer++) {
        snprintf(name, sizeof(name), "layer%u", layer);
        if (layer)
            rc = lvol_snapshot(lvol, name, &snapshot, error);
        for (uint32_t index = layer; rc == 0 && index < clusters; index += depth)
            if ((rc = bdev_io_wait(*disk, BDEV_WRITE, 0, index * LVOL_DEFAULT_CLUSTER_BYTES,
                                   sizeof(block), block)) < 0)
                error_format(error, rc, "cannot fill the volume");
    }
    return rc;
}

int stack_create(const struct options *options, unsigned index, struct bdev **disks,
                 struct error *error)
{
    int rc = create_base(options, index, &disks[0], error);
    if (rc == 0 && options->volume_depth)
        rc = create_volume(&disks[0], options->volume_depth, error);
    if (rc < 0 || !options->split)
        return rc;

    struct bdev *base = disks[0];
    rc = bdev_split_create(base, options->split, 0, error);
    for (unsigned i = 0; rc == 0 && i < options->split; i++)
        disks[i] = bdev_split_part(base, i);
    return rc;
}

void stack_destroy(struct bdev **disks)
{
    struct bdev *base = disks[0];
    struct error error;

    if (base && base->ops == &bdev_split_ops) {
        base = bdev_split_info(base).base;
        bdev_split_delete(base, false, &error);
    }
    if (base && base->ops == &lvol_ops)
        base = lvol_of(base)->store->base;
    /* A drive takes its bdevs with it. */
    if (base && base->ops != &bdev_nvme_ops)
        bdev_remove(base);
}
