/*
 * One reactor's load on one NVMe queue pair, with no bdev in between. The main thread creates and
 * destroys it, and reaches a running one through reactor_call().
 */
#pragma once

#include "nvme/pcie/controller.h"
#include "perf/run.h"
#include "perf/workload.h"

struct pair {
    struct poller poller;
    struct nvme_queue *queue;
    struct nvme_request request; /* the fields that never change */
    struct workload workload;
    struct pair_io *ios, *unsent;
    unsigned active; /* requests that have not retired */
    uint64_t last_completion_ticks;
    struct error error; /* the first failure, after which the pair drains */
    struct stats stats;

    const struct run *run;
    const struct nvme_namespace *ns;
    void *buffers;
    size_t buffers_bytes;
} CACHE_ALIGNED;

/* Whatever this returns, call pair_destroy(). */
int pair_init(struct pair *pair, const struct run *run, unsigned disk, unsigned reactor,
              const struct nvme_controller *controller, const struct nvme_namespace *ns,
              struct error *error);
void pair_destroy(struct pair *pair, unsigned reactor);

/* These run on the reactor. */
void pair_fill(struct pair *pair);
void pair_check_stalls(struct pair *pair);
