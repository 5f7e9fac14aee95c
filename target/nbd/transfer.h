/*
 * A transfer is an import or an export: a job whose client moves the data, over NBD. Its export has
 * no socket, and gets its connections from the RPC server. The client keeps the first one open
 * until it has reported the outcome, so the job fails if the client dies.
 *
 * These functions need the control lock, unless they say otherwise.
 */
#pragma once

#include "bdev/jobs/job.h"
#include "target/nbd/export.h"

struct transfer_options {
    struct bdev *bdev;
    struct bdev *since; /* may be NULL; see struct nbd_export_options */
    uint64_t bytes_per_second;

    /* The rest are for an import, whose bdev nobody else can open. */
    /*
     * Between job_lock() and job_unlock(), when the last request has ended. It is given the
     * client's outcome, and returns the job's. It is not called if one of the bdevs is being
     * removed.
     */
    int (*conclude)(void *context, int rc, struct error *error);
    void (*release)(void *context); /* when the job ends, or does not start */
    void *context;
};

/*
 * Starts a transfer, with a claim on the bdev's stack. The job is good until the lock is next given
 * up.
 */
int transfer_start(const struct transfer_options *options, struct job **job, struct error *error);
/* Returns the job of a transfer that has no outcome yet, or NULL with `error` filled. */
struct job *transfer_find(uint64_t job_id, struct error *error);
/* Returns whether a transfer reads or writes this bdev. */
bool transfer_has(const struct bdev *bdev);
/* Reports the outcome, which is NULL for success. The job ends a little later. */
void transfer_end(uint64_t job_id, const struct error *failure);
/* Takes over a connected socket, or -1. It runs without the control lock. */
void transfer_take_client(int fd, uint64_t job_id);
