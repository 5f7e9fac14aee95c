/*
 * Passthrough bdevs. The kernel does not retry these commands, so we do.
 *
 * A ring either polls the drive or waits for its interrupts. Each bdev has one that waits on each
 * reactor, and where there are poll queues, one that polls. Only reads and writes go to that one:
 * older kernels cannot poll for a command that has no data.
 */
#include <liburing.h>
#include <linux/nvme_ioctl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>

#include "base/clock.h"
#include "base/log.h"
#include "bdev/backends/nvme/generic.h"
#include "bdev/backends/nvme/namespace.h"

#define DEPTH 256
#define RANGE_PAGES_BYTES ((size_t)DEPTH * NVME_PAGE)
#define REAP_BATCH 128
/*
 * How long the kernel may take over a reset, during which it fails or cancels our commands. A
 * remote namespace is waited for until the kernel gives it up, as its block device would be.
 */
#define OUTAGE_NS_MAX (120 * NS_PER_S)
/*
 * A command that meets a frozen or full queue goes to a kernel worker, which on Linux 6.1 can fail
 * to pin a good buffer. One that finds no path is called invalid, and a path may be back before we
 * look. Nothing has reached the drive in either case. A bad command fails after these tries.
 */
#define FAULTS_MAX 50

struct ring {
    struct io_uring uring;
    struct poller poller;
    struct passthrough *owner;
    struct backlog backlog;
    unsigned in_flight;
    bool polled;
    /*
     * A page for each discard in flight. Some drives fetch 4 KiB of ranges however few there are,
     * and the kernel maps for them only the page that holds the first. The length that we give
     * stays exact, since the kernel may use an SGL, and a drive may refuse one that is too long.
     */
    char *range_pages;
    unsigned ranges_in_use;
    uint8_t free_ranges[DEPTH]; /* from `ranges_in_use` on; a stack */
} CACHE_ALIGNED;

struct passthrough {
    struct namespace_bdev disk;
    struct generic_device device;
    enum uring_cmd_polling polling; /* as asked for */
    char *range_pages;              /* for the rings that wait */
    unsigned ring_count;
    struct ring rings[]; /* those that wait, by reactor, then those that poll */
};

/* In the request's scratch. */
struct attempt {
    struct nvme_range *range;
    struct iovec zeros;
    uint64_t outage_end_ticks;
    uint32_t failures, faults;
};

static struct passthrough *passthrough_of(const struct bdev *bdev)
{
    return container_of(bdev, struct passthrough, disk.bdev);
}

#if defined(IORING_SETUP_SQE128) && defined(NVME_URING_CMD_IO)

static int init_uring(struct io_uring *uring, bool polled)
{
    return io_uring_queue_init(
        DEPTH, uring,
        IORING_SETUP_SQE128 | IORING_SETUP_CQE32 |
            (polled ? IORING_SETUP_IOPOLL : IORING_SETUP_COOP_TASKRUN | IORING_SETUP_TASKRUN_FLAG));
}

static void prepare(struct io_uring_sqe *sqe, const struct passthrough *owner, struct bdev_io *io)
{
    struct attempt *attempt = bdev_io_scratch(io, struct attempt);
    struct nvme_request request = namespace_request(&owner->disk, io, &attempt->zeros);
    struct nvme_uring_cmd command = {request.opcode, .nsid = request.nsid};
    bool has_data = request.opcode == NVME_READ || request.opcode == NVME_WRITE;
    bool vectored = has_data && request.iov_count > 1;
    uint32_t dwords[3];

    nvme_request_encode(&request, dwords);
    command.cdw10 = dwords[0];
    command.cdw11 = dwords[1];
    command.cdw12 = dwords[2];
    if (has_data) {
        command.addr = vectored ? (uintptr_t)request.iov : (uintptr_t)request.iov[0].iov_base;
        command.data_len = vectored ? request.iov_count : io->length;
    } else if (io->op == BDEV_DISCARD) {
        *attempt->range = (struct nvme_range){0, request.blocks, request.first_block};
        command.addr = (uintptr_t)attempt->range;
        command.data_len = sizeof(*attempt->range);
    }
    memset(sqe, 0, sizeof(*sqe));
    sqe->opcode = IORING_OP_URING_CMD;
    sqe->fd = owner->device.fd;
    sqe->cmd_op = vectored ? NVME_URING_CMD_IO_VEC : NVME_URING_CMD_IO;
    sqe->user_data = (uintptr_t)io;
    memcpy((char *)sqe + offsetof(struct io_uring_sqe, cmd), &command, sizeof(command));
}

#else /* The headers are older than Linux 5.19. */

static int init_uring(struct io_uring *uring, bool polled)
{
    return -ENOTSUP;
}

static void prepare(struct io_uring_sqe *sqe, const struct passthrough *owner, struct bdev_io *io)
{
}

#endif

static bool try_to_queue(struct ring *ring, struct bdev_io *io)
{
    struct io_uring_sqe *sqe = ring->in_flight < DEPTH ? io_uring_get_sqe(&ring->uring) : NULL;

    if (!sqe)
        return false;
    if (unlikely(io->op == BDEV_DISCARD))
        bdev_io_scratch(io, struct attempt)->range =
            (void *)(ring->range_pages + ring->free_ranges[ring->ranges_in_use++] * NVME_PAGE);
    prepare(sqe, ring->owner, io);
    ring->in_flight++;
    return true;
}

static void submit(struct bdev *bdev, struct bdev_io *io)
{
    struct passthrough *owner = passthrough_of(bdev);
    bool polled = owner->device.has_poll_queues && (io->op == BDEV_READ || io->op == BDEV_WRITE);
    struct ring *ring = &owner->rings[polled * reactor_count + reactor_self->index];

    *bdev_io_scratch(io, struct attempt) = (struct attempt){0};
    if (unlikely(owner->disk.needless_ops & BIT(io->op)))
        bdev_complete(io, 0);
    else if (unlikely(ring->backlog.ready.first || !try_to_queue(ring, io)))
        bdev_io_list_push(&ring->backlog.ready, io);
}

static COLD void command_failed(struct ring *ring, struct bdev_io *io, int status)
{
    struct attempt *attempt = bdev_io_scratch(io, struct attempt);
    const struct generic_device *device = &ring->owner->device;
    enum generic_reach reach = generic_reach(device);
    bool again;

    /* Without CAP_SYS_ADMIN, Linux passes only what the drive's log of commands lists. */
    if (status == -EACCES && io->op == BDEV_DISCARD) {
        bdev_complete(io, 0);
        return;
    }
    if (reach == GENERIC_REMOVED) {
        status = -ENODEV;
        again = false;
    } else if (status == -EINTR || status == -EAGAIN || status == -ENOMEM || status == -ENODEV ||
               (status == -EINVAL && reach == GENERIC_NO_PATH) ||
               (status_is_transient(status) && NVME_STATUS_IS_PATH(status))) {
        if (!attempt->outage_end_ticks)
            attempt->outage_end_ticks = reactor_self->now + ticks_from_ns(OUTAGE_NS_MAX);
        again = device->is_remote || reactor_self->now < attempt->outage_end_ticks;
    } else if (namespace_gives_up_zeroes(&ring->owner->disk, io, &attempt->zeros, status)) {
        again = true;
    } else if (status == -EFAULT || status == -EINVAL) {
        again = attempt->faults++ < FAULTS_MAX;
    } else {
        again =
            status_is_transient(status) && attempt->failures++ < load_relaxed(&bdev_nvme_retries);
    }
    if (again)
        backlog_retry_later(&ring->backlog, io);
    else
        namespace_fail(&ring->owner->disk, io, status);
}

static unsigned ring_poll(struct poller *poller)
{
    struct ring *ring = container_of(poller, struct ring, poller);
    struct io_uring_cqe *cqes[REAP_BATCH];
    int submitted = 0;

    backlog_wake(&ring->backlog);
    while (ring->backlog.ready.first && try_to_queue(ring, ring->backlog.ready.first))
        bdev_io_list_pop(&ring->backlog.ready);
    if (!ring->in_flight)
        return 0;
    if (ring->polled)
        reactor_keep_polling();
    /* On a polled ring, the same call also looks at the drive's completion queue. */
    if (io_uring_sq_ready(&ring->uring) || ring->polled)
        submitted = io_uring_submit(&ring->uring);

    unsigned reaped = io_uring_peek_batch_cqe(&ring->uring, cqes, REAP_BATCH);
    for (unsigned i = 0; i < reaped; i++) {
        struct bdev_io *io = io_uring_cqe_get_data(cqes[i]);

        if (unlikely(io->op == BDEV_DISCARD))
            ring->free_ranges[--ring->ranges_in_use] =
                ((char *)bdev_io_scratch(io, struct attempt)->range - ring->range_pages) /
                NVME_PAGE;
        if (likely(cqes[i]->res == 0))
            bdev_complete(io, 0);
        else
            command_failed(ring, io, cqes[i]->res);
    }
    io_uring_cq_advance(&ring->uring, reaped);
    ring->in_flight -= reaped;
    return reaped + MAX(submitted, 0);
}

static uint64_t ring_prepare_sleep(struct poller *poller)
{
    struct ring *ring = container_of(poller, struct ring, poller);

    if (io_uring_sq_ready(&ring->uring) || io_uring_cq_ready(&ring->uring))
        return 0;
    return backlog_sleep_ticks(&ring->backlog, ring->in_flight && ring->polled);
}

/* Only a real command shows whether the kernel takes them. What the drive says does not matter. */
static int probe(struct passthrough *owner)
{
    struct iovec iov = {must_alloc(owner->disk.bdev.block_size), owner->disk.bdev.block_size};
    struct bdev_io io = {.op = BDEV_READ, .iov = &iov, .iov_count = 1, .length = iov.iov_len};
    struct io_uring_cqe *cqe;
    struct io_uring uring;
    int rc = init_uring(&uring, owner->device.has_poll_queues);

    if (rc == 0) {
        prepare(io_uring_get_sqe(&uring), owner, &io);
        if ((rc = io_uring_submit(&uring)) >= 0)
            while ((rc = io_uring_wait_cqe(&uring, &cqe)) == -EINTR || rc == -EAGAIN)
                ;
        if (rc == 0)
            rc = MIN(cqe->res, 0);
        io_uring_queue_exit(&uring);
    }
    free(iov.iov_base);
    return rc;
}

static int start_rings(struct passthrough *owner, struct error *error)
{
    int rc = probe(owner);

    /* Linux 5.19 and 6.0 take commands, but cannot poll for them. */
    if (rc == -EOPNOTSUPP && owner->device.has_poll_queues) {
        owner->device.has_poll_queues = false;
        rc = probe(owner);
    }
    if (rc == -EACCES)
        return fail(error, rc,
                    "'%s' takes commands only with CAP_SYS_ADMIN, since the drive has no log of "
                    "their effects; use bdev_uring_create on %s",
                    owner->device.path, owner->device.block.path);
    if (rc < 0)
        return fail(error, rc,
                    "'%s' takes no io_uring commands, which need Linux 5.19 and its headers; use "
                    "bdev_uring_create on %s",
                    owner->device.path, owner->device.block.path);
    if (!(owner->range_pages = pages_alloc(reactor_count * RANGE_PAGES_BYTES)))
        return fail(error, -ENOMEM, "no memory is left for '%s'", owner->device.path);
    for (; owner->ring_count < reactor_count << owner->device.has_poll_queues;
         owner->ring_count++) {
        struct reactor *reactor = reactors[owner->ring_count % reactor_count];
        struct ring *ring = &owner->rings[owner->ring_count];

        ring->polled = owner->ring_count >= reactor_count;
        ring->range_pages = owner->range_pages + reactor->index * RANGE_PAGES_BYTES;
        for (unsigned i = 0; i < DEPTH; i++)
            ring->free_ranges[i] = i;
        if ((rc = init_uring(&ring->uring, ring->polled)) == 0 &&
            (rc = reactor_watch(reactor, ring->uring.ring_fd)) < 0)
            io_uring_queue_exit(&ring->uring);
        if (rc < 0)
            return fail(error, rc, "cannot set up an io_uring for '%s'", owner->device.path);
        ring->owner = owner;
        ring->poller = (struct poller){ring_poll, ring_prepare_sleep};
        reactor_add_poller(reactor, POLL_DEVICE, &ring->poller);
    }
    return 0;
}

static void release(struct passthrough *owner)
{
    for (unsigned i = 0; i < owner->ring_count; i++) {
        struct reactor *reactor = reactors[i % reactor_count];
        struct ring *ring = &owner->rings[i];

        reactor_remove_poller(reactor, &ring->poller);
        ASSERT(!ring->in_flight);
        reactor_unwatch(reactor, ring->uring.ring_fd);
        io_uring_queue_exit(&ring->uring);
    }
    pages_free(owner->range_pages, reactor_count * RANGE_PAGES_BYTES);
    generic_close(&owner->device);
    free(owner);
}

static void destroy(struct bdev *bdev)
{
    struct passthrough *owner = passthrough_of(bdev);
    struct error error;

    if (!bdev->read_only && owner->device.identity.volatile_cache &&
        generic_flush(&owner->device, &error) < 0)
        log_error("bdev '%s' is deleted unflushed: %s", bdev->name, error.text);
    release(owner);
}

static void look_for_removal(struct bdev *bdev, struct bdev_finding *finding)
{
    const struct generic_device *device = &passthrough_of(bdev)->device;

    if (generic_reach(device) == GENERIC_REMOVED)
        bdev_finding_raise(finding, BDEV_MISSING, "device_gone", "the device '%.160s' has gone",
                           device->path);
}

const struct bdev_ops bdev_uring_cmd_ops = {"uring_cmd", "NVMe passthrough disk", submit, destroy,
                                            .probe = look_for_removal};

/* Linux 6.1 can crash in bio_poll() when we poll. 6.12 is the oldest that the tests have run. */
static bool kernel_polls_safely(void)
{
    struct utsname system;

    return uname(&system) == 0 && strverscmp(system.release, "6.12") >= 0;
}

int bdev_uring_cmd_create(const struct bdev_file_options *options, struct bdev **created,
                          struct error *error)
{
    return bdev_uring_cmd_create_with(options, URING_CMD_POLL_IF_SAFE, created, error);
}

int bdev_uring_cmd_create_with(const struct bdev_file_options *options,
                               enum uring_cmd_polling polling, struct bdev **created,
                               struct error *error)
{
    struct generic_device device;
    int rc;

    if ((rc = bdev_check_name(options->name, error)) < 0 ||
        (rc = generic_open(&device, options->path, options->identity, options->read_only, error)) <
            0)
        return rc;

    struct passthrough *owner =
        must_alloc(sizeof(*owner) + 2 * reactor_count * sizeof(struct ring));
    struct bdev *bdev = &owner->disk.bdev;
    owner->device = device;
    owner->polling = polling;
    owner->device.has_poll_queues &=
        polling == URING_CMD_POLL_IF_SAFE ? kernel_polls_safely() : polling == URING_CMD_POLL;
    bdev->ops = &bdev_uring_cmd_ops;
    bdev->read_only = options->read_only;
    namespace_bdev_init(&owner->disk, &device.identity, &device.geometry, device.max_transfer_bytes,
                        device.numa_node);
    /* Linux would refuse it, as a command that changes blocks. */
    if (options->read_only)
        owner->disk.needless_ops |= BIT(BDEV_FLUSH);
    bdev->on_fabric = device.block.on_fabric;
    bdev->awaited_fd = device.fd;
    bdev->limits.address_alignment = bdev->limits.length_alignment = NVME_ALIGNMENT;
    /* This bounds the pages of a command. The kernel would copy any other list anyway. */
    bdev->limits.joint_alignment = NVME_PAGE;
    bdev->limits.max_segments = device.max_transfer_bytes / NVME_PAGE + 1;
    if ((rc = start_rings(owner, error)) < 0 ||
        (rc = bdev_register(bdev, options->name, options->uuid, error)) < 0)
        release(owner);
    else
        *created = bdev;
    return rc;
}

int bdev_uring_cmd_rescan(struct bdev *bdev, struct error *error)
{
    struct generic_device *device = &passthrough_of(bdev)->device;
    struct nvme_geometry now;
    int rc = generic_identify(device, &now, error);

    if (rc < 0)
        return rc;
    if (!nvme_geometry_continues(&device->geometry, &now))
        return fail(error, -EINVAL, "'%s' has shrunk, or has another format; delete bdev '%s'",
                    device->path, bdev->name);
    return bdev_grow(bdev, now.blocks << now.block_shift, error);
}

const char *bdev_uring_cmd_path(const struct bdev *bdev)
{
    return passthrough_of(bdev)->device.path;
}

const char *bdev_uring_cmd_identity(const struct bdev *bdev)
{
    return passthrough_of(bdev)->device.block.identity;
}

bool bdev_uring_cmd_is_polled(const struct bdev *bdev)
{
    return passthrough_of(bdev)->device.has_poll_queues;
}

enum uring_cmd_polling bdev_uring_cmd_polling(const struct bdev *bdev)
{
    return passthrough_of(bdev)->polling;
}
