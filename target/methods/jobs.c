/* Methods about jobs of any kind. */
#include "target/methods/jobs.h"

#include "base/clock.h"
#include "target/objects/commit.h"
#include "target/objects/sync.h"
#include "target/rpc/reasons.h"
#include "target/rpc/wait.h"

/** @section Jobs (jobs.md) */

#define TIMEOUT_MS_MAX 3600000

static void commit(void)
{
    objects_commit_found(false);
}

__attribute__((constructor)) static void observe_jobs(void)
{
    job_commit_hook = commit;
}

json_t *job_to_json(struct job *job)
{
    static const char *const states[] = {"running", "cancelling", "done", "failed", "cancelled"};
    json_t *objects = json_array(), *failure = NULL;
    struct job_info info;

    job_describe(job, &info);
    for (unsigned i = 0; i < info.object_count; i++)
        json_array_append_new(objects, text_to_json(info.objects[i]));
    if (info.error.code) {
        failure = describe_reason(&info.error);
        json_object_set_new(failure, "code", json_integer(rpc_error_code(&info.error)));
        json_object_set_new(failure, "message", text_to_json(info.error.text));
    }
    return json_pack("{sI ss so ss sI sI sI sI sI sI so*}", "id", (json_int_t)info.id, "kind",
                     info.kind, "objects", objects, "state", states[info.state], "done_bytes",
                     (json_int_t)info.done_bytes, "total_bytes", (json_int_t)info.total_bytes,
                     "bytes_per_sec", (json_int_t)info.bytes_per_second, "started_ms",
                     (json_int_t)info.started_ms, "elapsed_ms",
                     (json_int_t)(info.elapsed_ns / NS_PER_MS), "idle_ms",
                     (json_int_t)(info.idle_ns / NS_PER_MS), "error", failure);
}

int rpc_await_job(struct job *job, struct error *error)
{
    struct job_info info;

    job_hold(job);
    while (!job_has_ended(job) && rpc_wait_for_change(UINT64_MAX))
        ;
    job_describe(job, &info);
    job_put(job);
    if (info.state < JOB_DONE)
        return fail(error, -ECANCELED, "job %lu (%s) is cut short: the daemon is stopping", info.id,
                    info.kind);
    if (info.error.code)
        *error = info.error;
    return info.error.code;
}

int check_job_rate(uint64_t bytes_per_second, struct error *error)
{
    if (bytes_per_second > JOB_RATE_MAX)
        return fail(error, -EINVAL, "bytes_per_sec is at most %llu; 0 means no limit",
                    JOB_RATE_MAX);
    return 0;
}

/**
 * List the jobs that run or have ended lately, or one.
 *
 * @param timeout: ms to wait for that job's end, up to an hour
 * @returns list[Job]: a list of [jobs](jobs.md#methods)
 * @python id as job_id
 */
RPC_METHOD(job_get_jobs)
{
    uint64_t id = UINT64_MAX;
    uint32_t timeout_ms = 0;
    struct job *job = NULL;

    if (!rpc_parse(params, error, OPTIONAL("id", &id), OPTIONAL("timeout", &timeout_ms)))
        return NULL;
    if (timeout_ms > TIMEOUT_MS_MAX || (timeout_ms && id == UINT64_MAX))
        return rpc_true_unless(
            fail(error, -EINVAL, "'timeout' needs an 'id', is in ms, and is at most an hour"));
    if (id == UINT64_MAX) {
        json_t *list = json_array();

        while ((job = job_next(job)))
            json_array_append_new(list, job_to_json(job));
        return list;
    }

    uint64_t deadline = clock_ns() + timeout_ms * NS_PER_MS;
    if (!(job = job_find(id, error)))
        return NULL;
    job_hold(job);
    while (!job_has_ended(job) && rpc_wait_for_change(deadline))
        ;

    json_t *list = json_pack("[o]", job_to_json(job));
    job_put(job);
    return list;
}

/* These two claim nothing and wait for nothing, so they work while the job's storage hangs. */

/**
 * Ask a job to end. It does not wait for that.
 *
 * @returns None: true, at once. The job ends when its requests in flight have
 * @python id as job_id
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, job_cancel)
{
    struct job *job;
    uint64_t id;

    if (!rpc_parse(params, error, REQUIRED("id", &id)) || !(job = job_find(id, error)))
        return NULL;
    job_cancel(job, "job_cancel was called");
    return json_true();
}

/**
 * Change a job's rate limit. 0 removes it.
 *
 * @python id as job_id, bytes_per_sec
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, job_set_rate)
{
    uint64_t id, rate;
    struct job *job;

    if (!rpc_parse(params, error, REQUIRED("id", &id), REQUIRED("bytes_per_sec", &rate)) ||
        check_job_rate(rate, error) < 0 || !(job = job_find(id, error)))
        return NULL;
    if (job_has_ended(job))
        return rpc_true_unless(fail(error, -EINVAL, "job %lu has ended", id));
    job_set_rate(job, rate);
    return json_true();
}
