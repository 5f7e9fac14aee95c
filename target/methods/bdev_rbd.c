/* Methods for Ceph RBD bdevs. They give the control lock up while they wait for a cluster. */
#include "target/methods/bdev_rbd.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "target/objects/guard.h"
#include "target/objects/restore.h"
#include "target/rpc/wait.h"

/** @section Ceph (ceph.md) */

#define REOPEN_NS NS_PER_S

/* An image that a saved call is opening in the background. Each retry of the call looks at it. */
struct opening {
    json_t *params; /* the call's own, which tell it from others */
    struct rbd_disk *disk;
    struct error failure; /* of the last try, if there was one */
    uint64_t next_try_ns;
    LIST_ENTRY(opening) link;
};

static LIST_HEAD(, opening) openings;
/* The parameters that each bdev was created with, by name. */
static json_t *created_with;

static void drop_opening(struct opening *opening)
{
    if (opening->disk)
        bdev_rbd_abandon(opening->disk);
    LIST_REMOVE(opening, link);
    json_decref(opening->params);
    free(opening);
}

void drop_forgotten_openings(void)
{
    for (struct opening *opening = LIST_FIRST(&openings), *next; opening; opening = next) {
        next = LIST_NEXT(opening, link);
        if (!missing_has_spec(opening->params))
            drop_opening(opening);
    }
}

static struct opening *opening_for(json_t *params)
{
    struct opening *opening;

    LIST_FOREACH (opening, &openings, link)
        if (opening->params == params)
            return opening;
    opening = must_alloc(sizeof(*opening));
    opening->params = json_incref(params);
    LIST_INSERT_HEAD(&openings, opening, link);
    return opening;
}

static void note_failure(struct opening *opening, const struct error *error)
{
    opening->disk = NULL;
    opening->failure = *error;
    opening->next_try_ns = clock_ns() + REOPEN_NS;
}

static struct rbd_disk *open_without_waiting(json_t *params, const struct rbd_options *options,
                                             struct error *error)
{
    struct opening *opening = opening_for(params);

    if (!opening->disk && clock_ns() >= opening->next_try_ns)
        opening->disk = bdev_rbd_open(options, &opening->failure);

    struct rbd_disk *disk = opening->disk;
    int rc = disk ? bdev_rbd_poll(disk, error) : -EINPROGRESS;
    if (rc == 0) {
        opening->disk = NULL;
        drop_opening(opening);
        return disk;
    }
    if (disk && bdev_rbd_has_failed(disk)) {
        bdev_rbd_poll(disk, error);
        bdev_rbd_abandon(disk);
        note_failure(opening, error);
    }
    /* It says more than that another try is under way. */
    if (opening->failure.code && (rc == -EINPROGRESS || !opening->disk))
        *error = opening->failure;
    return NULL;
}

static struct rbd_disk *open_and_wait(const struct rbd_options *options, struct error *error)
{
    struct rbd_disk *disk = bdev_rbd_open(options, error);
    int rc;

    if (!disk)
        return NULL;
    while ((rc = bdev_rbd_poll(disk, error)) == -EINPROGRESS) {
        if (!bdev_rbd_pause(rpc_wait_for_change)) {
            rc = fail(error, -ECANCELED, "the daemon is stopping");
            break;
        }
    }
    if (rc == 0)
        return disk;
    bdev_rbd_abandon(disk);
    return NULL;
}

/* SPDK's names, but none that a missing disk has. */
static const char *choose_name(char name[NAME_BYTES])
{
    for (unsigned number = 0;; number++) {
        snprintf(name, NAME_BYTES, "Ceph%u", number);
        if (bdev_name_is_free(name))
            return name;
    }
}

/* A cluster may have been unregistered, or given other settings, while we waited. */
static int check_settings_stand(json_t *params, const struct rbd_settings *used,
                                struct error *error)
{
    struct rbd_settings now;
    int rc = parse_ceph_settings(params, &now, error);

    if (rc == 0 && memcmp(&now, used, sizeof(now)) != 0)
        return fail(error, -EAGAIN, "its cluster was registered anew meanwhile; call again");
    return rc;
}

/**
 * Create a bdev on an existing image.
 *
 * @param config (object of strings)
 * @param config_file (path)
 * @returns str: the name: by default `Ceph0`, `Ceph1`, ...
 * @python name, pool_name, rbd_name, block_size=512
 */
RPC_METHOD(bdev_rbd_create)
{
    const char *name = NULL, *uuid_text = NULL, *pool, *image, *text;
    struct rbd_options options = {0};
    char chosen[NAME_BYTES];
    uint32_t block_size;
    struct bdev *bdev;
    json_t *config;
    uuid_t uuid;

    if (!rpc_parse(params, error, OPTIONAL("name", &name), REQUIRED("pool_name", &pool),
                   REQUIRED("rbd_name", &image), REQUIRED("block_size", &block_size),
                   OPTIONAL("user_id", &text), OPTIONAL("config", &config),
                   OPTIONAL("config_file", &text), OPTIONAL("cluster_name", &text),
                   OPTIONAL("uuid", &uuid_text), OPTIONAL("read_only", &options.read_only),
                   OPTIONAL("shared", &options.shared)) ||
        !parse_uuid(uuid_text, uuid, error) || (name && bdev_check_name(name, error) < 0) ||
        bdev_check_block_size(block_size, error) < 0 ||
        copy_ceph_text(options.pool, sizeof(options.pool), "pool_name", pool, error) < 0 ||
        copy_ceph_text(options.image, sizeof(options.image), "rbd_name", image, error) < 0 ||
        parse_ceph_settings(params, &options.settings, error) < 0)
        return NULL;

    struct rbd_disk *disk = restoring_state ? open_without_waiting(params, &options, error)
                                            : open_and_wait(&options, error);
    if (!disk)
        return NULL;
    if (check_settings_stand(params, &options.settings, error) < 0 ||
        bdev_rbd_register(disk, name ?: choose_name(chosen), uuid, block_size, &bdev, error) < 0) {
        bdev_rbd_abandon(disk);
        if (restoring_state)
            note_failure(opening_for(params), error);
        return NULL;
    }
    created_with = created_with ?: json_object();
    json_object_set_new(created_with, bdev->name, json_deep_copy(params));
    return announce_bdev(bdev);
}

/**
 * Grow the image to at least `new_size` MiB, and the bdev to the image's size.
 *
 * @param new_size: MiB
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_rbd_resize)
{
    struct bdev *bdev;
    uint64_t size_mib;
    const char *name;

    if (!rpc_parse(params, error, REQUIRED("name", &name), REQUIRED("new_size", &size_mib)) ||
        !(bdev = find_bdev_of_kind(name, &bdev_rbd_ops, error)))
        return NULL;
    if (size_mib > BDEV_SIZE_MAX / MIB)
        return rpc_true_unless(fail(error, -EINVAL, "'new_size' is in MiB, and at most 1 EiB"));
    return rpc_true_unless(bdev_rbd_resize(bdev, size_mib * MIB, rpc_wait_for_change, error));
}

/** Delete an RBD bdev. The image stays. `force` takes it even from a connected VM. */
RPC_METHOD(bdev_rbd_delete)
{
    struct bdev *bdev;
    const char *name;
    bool force = false;

    if (!rpc_parse(params, error, REQUIRED("name", &name), OPTIONAL("force", &force)) ||
        !(bdev = find_bdev_of_kind(name, &bdev_rbd_ops, error)) ||
        bdev_check_no_vm(bdev, force, error) < 0)
        return NULL;

    struct rbd_disk *disk = bdev_rbd_hold(bdev);
    char removed[NAME_BYTES];
    memcpy(removed, bdev->name, sizeof(removed));
    bdev_remove(bdev);
    json_object_del(created_with, removed);
    bdev_rbd_await_close(disk, rpc_wait_for_change);
    return json_true();
}

const char *find_bdev_of_cluster(const char *cluster_name)
{
    const char *name;
    json_t *params;

    json_object_foreach (created_with, name, params) {
        const char *its = json_string_value(json_object_get(params, "cluster_name"));

        if (its && strcmp(its, cluster_name) == 0)
            return name;
    }
    return NULL;
}

static json_t *describe(const struct bdev *bdev)
{
    json_t *description = show_ceph_params(json_object_get(created_with, bdev->name));

    json_object_del(description, "name");
    json_object_del(description, "uuid");
    json_object_del(description, "block_size");
    json_object_update_new(description,
                           json_pack("{sb sb ss}", "read_only", bdev->read_only, "shared",
                                     bdev->shared, "state", bdev_rbd_state(bdev)));
    return description;
}

static void save(const struct bdev *bdev, json_t *calls)
{
    json_t *params = show_ceph_params(json_object_get(created_with, bdev->name));

    json_object_update_new(
        params, json_pack("{ss so}", "name", bdev->name, "uuid", uuid_to_json(bdev->uuid)));
    save_call(calls, "bdev_rbd_create", params);
}

__attribute__((constructor)) static void register_kind(void)
{
    static struct bdev_kind kind = {
        &bdev_rbd_ops, describe, save,
        BDEV_RECORD("rbd", .shared_key = "cluster_name", .shared = SUBJECT_CLUSTER)};

    bdev_kind_register(&kind);
}
