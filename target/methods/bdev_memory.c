/* Methods for null and malloc bdevs. */
#include <stdio.h>

#include "bdev/backends/memory.h"
#include "target/methods/kinds.h"
#include "target/objects/guard.h"

/** @section Bdevs (rpc.md#bdevs) */

#define GEOMETRY_PARAMS(options, uuid_text)                                                        \
    REQUIRED("num_blocks", &(options).num_blocks), REQUIRED("block_size", &(options).block_size),  \
        OPTIONAL("physical_block_size", &(options).physical_block_size),                           \
        OPTIONAL("uuid", &(uuid_text)), ONLY_OFF("md_size"), ONLY_OFF("dif_type"),                 \
        ONLY_OFF("dif_is_head_of_md"), ONLY_OFF("dif_pi_format")

/**
 * Create a bdev that drops writes and leaves read buffers as they are.
 *
 * @returns str: the name
 */
RPC_METHOD(bdev_null_create)
{
    const char *uuid_text = NULL;
    uuid_t uuid;
    struct bdev_memory_options options = {.uuid = uuid};
    struct bdev *bdev;

    if (!rpc_parse(params, error, REQUIRED("name", &options.name),
                   GEOMETRY_PARAMS(options, uuid_text), ONLY_OFF("preferred_write_alignment"),
                   ONLY_OFF("preferred_write_granularity"), ONLY_OFF("optimal_write_size"),
                   ONLY_OFF("preferred_unmap_alignment"),
                   ONLY_OFF("preferred_unmap_granularity")) ||
        !parse_uuid(uuid_text, uuid, error) || bdev_null_create(&options, &bdev, error) < 0)
        return NULL;
    return announce_bdev(bdev);
}

/**
 * Grow a null bdev to `new_size` MiB.
 *
 * @param new_size: MiB
 */
RPC_METHOD(bdev_null_resize)
{
    struct bdev *bdev;
    const char *name;
    uint64_t size_mib;

    if (!rpc_parse(params, error, REQUIRED("name", &name), REQUIRED("new_size", &size_mib)) ||
        !(bdev = find_bdev_of_kind(name, &bdev_null_ops, error)))
        return NULL;
    if (size_mib > BDEV_SIZE_MAX / MIB)
        return rpc_true_unless(fail(error, -EINVAL, "new_size is in MiB, and is at most 1 EiB"));
    return rpc_true_unless(bdev_grow(bdev, size_mib * MIB, error));
}

/**
 * Delete a null bdev.
 *
 * @param force: Even under a connected VM
 */
RPC_METHOD(bdev_null_delete)
{
    return delete_bdev_of_kind(params, &bdev_null_ops, error);
}

/**
 * Create a RAM disk.
 *
 * @param numa_id: Only -1, which is any node
 * @returns str: the name
 * @python name, num_blocks, block_size
 */
RPC_METHOD(bdev_malloc_create)
{
    const char *uuid_text = NULL;
    uuid_t uuid;
    struct bdev_memory_options options = {.uuid = uuid};
    char name[32];
    int32_t numa_id = -1;
    struct bdev *bdev;

    if (!rpc_parse(params, error, OPTIONAL("name", &options.name),
                   GEOMETRY_PARAMS(options, uuid_text), OPTIONAL("numa_id", &numa_id),
                   ONLY_OFF("md_interleave"), ONLY_OFF("optimal_io_boundary")) ||
        !parse_uuid(uuid_text, uuid, error))
        return NULL;
    if (numa_id != -1)
        return rpc_true_unless(
            fail(error, -EINVAL, "Ringway does not support 'numa_id'; leave it out"));
    for (unsigned i = 0; !options.name; i++) {
        snprintf(name, sizeof(name), "Malloc%u", i);
        if (bdev_name_is_free(name))
            options.name = name;
    }
    return bdev_malloc_create(&options, &bdev, error) < 0 ? NULL : announce_bdev(bdev);
}

/**
 * Delete a RAM disk, and its data with it.
 *
 * @param force: Even under a connected VM
 */
RPC_METHOD(bdev_malloc_delete)
{
    return delete_bdev_of_kind(params, &bdev_malloc_ops, error);
}

static void save(const struct bdev *bdev, json_t *calls)
{
    save_call(calls, bdev->ops == &bdev_null_ops ? "bdev_null_create" : "bdev_malloc_create",
              json_pack("{ss sI si si so}", "name", bdev->name, "num_blocks",
                        (json_int_t)(bdev->size / bdev->block_size), "block_size", bdev->block_size,
                        "physical_block_size", bdev->physical_block_size, "uuid",
                        uuid_to_json(bdev->uuid)));
}

__attribute__((constructor)) static void register_kinds(void)
{
    static struct bdev_kind kinds[] = {{&bdev_null_ops, NULL, save, BDEV_RECORD("null")},
                                       {&bdev_malloc_ops, NULL, save, BDEV_RECORD("malloc")}};

    bdev_kind_register(&kinds[0]);
    bdev_kind_register(&kinds[1]);
}
