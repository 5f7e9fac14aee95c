/* The methods for volumes and stores whose work is a job: flattening, and checking. */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/control.h"
#include "bdev/backends/file.h"
#include "bdev/jobs/copy.h"
#include "target/methods/bdev_lvol.h"
#include "target/methods/jobs.h"
#include "target/rpc/method.h"
#include "target/rpc/reasons.h"
#include "target/rpc/task.h"
#include "target/rpc/wait.h"

/** @section Volumes (volumes.md) */

#define HEALTH_POLL_NS (100 * NS_PER_MS)
#define CHECKED_NAME "(being checked)"

static bool hangs(const char *name)
{
    const struct bdev *bdev = bdev_find(name, NULL);
    struct bdev_health health = {0};

    if (bdev)
        bdev_health_get(bdev, &health);
    return ticks_to_ns(health.oldest_ticks) >= call_timeout_ns;
}

/* Like rpc_await_job(), but gives up as any call does when the store's bdev hangs. */
static int await_job(struct job *job, const char *base_name, struct error *error)
{
    char name[NAME_BYTES];
    bool is_hung = false;

    snprintf(name, sizeof(name), "%s", base_name);
    job_hold(job);
    while (!job_has_ended(job) && !(is_hung = hangs(name))) {
        uint64_t deadline = clock_ns() + HEALTH_POLL_NS;

        if (!rpc_wait_for_change(deadline) && clock_ns() < deadline)
            break;
    }

    int rc = is_hung ? fail_for(error, -ETIMEDOUT, "hung", "bdev", name,
                                "bdev '%s' does not answer; job %lu goes on if it does", name,
                                job_id(job))
                     : rpc_await_job(job, error);
    job_put(job);
    return rc;
}

static int copy_all(struct job *job, struct lvol_flattening *flattening, struct error *error)
{
    for (;;) {
        uint64_t start = clock_ns();
        int64_t bytes = lvol_flatten_step(flattening, error);
        uint64_t worked = clock_ns() - start;

        if (bytes <= 0)
            return (int)bytes;
        job_advance(job, flattening->skipped_bytes);
        if (job_pace(job, bytes - flattening->skipped_bytes) < 0 || copy_yield(job, worked) < 0)
            return -ECANCELED;
    }
}

/* A snapshot of the volume takes what was copied, and the copy then starts again. */
static int run_flatten(struct job *job, void *context, struct error *error)
{
    struct lvol_flattening *flattening = context;
    int rc = 1;

    for (uint64_t total = 0; rc > 0;) {
        job_set_total(job, total += flattening->bytes_left);
        if ((rc = copy_all(job, flattening, error)) < 0 || (rc = job_lock(job)) < 0)
            break;
        rc = job_cancelled(job) ? -ECANCELED : lvol_flatten_finish(flattening, error);
        job_unlock(job);
    }
    return rc;
}

static void finish_flatten(struct job *job, void *context, int rc)
{
    struct lvol_flattening *flattening = context;

    flattening->lvol->is_flattening = false;
    free(flattening);
}

static struct job *start_flatten(struct lvol_flattening *flattening, uint64_t rate,
                                 struct error *error)
{
    static const struct job_ops ops[] = {[LVOL_DECOUPLE] = {"flatten", run_flatten, finish_flatten},
                                         [LVOL_INFLATE] = {"inflate", run_flatten, finish_flatten}};
    struct job *job;

    if (lvol_flatten_start(flattening, error) < 0 ||
        !(job = job_create(&ops[flattening->how], flattening, error)))
        return NULL;
    if (job_use(job, &flattening->lvol->bdev, BDEV_CLAIM_NONE, error) < 0) {
        job_discard(job);
        return NULL;
    }
    flattening->job = job;
    job_set_rate(job, rate);
    job_set_total(job, flattening->bytes_left);
    return job_start(job, error) < 0 ? NULL : job;
}

static json_t *flatten(json_t *params, enum lvol_flatten how, struct error *error)
{
    bool background = false;
    struct lvol *lvol;
    const char *name;
    uint64_t rate = 0;

    if (!rpc_parse(params, error, REQUIRED("name", &name), OPTIONAL("bytes_per_sec", &rate),
                   OPTIONAL("background", &background)) ||
        check_job_rate(rate, error) < 0 || !(lvol = find_volume(name, error)))
        return NULL;
    if (lvol->is_flattening)
        return rpc_true_unless(
            fail(error, -EBUSY, "volume '%s' is being inflated or decoupled", lvol->bdev.alias));

    struct lvol_flattening *flattening = must_alloc(sizeof(*flattening));
    *flattening = (struct lvol_flattening){lvol, how};

    struct job *job = start_flatten(flattening, rate, error);
    if (!job) {
        free(flattening);
        return NULL;
    }
    lvol->is_flattening = true;
    return background ? job_to_json(job)
                      : rpc_true_unless(await_job(job, lvol->store->base->name, error));
}

/**
 * Make a volume thick, and independent of all snapshots. `background` returns the job.
 *
 * @returns Job | None: true when it is flattened or inflated; with `background`, the job at once
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_inflate)
{
    return flatten(params, LVOL_INFLATE, error);
}

/**
 * Make a volume independent of its nearest snapshot. `background` returns the job.
 *
 * @returns Job | None: true when it is flattened or inflated; with `background`, the job at once
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_decouple_parent)
{
    return flatten(params, LVOL_DECOUPLE, error);
}

struct check {
    struct lvol_check check;
    struct job *job;
    struct bdev *bdev; /* or else `path` */
    char *path;
    json_t *result; /* shared with the call, under the control lock */
};

static json_t *list_texts(const char *texts, size_t each, uint64_t count)
{
    json_t *list = json_array();

    for (uint64_t i = 0; i < MIN(count, LVOL_FINDINGS_KEPT); i++)
        json_array_append_new(list, text_to_json(texts + i * each));
    return list;
}

static json_t *describe_check(const struct lvol_check *check)
{
    const struct lvol_findings *findings = &check->findings;
    json_t *notes = json_array();
    const struct {
        bool applies;
        const char *text;
    } all_notes[] = {
        {findings->newer_format, "the format is newer: this version can only read the store, and "
                                 "checks only what it knows"},
        {findings->spare_super, "one copy of the superblock is damaged"},
        {findings->spare_catalog, "one copy of the catalog is out of date or damaged"},
        {findings->log_damaged, "a sector of the log is damaged, which can cost only writes from "
                                "the last second before a crash"},
    };

    for (size_t i = 0; i < ARRAY_SIZE(all_notes); i++)
        if (all_notes[i].applies)
            json_array_append_new(notes, json_string(all_notes[i].text));
    return json_pack(
        "{so si sI so so si sb sb so}", "name", text_to_json(findings->store_name), "volumes",
        findings->volumes, "damage_count", (json_int_t)findings->damage_count, "damage",
        list_texts(findings->damage[0], sizeof(findings->damage[0]), findings->damage_count),
        "damaged_volumes",
        list_texts(findings->damaged_volumes[0], LVOL_NAME_BYTES, findings->damaged_volume_count),
        "leaked_clusters", findings->leaked_clusters, "online", check->is_online, "repaired",
        check->has_repaired, "notes", notes);
}

static int pace_check(struct lvol_check *paced, uint64_t bytes)
{
    struct job *job = container_of(paced, struct check, check)->job;
    CONTROL_UNLOCKED("its rate limit");

    job_set_total(job, paced->total_bytes);
    return job_pace(job, bytes);
}

static int run_check(struct job *job, void *context, struct error *error)
{
    struct check *check = context;
    struct bdev_file_options file = {
        .name = CHECKED_NAME, .path = check->path, .read_only = !check->check.repairs};
    struct bdev *bdev = check->bdev;
    int rc = job_lock(job);

    if (rc < 0)
        return rc;
    if (bdev || (rc = bdev_aio_create(&file, &bdev, error)) == 0) {
        if ((rc = lvol_store_check(bdev, &check->check, error)) == 0)
            json_object_update_new(check->result, describe_check(&check->check));
        if (!check->bdev)
            bdev_remove(bdev);
    }
    job_unlock(job);
    return rc;
}

static void finish_check(struct job *job, void *context, int rc)
{
    struct check *check = context;

    json_decref(check->result);
    free(check->path);
    free(check);
}

/* On success the job owns `check`. */
static struct job *start_check(struct check *check, uint64_t rate, struct error *error)
{
    static const struct job_ops ops = {"check", run_check, finish_check};
    struct job *job = check->job = job_create(&ops, check, error);

    if (!job)
        return NULL;
    if (!check->bdev) {
        job_name_object(job, check->path);
    } else if (job_use(job, check->bdev, BDEV_CLAIM_NONE, error) < 0) {
        job_discard(job);
        return NULL;
    }
    job_set_rate(job, rate);
    return job_start(job, error) < 0 ? NULL : job;
}

/** @section Volume stores (volumes.md) */

/**
 * Look for damage in a store, open or not. The findings are from before a `repair`.
 *
 * With `guess`, the repair lets damaged volumes show the likeliest data, for good.
 *
 * @param bdev_name, lvs_name: The store, by one of these three
 * @param filename (path): The store, by one of these three
 * @returns Findings: when its job ends, what was found before any repair: name, volumes,
 *     damage_count, damage and damaged_volumes (the first 32 of each), leaked_clusters, notes,
 *     online, repaired
 * @python bdev_name
 */
RPC_METHOD_THAT(RPC_USES, bdev_lvol_check_lvstore)
{
    const char *name = NULL, *path = NULL, *store_name = NULL;
    struct lvol_check options = {.pace = pace_check};
    struct lvol_store *store = NULL;
    struct bdev *bdev = NULL;
    uint64_t rate = 0;

    if (!rpc_parse(params, error, OPTIONAL("bdev_name", &name), OPTIONAL("filename", &path),
                   OPTIONAL("lvs_name", &store_name), OPTIONAL("repair", &options.repairs),
                   OPTIONAL("guess", &options.guesses), OPTIONAL("bytes_per_sec", &rate)) ||
        check_job_rate(rate, error) < 0)
        return NULL;
    if (!!name + !!path + !!store_name != 1)
        return rpc_true_unless(
            fail(error, -EINVAL, "give either bdev_name or filename, or an open store's lvs_name"));
    if (options.guesses && !options.repairs)
        return rpc_true_unless(fail(error, -EINVAL, "'guess' needs 'repair'"));
    if ((name && !(bdev = bdev_find(name, error))) ||
        (store_name && !(store = find_store(NULL, store_name, error))))
        return NULL;

    if (store)
        bdev = store->base;

    struct check *check = must_alloc(sizeof(*check));
    json_t *result = json_object();
    *check =
        (struct check){options, NULL, bdev, path ? must_strdup(path) : NULL, json_incref(result)};

    struct job *job = start_check(check, rate, error);
    if (!job)
        finish_check(NULL, check, error->code);
    else if (await_job(job, bdev ? bdev->name : CHECKED_NAME, error) == 0)
        return result;
    json_decref(result);
    return NULL;
}
