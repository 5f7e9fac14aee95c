/* For methods that start a job (bdev/jobs/job.h). All of this runs with the control lock. */
#pragma once

#include "bdev/jobs/job.h"
#include "target/rpc/method.h"

/* Describes a job as job_get_jobs lists it. */
json_t *job_to_json(struct job *job);
/*
 * Waits for the job's end, and returns its result. It gives up the lock meanwhile, and the call's
 * claims for good, so it holds up no other call. It has no deadline, but ends when the daemon
 * stops.
 */
int rpc_await_job(struct job *job, struct error *error);
/* Checks a `bytes_per_sec` parameter. */
int check_job_rate(uint64_t bytes_per_second, struct error *error);
