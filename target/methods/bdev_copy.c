/* The method that copies one bdev onto another, as a job. */
#include <stdlib.h>

#include "bdev/core/blank.h"
#include "bdev/jobs/copy.h"
#include "target/methods/jobs.h"

/** @section Jobs (jobs.md) */

static int run(struct job *job, void *copy, struct error *error)
{
    return copy_run(copy, error);
}

static void finish(struct job *job, void *copy, int rc)
{
    free(copy);
}

static const struct job_ops copy_ops = {"copy", run, finish};

/**
 * Start a job that copies one bdev onto another. `force` overwrites what that holds.
 *
 * @returns Job: the job
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_copy)
{
    const char *source_name, *target_name;
    struct bdev *source, *target;
    uint64_t rate = 0;
    bool force = false;
    struct job *job;

    if (!rpc_parse(params, error, REQUIRED("src_bdev", &source_name),
                   REQUIRED("dst_bdev", &target_name), OPTIONAL("bytes_per_sec", &rate),
                   OPTIONAL("force", &force)) ||
        check_job_rate(rate, error) < 0 || !(source = bdev_find(source_name, error)) ||
        !(target = bdev_find(target_name, error)) || copy_check_pair(source, target, error) < 0)
        return NULL;

    struct copy *copy = must_alloc(sizeof(*copy));
    if ((job = job_create(&copy_ops, copy, error))) {
        *copy = (struct copy){job, source, target, .length = source->size};
        job_set_total(job, copy->length);
        job_set_rate(job, rate);
        if (job_use(job, source, BDEV_CLAIM_READ, error) < 0 ||
            job_use(job, target, BDEV_CLAIM_EXCLUSIVE, error) < 0 ||
            (!force && bdev_check_blank(target, error) < 0))
            job_discard(job);
        else if (job_start(job, error) == 0)
            return job_to_json(job);
    }
    free(copy);
    return NULL;
}
