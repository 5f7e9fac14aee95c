#include "perf/stack.h"

#include <stdio.h>
#include <string.h>

#include "bdev/backends/nvme.h"
#include "bdev/backends/spec.h"
#include "bdev/layers/split.h"
#include "bdev/lvol.h"

/* A bdev is named after its kind, and from the second on its number. */
static int create_base(const struct options *options, unsigned index, struct bdev **bdev,
                       struct error *error)
{
    const char *spec = options->operands[index];
    bool read_only = !options_write(options) && options->flush_percent == 0;
    char name[NAME_BYTES];

    snprintf(name, sizeof(name), "%.*s", (int)MIN(strcspn(spec, ":"), 32), spec);
    if (options->volume_depth && strcmp(name, "null") != 0 && strcmp(name, "malloc") != 0)
        return fail(error, -EINVAL, "--volume needs null or malloc: it would destroy a file");
    if (index)
        snprintf(strchr(name, '\0'), 16, "-%u", index + 1);
    return bdev_create_from_spec(name, spec, read_only, bdev, error);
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
