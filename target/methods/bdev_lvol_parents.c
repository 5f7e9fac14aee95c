/* The methods that build a chain of snapshots out of other bdevs: lazy images and shallow copies.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/jobs/copy.h"
#include "target/methods/bdev_lvol.h"
#include "target/methods/jobs.h"
#include "target/objects/guard.h"
#include "target/rpc/reasons.h"

/** @section Lazy images and parents (lazy-images.md) */

static bool is_clone_of(const struct lvol *lvol, const struct bdev *source)
{
    const struct lvol *origin = lvol_cloned_from(lvol);

    return origin && origin->own_external &&
           !uuid_compare(origin->record.source.uuid, source->uuid);
}

/**
 * Make a thin volume that shows `bdev` wherever it is not written.
 *
 * @param lvol_uuid: Its UUID. The call is then [safe to repeat](tenants.md#retries)
 * @param labels (object of strings): Its [labels](tenants.md#labels)
 * @param exist_ok: Makes it safe to repeat without `lvol_uuid`
 * @returns str: the UUID
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_clone_bdev)
{
    const char *source_name, *store_name;
    struct lvol_options options = {0};
    struct newcomer given = {0};
    struct lvol_store *store;
    struct lvol *created;
    struct bdev *source;

    if (!rpc_parse(params, error, REQUIRED("bdev", &source_name), REQUIRED("lvs_name", &store_name),
                   REQUIRED("clone_name", &options.name), NEWCOMER_PARAMS(given)) ||
        !parse_newcomer(&given, options.uuid, &options.labels, error) ||
        !(source = bdev_find(source_name, error)) ||
        !(store = find_store(NULL, store_name, error)) ||
        find_earlier(store, options.name, &given, &created, error) < 0)
        return NULL;
    if (!created)
        return lvol_clone_source(store, source, &options, &created, error) < 0
                   ? NULL
                   : announce_bdev(&created->bdev);
    return check_alike(created, is_clone_of(created, source), "origin", error) < 0
               ? NULL
               : json_string(created->bdev.name);
}

/** Make a volume show this snapshot wherever it has not been written. */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_set_parent)
{
    const char *name, *parent_name;
    struct lvol *lvol, *snapshot;

    if (!rpc_parse(params, error, REQUIRED("lvol_name", &name),
                   REQUIRED("parent_name", &parent_name)) ||
        !(lvol = find_volume(name, error)) || !(snapshot = find_volume(parent_name, error)))
        return NULL;
    return rpc_true_unless(lvol_reparent(lvol, snapshot, error));
}

/**
 * Make a volume show this bdev wherever it has not been written.
 *
 * With `same_image` it must look like the present source, and replaces that under all of the
 * volume's snapshots and their clones.
 *
 * @param same_image: As `ringway volume set-source` does
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_set_parent_bdev)
{
    const char *name, *parent_name;
    bool same_image = false;
    struct bdev *source;
    struct lvol *lvol;

    if (!rpc_parse(params, error, REQUIRED("lvol_name", &name),
                   REQUIRED("parent_name", &parent_name), OPTIONAL("same_image", &same_image)) ||
        !(lvol = find_volume(name, error)) || !(source = bdev_find(parent_name, error)))
        return NULL;
    return rpc_true_unless(lvol_reparent_to_source(lvol, source, same_image, error));
}

/* A job counts bytes, and SPDK's clients ask for clusters. Its keys are the jobs' ids. */
static json_t *cluster_sizes;

static void remember_cluster_size(const struct job *job, uint32_t bytes)
{
    char id[24];
    const char *key;
    json_t *size;
    void *next;

    cluster_sizes = cluster_sizes ?: json_object();
    json_object_foreach_safe (cluster_sizes, next, key, size)
        if (!job_find(strtoull(key, NULL, 10), NULL))
            json_object_del(cluster_sizes, key);
    snprintf(id, sizeof(id), "%lu", job_id(job));
    json_object_set_new(cluster_sizes, id, json_integer(bytes));
}

/* Moves the copy's range on to the next clusters that are the volume's own. */
static bool next_range(struct copy *copy)
{
    const struct lvol *lvol = lvol_of(copy->source);
    uint64_t cluster_bytes = lvol->store->super.cluster_bytes;
    uint32_t index = lvol_clusters_for(lvol->store, copy->offset + copy->length);
    uint32_t count = lvol_next_changes(lvol, &index);

    copy->offset = count ? index * cluster_bytes : 0;
    copy->length = MIN(count * cluster_bytes, copy->source->size - copy->offset);
    return count;
}

static void count_total(struct copy *copy)
{
    uint64_t total = 0;

    while (next_range(copy))
        total += copy->length;
    job_set_total(copy->job, total);
}

static int run_shallow_copy(struct job *job, void *context, struct error *error)
{
    struct copy *copy = context;
    int rc = 0;

    while (rc == 0 && next_range(copy))
        rc = copy_run(copy, error);
    copy->skips_flush = false;
    return rc ?: copy_run(copy, error);
}

static void finish_shallow_copy(struct job *job, void *copy, int rc)
{
    free(copy);
}

/**
 * Start a job that writes a snapshot's own clusters onto a bdev.
 *
 * @returns dict[str, int]: `operation_id`, a job's id
 * @python by hand
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_start_shallow_copy)
{
    static const struct job_ops ops = {"shallow_copy", run_shallow_copy, finish_shallow_copy};
    const char *source_name, *target_name;
    struct bdev *target;
    struct lvol *lvol;
    uint64_t rate = 0;

    if (!rpc_parse(params, error, REQUIRED("src_lvol_name", &source_name),
                   REQUIRED("dst_bdev_name", &target_name), OPTIONAL("bytes_per_sec", &rate)) ||
        check_job_rate(rate, error) < 0 || !(lvol = find_volume(source_name, error)) ||
        !(target = bdev_find(target_name, error)) || check_not_recorded_store(target, error) < 0 ||
        copy_check_pair(&lvol->bdev, target, error) < 0)
        return NULL;
    if (!lvol->bdev.read_only)
        return rpc_true_unless(fail(error, -EPERM,
                                    "volume '%s' is writable; take a snapshot, and copy that",
                                    lvol->bdev.alias));

    struct copy *copy = must_alloc(sizeof(*copy));
    struct job *job = job_create(&ops, copy, error);
    *copy = (struct copy){job, &lvol->bdev, target, .writes_everything = true, .skips_flush = true};
    if (job && (job_use(job, copy->source, BDEV_CLAIM_READ, error) < 0 ||
                job_use(job, target, BDEV_CLAIM_EXCLUSIVE, error) < 0)) {
        job_discard(job);
    } else if (job) {
        count_total(copy);
        job_set_rate(job, rate);
        if (job_start(job, error) == 0) {
            remember_cluster_size(job, lvol->store->super.cluster_bytes);
            return json_pack("{sI}", "operation_id", (json_int_t)job_id(job));
        }
    }
    free(copy);
    return NULL;
}

/**
 * Tell whether a shallow copy is "in progress", "complete", or has ended in an "error".
 *
 * @returns ShallowCopy: `state` (`in progress`, `complete` or `error`), `copied_clusters`,
 *     `total_clusters`, `error`?
 */
RPC_METHOD_THAT(RPC_LOOKS, bdev_lvol_check_shallow_copy)
{
    struct job_info info;
    struct job *job;
    uint64_t id;
    char key[24];

    if (!rpc_parse(params, error, REQUIRED("operation_id", &id)) || !(job = job_find(id, error)))
        return NULL;
    snprintf(key, sizeof(key), "%lu", id);

    uint64_t cluster_bytes = json_integer_value(json_object_get(cluster_sizes, key));
    if (!cluster_bytes)
        return rpc_true_unless(fail(error, -ENODEV, "job %lu is not a shallow copy", id));
    job_describe(job, &info);

    bool has_failed = info.state > JOB_DONE;
    return json_pack("{ss sI sI so*}", "state",
                     has_failed               ? "error"
                     : info.state == JOB_DONE ? "complete"
                                              : "in progress",
                     "copied_clusters",
                     (json_int_t)(info.state == JOB_DONE ? howmany(info.done_bytes, cluster_bytes)
                                                         : info.done_bytes / cluster_bytes),
                     "total_clusters", (json_int_t)howmany(info.total_bytes, cluster_bytes),
                     "error", has_failed ? text_to_json(info.error.text) : NULL);
}
