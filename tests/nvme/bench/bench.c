/*
 * Drives one queue pair of the simulated controller, for callgrind to count. All that the driver
 * does happens inside counted_turn(), and the simulator runs between the calls.
 *
 * usage: nvme-bench IOS DEPTH BATCH BYTES REGIONS
 * The drive ends BATCH commands between two polls. The buffers are spread over REGIONS regions.
 */
#include <stdio.h>
#include <stdlib.h>

#include "base/dma.h"
#include "nvme/pcie/controller.h"
#include "tests/nvme/sim/sim.h"

#define BLOCKS 8192

static struct {
    struct sim *sim;
    struct nvme_queue *queue;
    unsigned long ios, depth, batch, bytes, regions;
    unsigned long started, ended, failed, sim_doorbells;
    struct iovec buffers[NVME_QUEUE_DEPTH_MAX], *idle[NVME_QUEUE_DEPTH_MAX];
    unsigned idle_count;
} bench;

static void done(void *buffer, int status, uint32_t result)
{
    bench.idle[bench.idle_count++] = buffer;
    bench.failed += status != 0;
}

static __attribute__((noinline)) void counted_turn(void)
{
    while (bench.idle_count && bench.started < bench.ios) {
        struct iovec *buffer = bench.idle[--bench.idle_count];
        struct nvme_request request = {.opcode = NVME_READ,
                                       .nsid = 1,
                                       .blocks = bench.bytes / 512,
                                       .first_block = bench.started++ % (BLOCKS / 2),
                                       .iov = buffer,
                                       .iov_count = 1};

        /* Hidden from the optimiser, so that it cannot specialise the driver for this caller. */
        __asm__ volatile("" : "+m"(request));
        ASSERT(nvme_queue_submit(bench.queue, &request, buffer) == 0);
    }
    nvme_queue_ring(bench.queue);
    bench.ended += nvme_queue_reap(bench.queue);
}

/* Holding the lock keeps the simulator's own thread out, so that every run counts the same. */
static void run(void *unused)
{
    sim_lock();
    sim_step(bench.sim, 0);
    bench.sim->doorbell_writes = 0;
    while (bench.ended < bench.ios) {
        counted_turn();
        sim_step(bench.sim, bench.batch);
    }
    bench.sim_doorbells = bench.sim->doorbell_writes;
    sim_unlock();
}

static int start(struct nvme_controller **controller, struct error *error)
{
    cpu_set_t cpus;

    CPU_ZERO(&cpus);
    CPU_SET(sched_getcpu(), &cpus);
    bench.sim = sim_new("0000:01:00.0");
    bench.sim->mdts = 8;
    bench.sim->sgl = bench.sim->moves_data = 0;
    sim_set_namespace(bench.sim, 1, (struct sim_namespace){BLOCKS, 9});
    return reactors_start(&cpus, false, error)
               ?: nvme_controller_open(sim_open(bench.sim), 0, NULL, controller, error);
}

int main(int argc, char **argv)
{
    unsigned long *arguments[] = {&bench.ios, &bench.depth, &bench.batch, &bench.bytes,
                                  &bench.regions};
    struct nvme_controller *controller;
    struct error error;
    bool valid = argc == 1 + ARRAY_SIZE(arguments);

    for (int i = 1; valid && i < argc; i++)
        valid = (*arguments[i - 1] = strtoul(argv[i], NULL, 10)) > 0;
    if (!valid || bench.depth > NVME_QUEUE_DEPTH_MAX || bench.bytes % 512 || bench.bytes > MIB ||
        bench.regions > 1024) {
        fputs("usage: nvme-bench IOS DEPTH(..512) BATCH BYTES(512..1M) REGIONS(..1024)\n", stderr);
        return 2;
    }
    if (start(&controller, &error) < 0) {
        fprintf(stderr, "nvme-bench: %s\n", error.text);
        return 1;
    }
    for (unsigned long region = 0; region < bench.regions; region++) {
        char *memory = dma_alloc(bench.depth * bench.bytes);

        for (unsigned long i = 0; i < bench.depth; i++)
            if (i * bench.regions / bench.depth == region) {
                bench.buffers[i] = (struct iovec){memory + i * bench.bytes, bench.bytes};
                bench.idle[bench.idle_count++] = &bench.buffers[i];
            }
    }
    bench.queue = controller->queues[0];
    bench.queue->done = done;
    reactor_call(reactors[0], run, NULL);
    printf("{\"ios\": %lu, \"doorbell_writes\": %lu, \"doorbell_writes_seen\": %lu}\n", bench.ended,
           bench.queue->doorbell_writes, bench.sim_doorbells);
    nvme_controller_close(controller);
    reactors_stop();
    fputs(sim_iommu.first_violation, stderr);
    return bench.failed || sim_iommu.violations;
}
