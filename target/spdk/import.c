/* The daemon's part in `ringway store import-spdk`. The client reads SPDK's format. */
#include "target/nbd/import.h"
#include "bdev/lvol/transit.h"
#include "target/methods/bdev_lvol.h"
#include "target/methods/jobs.h"
#include "target/spdk/identity.h"

/** @section Import and export (backup.md) */

static int check_parent(const struct lvol_store *store, const struct lvol_options *volume,
                        struct error *error)
{
    const struct lvol *parent = volume->parent;

    if (parent->store != store || !(parent->record.flags & LVOL_READ_ONLY) ||
        parent->record.size > volume->size || parent->bdev.block_size != volume->block_size)
        return fail(error, -EINVAL,
                    "'%s' must be a snapshot in store '%s' that is no larger, with the same blocks",
                    parent->bdev.alias, store->catalog.name);
    return lvol_check_still(parent, error);
}

/**
 * Start a transfer into a volume that [comes from SPDK](from-spdk.md#volumes). Its disks get
 * SPDK's names.
 *
 * @param size: Bytes
 * @param snapshot_name: It starts as a clone of this
 * @param read_only: It ends as a snapshot
 * @returns Started: job, and the uuid, size and block_size of the unfinished volume
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_import_spdk)
{
    const char *store_name, *parent_name = NULL;
    struct lvol_options volume = {0};
    struct newcomer given = {0};
    struct lvol_store *store;
    struct lvol *lvol;
    uint64_t rate = 0;
    bool thin = false;
    struct job *job;

    if (!rpc_parse(params, error, REQUIRED("lvs_name", &store_name),
                   REQUIRED("lvol_name", &volume.name), REQUIRED("lvol_uuid", &given.uuid),
                   REQUIRED("size", &volume.size), REQUIRED("block_size", &volume.block_size),
                   OPTIONAL("snapshot_name", &parent_name), OPTIONAL("thin_provision", &thin),
                   OPTIONAL("read_only", &volume.ends_read_only),
                   OPTIONAL("bytes_per_sec", &rate)) ||
        !parse_newcomer(&given, volume.uuid, &volume.labels, error) ||
        check_job_rate(rate, error) < 0 ||
        labels_set(&volume.labels, SPDK_LABEL_KEY, SPDK_LABEL_VALUE, error) < 0 ||
        !(store = find_store(NULL, store_name, error)) ||
        import_free_name(store, volume.name, error) < 0 ||
        find_earlier(store, volume.name, &given, &lvol, error) < 0 ||
        (parent_name && (!(volume.parent = find_volume(parent_name, error)) ||
                         check_parent(store, &volume, error) < 0)))
        return NULL;
    volume.flags = thin || volume.ends_read_only ? 0 : LVOL_THICK;
    if (import_start_volume(store, volume, rate, &job, &lvol, error) < 0)
        return NULL;
    return describe_transfer(job, &lvol->bdev);
}

/**
 * Start a transfer out of any bdev, and keep writers off it until that ends.
 *
 * @returns Started: job, and the uuid, size and block_size of the bdev
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_export)
{
    struct transfer_options options = {0};
    const char *name;
    struct job *job;

    if (!rpc_parse(params, error, REQUIRED("name", &name)) ||
        !(options.bdev = bdev_find(name, error)) || nbd_check_still(options.bdev, error) < 0 ||
        transfer_start(&options, &job, error) < 0)
        return NULL;
    return describe_transfer(job, options.bdev);
}
