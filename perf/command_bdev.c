/* `ringway-perf bdev`: every reactor drives every disk, and the main thread keeps the time. */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/control.h"
#include "bdev/backends/nvme.h"
#include "perf/commands.h"
#include "perf/job.h"
#include "perf/stack.h"

struct load {
    struct run *run;
    struct bdev **disks;
    struct bdev_user *users;
    struct job *jobs; /* those of disk 0, then those of disk 1, and so on */
    unsigned job_count;
};

/* The messages of base/ and bdev/ leave it to their reader to name the errno. */
static int name_errno(int rc, struct error *error)
{
    if (rc == 0 || rc == -EINVAL)
        return rc;
    struct error cause = *error;
    return fail(error, rc, "%s (%s)", cause.text, strerror(-rc));
}

int start_polling_reactors(cpu_set_t cpus, struct error *error)
{
    int current = sched_getcpu();

    if (!CPU_COUNT(&cpus))
        CPU_SET(MAX(current, 0), &cpus);
    return name_errno(reactors_start(&cpus, true, error), error);
}

static struct bdev **stack_disks(const struct load *load, unsigned index)
{
    return load->disks + index * MAX(load->run->options->split, 1);
}

static int create_jobs(struct load *load, struct error *error)
{
    struct run *run = load->run;
    size_t buffers_bytes;

    int rc =
        workload_buffers_size(run->options, run->disk_count * reactor_count, &buffers_bytes, error);
    for (unsigned i = 0; rc == 0 && i < run->options->operand_count; i++)
        rc = name_errno(stack_create(run->options, i, stack_disks(load, i), error), error);
    for (unsigned disk = 0; rc == 0 && disk < run->disk_count; disk++) {
        struct bdev *bdev = load->disks[disk];
        run->disks[disk].name = must_strdup(bdev->name);
        load->users[disk] = (struct bdev_user){
            .name = "ringway-perf",
            .claim = bdev->read_only ? BDEV_CLAIM_READ : BDEV_CLAIM_EXCLUSIVE,
            .removed = bdev_close,
        };
        rc = bdev_open(bdev, &load->users[disk], error);
        for (unsigned i = 0; rc == 0 && i < reactor_count; i++)
            rc = job_init(&load->jobs[load->job_count++], run, bdev, disk, reactors[i],
                          buffers_bytes, error);
    }
    return rc;
}

static void call_jobs(struct load *load, void (*function)(void *))
{
    for (struct job *job = load->jobs; job < load->jobs + load->job_count; job++)
        reactor_call(job->reactor, function, job);
}

static bool any_in_flight(const struct load *load)
{
    for (unsigned i = 0; i < load->job_count; i++) {
        if (load_acquire(&load->jobs[i].in_flight))
            return true;
    }
    return false;
}

static int first_failure(const struct load *load, struct error *error)
{
    for (const struct job *job = load->jobs; job < load->jobs + load->job_count; job++) {
        if (load_acquire(&job->error.code)) {
            *error = job->error;
            return blame(error, job->bdev->name);
        }
    }
    return 0;
}

static void follow_schedule(struct load *load)
{
    uint64_t ios = 0;

    for (unsigned i = 0; i < load->job_count; i++)
        ios += stats_ios(&load->jobs[i].stats);
    enum run_order order = run_tick(load->run, ios);
    if (order != RUN_GO_ON)
        call_jobs(load, order == RUN_DRAIN ? job_drain : job_reset_stats);
}

/* Runs the workloads until they have nothing left. After a stall, requests are still in flight. */
static int drive(struct load *load, bool timed, struct error *error)
{
    const struct timespec period = timespec_from_ns(RUN_TICK_MS * NS_PER_MS);
    uint64_t deadline = UINT64_MAX;

    call_jobs(load, job_fill);
    for (unsigned ticks = 1; any_in_flight(load) && clock_ticks() < deadline; ticks++) {
        nanosleep(&period, NULL);
        if (timed)
            follow_schedule(load);
        if (ticks % RUN_TICKS_PER_STALL_CHECK == 0)
            call_jobs(load, job_check_stalls);
        if (deadline == UINT64_MAX && first_failure(load, error) < 0) {
            call_jobs(load, job_drain);
            deadline = clock_ticks() + ticks_from_seconds(load->run->options->timeout_seconds);
        }
    }
    return first_failure(load, error);
}

static int measure(struct load *load, struct error *error)
{
    uint64_t end_ticks = 0;

    run_start(load->run);
    int rc = drive(load, true, error);
    if (rc < 0)
        return rc;
    for (unsigned i = 0; i < load->job_count; i++) {
        end_ticks = MAX(end_ticks, load->jobs[i].last_completion_ticks);
        stats_merge(&load->run->disks[i / reactor_count].stats, &load->jobs[i].stats);
    }
    run_finish(load->run, end_ticks);
    return 0;
}

static int read_back(struct load *load, struct error *error)
{
    for (unsigned i = 0; i < load->job_count; i++) {
        struct workload *workload = &load->jobs[i].workload;
        workload_start_read_back(workload);
        load->run->disks[i / reactor_count].blocks_read_back += workload->remaining;
    }
    return drive(load, false, error);
}

int command_bdev(struct run *run, struct error *error)
{
    /* Static, because it must outlive this call if a device never gives its requests back. */
    static struct load load;

    int rc = start_polling_reactors(run->options->cpus, error);
    if (rc < 0)
        return rc;
    run_add_disks(run, run->options->operand_count * MAX(run->options->split, 1));
    load = (struct load){
        .run = run,
        .disks = must_alloc(run->disk_count * sizeof(*load.disks)),
        .users = must_alloc(run->disk_count * sizeof(*load.users)),
        .jobs = must_alloc(run->disk_count * reactor_count * sizeof(*load.jobs)),
    };
    control_lock();
    bdevs_start();
    rc = create_jobs(&load, error);
    if (rc == 0)
        rc = measure(&load, error);
    if (rc == 0 && run->options->verify)
        rc = read_back(&load, error);
    if (any_in_flight(&load))
        return rc;
    for (unsigned i = 0; i < run->disk_count && load.users[i].bdev; i++)
        bdev_close(&load.users[i]);
    for (unsigned i = 0; i < run->options->operand_count; i++)
        stack_destroy(stack_disks(&load, i));
    nvme_drives_detach_all();
    bdevs_stop();
    control_unlock();
    reactors_stop();
    for (unsigned i = 0; i < load.job_count; i++)
        job_destroy(&load.jobs[i]);
    free(load.jobs);
    free(load.users);
    free(load.disks);
    return rc;
}
