/*
 * A whole layer in one file, to copy into target/methods/: the tail of another bdev, from an offset
 * on. It is in ringwayd-test only.
 */
#include <stdlib.h>

#include "target/methods/kinds.h"

/** @section Bdevs (rpc.md#bdevs) */

struct tail {
    struct bdev bdev;
    struct bdev_user user; /* of the base */
    uint64_t offset;
};

static struct tail *tail_of(const struct bdev *bdev)
{
    return container_of(bdev, struct tail, bdev);
}

static void tail_submit(struct bdev *bdev, struct bdev_io *io)
{
    if (io->op != BDEV_FLUSH)
        io->offset += tail_of(bdev)->offset;
    bdev_forward(tail_of(bdev)->user.bdev, io);
}

static void tail_destroy(struct bdev *bdev)
{
    bdev_close(&tail_of(bdev)->user);
    free(tail_of(bdev));
}

static const struct bdev_ops tail_ops = {"tail", "Tail of a disk", tail_submit, tail_destroy};

static void on_base_removed(struct bdev_user *user)
{
    bdev_remove(&container_of(user, struct tail, user)->bdev);
}

/**
 * Create a bdev of what follows the first `skip_mib` MiB of another.
 *
 * @returns str: the name
 */
RPC_METHOD(bdev_tail_create)
{
    const char *name, *base_name;
    uint32_t skip_mib;
    struct bdev *base;

    if (!rpc_parse(params, error, REQUIRED("name", &name), REQUIRED("base_bdev", &base_name),
                   REQUIRED("skip_mib", &skip_mib)) ||
        !(base = bdev_find(base_name, error)))
        return NULL;
    if (skip_mib * MIB >= base->size)
        return rpc_true_unless(fail(error, -EINVAL, "skip_mib leaves nothing of '%s'", base->name));

    struct tail *tail = must_alloc(sizeof(*tail));
    tail->offset = skip_mib * MIB;
    tail->bdev.ops = &tail_ops;
    tail->bdev.size = base->size - tail->offset;
    tail->user = (struct bdev_user){.name = "its tail", .removed = on_base_removed};
    if (bdev_inherit(&tail->bdev, base, error) == 0 && bdev_open(base, &tail->user, error) == 0 &&
        bdev_register(&tail->bdev, name, NULL, error) == 0)
        return announce_bdev(&tail->bdev);
    tail_destroy(&tail->bdev);
    return NULL;
}

/**
 * Delete a tail. Its base keeps the data.
 *
 * @param force: Even under a connected VM
 */
RPC_METHOD(bdev_tail_delete)
{
    return delete_bdev_of_kind(params, &tail_ops, error);
}

static void save(const struct bdev *bdev, json_t *calls)
{
    save_call(calls, "bdev_tail_create",
              json_pack("{ss ss sI}", "name", bdev->name, "base_bdev", bdev->base->name, "skip_mib",
                        (json_int_t)(tail_of(bdev)->offset / MIB)));
}

__attribute__((constructor)) static void register_kind(void)
{
    static struct bdev_kind kind = {&tail_ops, .save = save,
                                    BDEV_RECORD("tail", .bdev_key = "base_bdev")};

    bdev_kind_register(&kind);
}
