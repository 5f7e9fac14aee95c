#include "perf/vm.h"

#include <linux/virtio_config.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "perf/scsi_probe.h"

#define PAGE_BYTES 4096
#define RECONNECT_PAUSE_US 20000
/* CPUs fetch lines in pairs, so what the two sides write is kept a pair apart. */
#define AREA_ALIGNMENT (2 * CACHE_LINE)

/* Offsets within the guest memory of one queue. */
struct layout {
    size_t driver_area, device_area, requests, buffers, total;
};

static int plan_layout(const struct options *options, struct layout *layout, struct error *error)
{
    unsigned size = options->ring_size;
    size_t driver_bytes = options->packed ? sizeof(uint32_t) : split_driver_area_bytes(size);
    size_t device_bytes = options->packed ? sizeof(uint32_t) : split_device_area_bytes(size);
    size_t requests_bytes =
        options->scsi ? scsi_requests_bytes(options->depth) : blk_requests_bytes(options->depth);
    size_t buffers_bytes = 0;

    int rc = workload_buffers_size(options, options->operand_count * options->queues,
                                   &buffers_bytes, error);
    layout->driver_area = align_up(size * DESCRIPTOR_BYTES, AREA_ALIGNMENT);
    layout->device_area = align_up(layout->driver_area + driver_bytes, AREA_ALIGNMENT);
    layout->requests = align_up(layout->device_area + device_bytes, AREA_ALIGNMENT);
    /* The extra page is room for stagger(). */
    layout->buffers = align_up(layout->requests + requests_bytes, PAGE_BYTES) + PAGE_BYTES;
    layout->total = layout->buffers + buffers_bytes;
    return rc;
}

/*
 * Real guests each have their own core. Here hundreds of rings share one, and at the same offset
 * in a page they would all compete for one set of its cache.
 */
static size_t stagger(unsigned ring_number)
{
    return ring_number * AREA_ALIGNMENT % PAGE_BYTES;
}

/* An idle queue needs no buffers. */
static size_t queue_offset(const struct options *options, const struct layout *layout,
                           unsigned index)
{
    size_t busy = MIN(index, options->queues);

    return busy * layout->total + (index - busy) * layout->buffers;
}

static unsigned idle_queues(const struct options *options)
{
    return options->scsi ? SCSI_FIRST_REQUEST_QUEUE : 0;
}

static unsigned index_on_device(const struct vm *vm, const struct options *options, unsigned index)
{
    return (index + idle_queues(options)) % vm->ring_count;
}

static int create_queue(struct vm *vm, const struct options *options, const struct layout *layout,
                        struct error *error)
{
    unsigned index = vm->ring_count++;
    struct queue *queue = &vm->queues[index];
    char *memory = vm->memory.base + queue_offset(options, layout, index);
    char *ring = memory + stagger(vm->index * options->queues + index);

    *queue = (struct queue){
        .depth = options->depth,
        .slots = must_alloc(options->depth * sizeof(struct slot)),
        .blk = blk_requests_at(ring + layout->requests, options->depth),
        .guest_shift = guest_memory_shift(&vm->memory),
        .stats = &vm->stats,
        .vm = vm,
        .areas = {ring, ring + layout->driver_area, ring + layout->device_area},
        .staging = must_alloc(options->ring_size * DESCRIPTOR_BYTES),
        .kick_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC),
        .call_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC),
    };
    if (options->scsi)
        queue->scsi = scsi_requests_at(ring + layout->requests, options);
    if (queue->kick_fd < 0 || queue->call_fd < 0)
        return fail(error, last_errno(), "cannot create an eventfd: %s", strerror(errno));
    if (options->packed)
        packed_init(&queue->packed, &queue->areas, options->ring_size, vm->event_idx,
                    queue->staging);
    else
        split_init(&queue->split, &queue->areas, options->ring_size, vm->event_idx, queue->staging);
    queue_set_interrupts(queue, options->packed, false);
    return 0;
}

static int create_queues(struct vm *vm, const struct options *options, const struct layout *layout,
                         struct error *error)
{
    unsigned count = options->queues + idle_queues(options);

    int rc = guest_memory_create(&vm->memory, queue_offset(options, layout, count),
                                 options->hugepages, error);
    vm->queues = must_alloc(count * sizeof(*vm->queues));
    while (rc == 0 && vm->ring_count < count)
        rc = create_queue(vm, options, layout, error);
    return rc;
}

static int create_workloads(struct vm *vm, const struct options *options,
                            const struct layout *layout, const struct disk_geometry *geometry,
                            struct error *error)
{
    int rc = 0;

    while (rc == 0 && vm->queue_count < options->queues) {
        unsigned index = vm->queue_count++;
        struct queue *queue = &vm->queues[index];
        char *buffers = vm->memory.base + queue_offset(options, layout, index) + layout->buffers;

        if (options->scsi)
            queue->scsi.sector_shift = __builtin_ctz(geometry->sector_bytes);
        rc = workload_init(&queue->workload, options, geometry, vm->index, index, options->queues,
                           error);
        for (unsigned slot = 0; rc == 0 && slot < queue->depth; slot++)
            workload_assign_buffer(&queue->workload, options, buffers, slot,
                                   &queue->slots[slot].io);
    }
    return rc;
}

static int check_scsi_queues(const struct vm *vm, const struct options *options,
                             struct error *error)
{
    if (options->queues + SCSI_FIRST_REQUEST_QUEUE <= vm->frontend.max_queues)
        return 0;
    return fail(error, -ENOTSUP, "--queues is %lu, SCSI needs 2 more, and the target offers %lu",
                options->queues, vm->frontend.max_queues);
}

static int choose_ring_features(struct vm *vm, const struct options *options, uint64_t *features,
                                struct error *error)
{
    uint64_t offered = vm->frontend.offered_features;

    if (!(offered & BIT(VIRTIO_F_VERSION_1)))
        return fail(error, -ENOTSUP, "the target does not offer virtio 1");
    if (options->packed && !(offered & BIT(VIRTIO_F_RING_PACKED)))
        return fail(error, -ENOTSUP,
                    "the target offers no packed rings; create the controller with packed_ring");
    if (!options->no_indirect && !(offered & BIT(VIRTIO_RING_F_INDIRECT_DESC)))
        return fail(error, -ENOTSUP,
                    "the target offers no indirect descriptors; try --no-indirect");
    vm->event_idx = !options->no_event_idx && (offered & BIT(VIRTIO_RING_F_EVENT_IDX));
    vm->inflight = vm->frontend.protocol_features & BIT(PROTOCOL_INFLIGHT_SHMFD);
    if (options->reconnect && !vm->inflight)
        return fail(error, -ENOTSUP, "--reconnect needs an in-flight record, and there is none");
    *features = BIT(VIRTIO_F_VERSION_1) | (options->packed ? BIT(VIRTIO_F_RING_PACKED) : 0) |
                (options->no_indirect ? 0 : BIT(VIRTIO_RING_F_INDIRECT_DESC)) |
                (vm->event_idx ? BIT(VIRTIO_RING_F_EVENT_IDX) : 0);
    return 0;
}

static int hand_over_queues(struct vm *vm, const struct options *options, uint64_t features,
                            struct error *error)
{
    struct frontend *frontend = &vm->frontend;
    int rc = 0;

    vm->features = features;
    /* As QEMU does: the features come twice, since they decide the record's format. */
    if (vm->inflight)
        rc = frontend_set_features(frontend, features, error);
    if (rc == 0 && vm->inflight)
        rc = frontend_share_inflight(frontend, &vm->record, vm->ring_count, options->ring_size,
                                     error);
    if (rc == 0)
        rc = frontend_set_features(frontend, features, error);
    if (rc == 0)
        rc = frontend_set_memory(frontend, &vm->memory, error);
    for (unsigned i = 0; rc == 0 && i < vm->ring_count; i++) {
        const struct queue *queue = &vm->queues[i];
        struct frontend_ring ring = {
            .index = index_on_device(vm, options, i),
            .size = options->ring_size,
            /* After a reconnect, a packed ring's place is in the in-flight record alone. */
            .base = options->packed ? PACKED_INITIAL_BASE : load_relaxed(&queue->split.used->idx),
            .areas = queue->areas,
            .kick_fd = queue->kick_fd,
            .call_fd = queue->call_fd,
        };
        rc = frontend_set_up_ring(frontend, &ring, error);
    }
    for (unsigned i = 0; rc == 0 && i < vm->ring_count; i++)
        rc = frontend_enable_ring(frontend, i, error);
    return rc < 0 ? rc : frontend_sync(frontend, error);
}

int vm_connect(struct vm *vm, const struct options *options, unsigned index, struct error *error)
{
    vm->path = options->operands[index];
    vm->index = index;
    vm->record.fd = -1;
    return frontend_connect(&vm->frontend, vm->path, options->timeout_seconds, error);
}

int vm_start(struct vm *vm, const struct options *options, struct error *error)
{
    uint64_t protocol_features =
        BIT(PROTOCOL_CONFIG) | (options->no_inflight ? 0 : BIT(PROTOCOL_INFLIGHT_SHMFD));
    struct disk_geometry geometry = {0};
    struct layout layout = {0};
    uint64_t features = 0;

    int rc = frontend_negotiate(&vm->frontend, protocol_features, error);
    if (rc == 0)
        rc = choose_ring_features(vm, options, &features, error);
    if (rc == 0)
        rc = options->scsi ? check_scsi_queues(vm, options, error)
                           : blk_probe(&vm->frontend, options, &geometry, &features, error);
    if (rc == 0)
        rc = plan_layout(options, &layout, error);
    if (rc == 0)
        rc = create_queues(vm, options, &layout, error);
    if (rc == 0)
        rc = hand_over_queues(vm, options, features, error);
    if (rc == 0 && options->scsi)
        rc = scsi_probe(&vm->queues[0], options, &geometry, error);
    return rc < 0 ? rc : create_workloads(vm, options, &layout, &geometry, error);
}

static int resume(struct vm *vm, const struct options *options, struct error *error)
{
    frontend_close(&vm->frontend);
    int rc = frontend_connect(&vm->frontend, vm->path, options->timeout_seconds, error);
    if (rc == 0)
        rc = frontend_negotiate(&vm->frontend, BIT(PROTOCOL_CONFIG) | BIT(PROTOCOL_INFLIGHT_SHMFD),
                                error);
    if (rc == 0 && (vm->features & ~vm->frontend.offered_features))
        rc = fail(error, -ENOTSUP, "the target has come back with fewer features");
    return rc < 0 ? rc : hand_over_queues(vm, options, vm->features, error);
}

int vm_reconnect(struct vm *vm, const struct options *options, struct error *error)
{
    uint64_t deadline = clock_ticks() + ticks_from_ns((uint64_t)(options->timeout_seconds * 1e9));
    int rc;

    /* A socket has its group and mode only a moment after it appears. */
    while ((rc = resume(vm, options, error)) == -ENOENT || rc == -ECONNREFUSED ||
           rc == -ECONNRESET || rc == -EACCES) {
        if (clock_ticks() > deadline)
            return fail(error, -ETIMEDOUT, "the target disconnected, and did not come back: %s",
                        strerror(-rc));
        usleep(RECONNECT_PAUSE_US);
    }
    for (unsigned i = 0; rc == 0 && i < vm->queue_count; i++)
        eventfd_write(vm->queues[i].kick_fd, 1);
    return rc;
}

int vm_stop(struct vm *vm, const struct options *options, struct error *error)
{
    for (unsigned i = 0; i < vm->ring_count; i++) {
        int rc = frontend_stop_ring(&vm->frontend, index_on_device(vm, options, i), error);
        if (rc < 0)
            return rc;
        if (queue_has_used(&vm->queues[i], options->packed))
            return fail(error, -EPROTO, "queue %u completed more requests than it was sent", i);
    }
    return 0;
}

void vm_destroy(struct vm *vm)
{
    frontend_close(&vm->frontend);
    close_fd(&vm->record.fd);
    for (unsigned i = 0; i < vm->ring_count; i++) {
        struct queue *queue = &vm->queues[i];
        close_fd(&queue->kick_fd);
        close_fd(&queue->call_fd);
        workload_destroy(&queue->workload);
        free(queue->slots);
        free(queue->staging);
    }
    free(vm->queues);
    guest_memory_destroy(&vm->memory);
}
