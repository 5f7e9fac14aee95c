/*
 * A whole back end in one file, to copy into target/methods/: a read-only disk in which every byte
 * has one value. It is in ringwayd-test only.
 */
#include <stdlib.h>
#include <string.h>

#include "target/methods/kinds.h"

/** @section Bdevs (rpc.md#bdevs) */

struct filled {
    struct bdev bdev;
    uint8_t value;
};

static struct filled *filled_of(const struct bdev *bdev)
{
    return container_of(bdev, struct filled, bdev);
}

/* The core has checked the range, and has refused writes. */
static void filled_submit(struct bdev *bdev, struct bdev_io *io)
{
    for (unsigned i = 0; io->op == BDEV_READ && i < io->iov_count; i++)
        memset(io->iov[i].iov_base, filled_of(bdev)->value, io->iov[i].iov_len);
    bdev_complete(io, 0);
}

static void filled_destroy(struct bdev *bdev)
{
    free(filled_of(bdev));
}

static const struct bdev_ops filled_ops = {"filled", "Filled disk", filled_submit, filled_destroy};

/**
 * Create a read-only disk in which every byte is `value`.
 *
 * @returns str: the name
 */
RPC_METHOD(bdev_filled_create)
{
    const char *name;
    uint32_t size_mib, value;

    if (!rpc_parse(params, error, REQUIRED("name", &name), REQUIRED("size_in_mib", &size_mib),
                   REQUIRED("value", &value)))
        return NULL;
    if (size_mib == 0 || value > UINT8_MAX)
        return rpc_true_unless(
            fail(error, -EINVAL, "size_in_mib is at least 1, and value at most 255"));

    struct filled *filled = must_alloc(sizeof(*filled));
    filled->value = value;
    filled->bdev.ops = &filled_ops;
    filled->bdev.size = size_mib * MIB;
    filled->bdev.block_size = 512;
    filled->bdev.read_only = true;
    if (bdev_register(&filled->bdev, name, NULL, error) == 0)
        return announce_bdev(&filled->bdev);
    free(filled);
    return NULL;
}

/**
 * Delete a filled disk.
 *
 * @param force: Even under a connected VM
 */
RPC_METHOD(bdev_filled_delete)
{
    return delete_bdev_of_kind(params, &filled_ops, error);
}

static void save(const struct bdev *bdev, json_t *calls)
{
    save_call(calls, "bdev_filled_create",
              json_pack("{ss sI si}", "name", bdev->name, "size_in_mib",
                        (json_int_t)(bdev->size / MIB), "value", filled_of(bdev)->value));
}

__attribute__((constructor)) static void register_kind(void)
{
    static struct bdev_kind kind = {&filled_ops, .save = save, BDEV_RECORD("filled")};

    bdev_kind_register(&kind);
}
