/*
 * Methods for splits. SPDK saves a split before the bdev that it divides, so a split of a bdev
 * that is not there yet is kept, and made when that bdev appears.
 */
#include <string.h>

#include "base/control.h"
#include "base/log.h"
#include "bdev/layers/split.h"
#include "target/methods/kinds.h"
#include "target/objects/restore.h"
#include "target/objects/sync.h"

/** @section Bdevs (rpc.md#bdevs) */

#define PENDING_MAX 1024

struct request {
    const char *base;
    uint32_t count;
    uint64_t size_mib, size_blocks;
};

static json_t *pending; /* parameters, by the name of the base */

static bool parse(json_t *params, struct request *request, struct error *error)
{
    *request = (struct request){0};
    if (!rpc_parse(params, error, REQUIRED("base_bdev", &request->base),
                   REQUIRED("split_count", &request->count),
                   OPTIONAL("split_size_mb", &request->size_mib),
                   OPTIONAL("split_size_blocks", &request->size_blocks)))
        return false;
    if (request->count == 0 || request->count > BDEV_SPLIT_PARTS_MAX)
        error_format(error, -EINVAL, "split_count must be from 1 to %d", BDEV_SPLIT_PARTS_MAX);
    else if (request->size_mib && request->size_blocks)
        error_format(error, -EINVAL, "give split_size_mb or split_size_blocks, not both");
    else
        return true;
    return false;
}

static json_t *create(struct bdev *base, const struct request *request, struct error *error)
{
    uint64_t unit = request->size_mib ? MIB : base->block_size;
    uint64_t units = MIN(request->size_mib ?: request->size_blocks, BDEV_SIZE_MAX / unit + 1);
    uint64_t room = units ? base->size / (units * unit) : 0;
    unsigned count = request->count;

    /* As in SPDK, which saves the count that was asked for. A record has the count that was made.
     */
    if (room && room < count && !restoring_state) {
        log_warning("bdev '%s' has room for %lu of the %u parts, so it is split into that many",
                    base->name, room, count);
        count = room;
    }
    if (bdev_split_create(base, count, units * unit, error) < 0)
        return NULL;

    json_t *names = json_array();
    for (unsigned i = 0; i < count; i++)
        json_array_append_new(names, announce_bdev(bdev_split_part(base, i)));
    return names;
}

/* A bdev that is just going has no entry, and only its own task knows what becomes of its records.
 */
static int claim_name(const char *base, struct error *error)
{
    return restoring_state ? 0 : control_claim("bdev", base, error);
}

static json_t *put_off(json_t *params, const char *base, struct error *error)
{
    if (json_object_get(pending, base))
        return rpc_true_unless(
            fail(error, -EEXIST, "a split is already waiting for bdev '%s'", base));
    if (strlen(base) >= NAME_BYTES || json_object_size(pending) == PENDING_MAX)
        return NULL; /* with the error of bdev_find() */
    if (claim_name(base, error) < 0)
        return NULL;
    log_warning("there is no bdev '%s' yet; it will be split when it appears", base);
    objects_touch(SUBJECT_BDEV, base);
    pending = pending ?: json_object();
    json_object_set_new(pending, base, json_deep_copy(params));
    return json_array();
}

void apply_pending_split(struct bdev *bdev)
{
    json_t *params = json_incref(json_object_get(pending, bdev->name)), *names = NULL;
    struct request request;
    struct error error;

    if (!params)
        return;
    /* One that fails stays, so that its layout is still saved. */
    if (parse(params, &request, &error) && (names = create(bdev, &request, &error)))
        json_object_del(pending, bdev->name);
    else
        log_error("cannot split bdev '%s': %s", bdev->name, error.text);
    json_decref(names);
    json_decref(params);
}

void forget_pending_split(const char *base_name)
{
    if (json_object_del(pending, base_name) == 0)
        objects_touch(SUBJECT_BDEV, base_name);
}

void save_pending_splits(json_t *calls)
{
    const char *base;
    json_t *params;

    json_object_foreach (pending, base, params)
        save_call(calls, "bdev_split_create", json_deep_copy(params));
}

/**
 * Cut a bdev into equal parts.
 *
 * @param split_size_mb, split_size_blocks: The size of each part, by at most one of the two
 * @returns list[str]: names: `BASEp0`, ...
 */
RPC_METHOD(bdev_split_create)
{
    struct request request;

    if (!parse(params, &request, error))
        return NULL;

    struct bdev *base = bdev_find(request.base, error);
    if (!base)
        return error->code == -ENODEV ? put_off(params, request.base, error) : NULL;

    json_t *names = create(base, &request, error);
    if (names)
        json_object_del(pending, base->name);
    return names;
}

/**
 * Delete all parts of a bdev. Their data stays on it.
 *
 * @param force: Even under a connected VM
 */
RPC_METHOD(bdev_split_delete)
{
    struct bdev *base;
    const char *name;
    bool force = false;

    if (!rpc_parse(params, error, REQUIRED("base_bdev", &name), OPTIONAL("force", &force)))
        return NULL;
    if (!(base = bdev_find(name, error)) && error->code != -ENODEV)
        return NULL;
    if (json_object_get(pending, name)) {
        if (claim_name(name, error) < 0)
            return NULL;
        forget_pending_split(name);
        return json_true();
    }
    return base ? rpc_true_unless(bdev_split_delete(base, force, error)) : NULL;
}

static json_t *describe(const struct bdev *part)
{
    struct bdev_split_info info = bdev_split_info(part);

    return json_pack("{ss sI}", "base_bdev", info.base->name, "offset_blocks",
                     (json_int_t)(info.offset / part->block_size));
}

/* The size is always saved. Without it, the parts would move when the base has grown. */
static void save(const struct bdev *part, json_t *calls)
{
    struct bdev_split_info info = bdev_split_info(part);
    bool in_mib = part->size % MIB == 0;

    if (info.index == 0)
        save_call(calls, "bdev_split_create",
                  json_pack("{ss si sI}", "base_bdev", info.base->name, "split_count", info.count,
                            in_mib ? "split_size_mb" : "split_size_blocks",
                            (json_int_t)(part->size / (in_mib ? MIB : part->block_size))));
}

void save_split_of(const char *base_name, json_t *calls)
{
    const struct bdev *base = bdev_find(base_name, NULL);
    const struct bdev *part =
        base && !strcmp(base->name, base_name) ? bdev_split_part(base, 0) : NULL;

    if (part)
        save(part, calls);
    else if (json_object_get(pending, base_name))
        save_call(calls, "bdev_split_create", json_deep_copy(json_object_get(pending, base_name)));
}

__attribute__((constructor)) static void register_kind(void)
{
    static struct bdev_kind kind = {&bdev_split_ops, describe, save};

    bdev_kind_register(&kind);
}
