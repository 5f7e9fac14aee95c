/*
 * Blocking I/O on a file bdev's own threads. Flushes, and reads and writes that the kernel could
 * not begin at once, run side by side. The worker takes the rest in order: discard and
 * write-zeroes, whose fallbacks take several calls, requests that need emulation, and what the
 * kernel did only in part.
 */
#include <fcntl.h>
#include <linux/fs.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/log.h"
#include "bdev/backends/file/engine.h"

/* One reactor's offloaded requests. No more are posted than can run, so the rest can be cut off. */
struct file_lane {
    unsigned posted;
    struct bdev_backlog backlog;
} CACHE_ALIGNED;

/* Never written, so it takes no memory. */
static char zeros[MIB] __attribute__((aligned(4096)));

int file_transfer(int fd, bool writing, char *buffer, size_t length, uint64_t offset)
{
    while (length) {
        ssize_t done =
            writing ? pwrite(fd, buffer, length, offset) : pread(fd, buffer, length, offset);

        if (done < 0 && errno == EINTR)
            continue;
        if (done <= 0)
            return done < 0 ? last_errno() : -EIO; /* 0: the file has been cut short */
        buffer += done;
        offset += done;
        length -= done;
    }
    return 0;
}

static int transfer(int fd, const struct bdev_io *io)
{
    uint64_t offset = io->offset;
    int rc = 0;

    for (unsigned i = 0; i < io->iov_count && rc == 0; offset += io->iov[i++].iov_len)
        rc = file_transfer(fd, io->op == BDEV_WRITE, io->iov[i].iov_base, io->iov[i].iov_len,
                           offset);
    return rc;
}

bool file_is_aligned(const struct bdev_io *io, uint32_t alignment)
{
    uint64_t lengths = io->offset | io->length, addresses = 0;

    for (unsigned i = 0; io->op <= BDEV_WRITE && i < io->iov_count; i++) {
        lengths |= io->iov[i].iov_len;
        addresses |= (uintptr_t)io->iov[i].iov_base;
    }
    return !(lengths & (alignment - 1)) && !(addresses & (MIN(alignment, 4096) - 1));
}

static int change_space(int fd, int mode, uint64_t offset, uint64_t length)
{
    int rc = TEMP_FAILURE_RETRY(fallocate(fd, mode | FALLOC_FL_KEEP_SIZE, offset, length));

    return rc < 0 ? last_errno() : 0;
}

static int discard(const struct backing *backing, uint64_t offset, uint64_t length)
{
    uint64_t range[2] = {offset, length};
    int rc;

    if (backing->is_device)
        rc = ioctl(backing->fd, BLKDISCARD, range) < 0 ? last_errno() : 0;
    else
        rc = change_space(backing->fd, FALLOC_FL_PUNCH_HOLE, offset, length);
    return rc == -EOPNOTSUPP ? 0 : rc; /* a discard is only a hint */
}

static int write_zeroes(const struct backing *backing, struct bdev_io *io, uint64_t offset,
                        uint64_t length)
{
    int fd = backing->fd, rc = -EOPNOTSUPP;

    if (io->flags & BDEV_MAY_UNMAP)
        rc = change_space(fd, FALLOC_FL_PUNCH_HOLE, offset, length);
    if (rc != -EOPNOTSUPP)
        return rc;
    /* A file system only marks the range. On a device, the kernel or the drive writes it. */
    rc = change_space(fd, FALLOC_FL_ZERO_RANGE, offset, length);
    if (rc == -EOPNOTSUPP || backing->is_device)
        io->zeros_written = length;
    if (rc != -EOPNOTSUPP)
        return rc;
    rc = 0;
    for (uint64_t done = 0; done < length && rc == 0; done += sizeof(zeros))
        rc = file_transfer(fd, true, zeros, MIN(sizeof(zeros), length - done), offset + done);
    return rc;
}

/* A discard leaves the partial blocks at its ends alone. */
static int clear(struct file_bdev *file, struct bdev_io *io, uint32_t alignment)
{
    uint64_t end = io->offset + io->length;
    uint64_t first = MIN(align_up(io->offset, alignment), end);
    uint64_t last = MAX(align_down(end, alignment), first);
    int rc = 0;

    if (io->op == BDEV_DISCARD)
        return first < last ? discard(&file->backing, first, last - first) : 0;
    if (first < last)
        rc = write_zeroes(&file->backing, io, first, last - first);
    return rc ?: file_emulate(file, io, io->offset, first, alignment)
               ?: file_emulate(file, io, last, end, alignment);
}

static int serve(struct file_bdev *file, struct bdev_io *io, uint32_t alignment)
{
    if (io->op > BDEV_WRITE)
        return clear(file, io, alignment);

    int rc = file_is_aligned(io, alignment) ? transfer(file->backing.fd, io) : -EINVAL;
    if (rc == -EINVAL && file->backing.direct)
        rc = file_emulate(file, io, io->offset, io->offset + io->length, alignment);
    return rc;
}

/* A file's alignment can be more than was reported, or can grow. Only EINVAL tells of that. */
static int serve_at_any_alignment(struct file_bdev *file, struct bdev_io *io)
{
    bool may_raise = file->backing.direct && !file->backing.is_device;
    uint32_t alignment = file->alignment;
    int rc;

    while ((rc = serve(file, io, alignment)) == -EINVAL && may_raise &&
           alignment < FILE_ALIGNMENT_MAX)
        alignment *= 2;
    if (rc == 0 && alignment > file->alignment) {
        log_info("bdev '%s': '%s' takes only blocks of %u bytes; smaller requests are emulated",
                 file->bdev.name, file->backing.path, alignment);
        store_relaxed(&file->alignment, alignment);
    }
    return rc;
}

static bool syncs(const struct bdev_io *io)
{
    return io->op == BDEV_FLUSH || (io->op != BDEV_READ && (io->flags & BDEV_FUA));
}

static int perform(struct file_bdev *file, struct bdev_io *io)
{
    int rc = io->op == BDEV_FLUSH ? 0 : serve_at_any_alignment(file, io);

    if (rc == 0 && syncs(io) && fdatasync(file->backing.fd) < 0)
        rc = last_errno();
    return rc;
}

static void finish(struct file_bdev *file, struct bdev_io *io, int status)
{
    if (unlikely(!file->backing.direct) && syncs(io)) {
        if (status)
            store_relaxed(&file->writeback_failed, true);
        else if (io->op == BDEV_FLUSH && load_relaxed(&file->writeback_failed))
            status = -EIO;
    }
    if (unlikely(status == -ENOSPC))
        store_relaxed(&file->ran_out_of_space, true);
    if (unlikely(status))
        log_limited(LOG_LEVEL_ERROR, "bdev '%s': %s of %lu bytes at %lu in '%s' failed: %s",
                    file->bdev.name, bdev_op_name(io->op), io->length, io->offset,
                    file->backing.path, strerror(-status));
    bdev_complete(io, status);
}

/* As file_complete() takes it. The splitter keeps a request below 2 GiB. */
static int call_once(int fd, const struct bdev_io *io)
{
    ssize_t result = io->op == BDEV_FLUSH ? fdatasync(fd)
                     : io->op == BDEV_READ
                         ? preadv(fd, io->iov, io->iov_count, io->offset)
                         : pwritev2(fd, io->iov, io->iov_count, io->offset, file_sync_flag(io));

    return result < 0 ? last_errno() : result;
}

static void perform_job(struct mail *job, enum job_kind kind)
{
    struct file_request *request = container_of(job, struct file_request, message.mail);
    struct bdev_io *io = file_io_of(&request->message);

    if (kind == JOB_BATCHED) {
        aio_begin_writes(job);
        return;
    }
    io->status = kind == JOB_IN_ORDER ? perform(request->file, io)
                                      : call_once(request->file->backing.fd, io);
    reactor_send(request->reactor, &request->message);
}

static void post(struct file_bdev *file, struct bdev_io *io, enum job_kind kind,
                 void (*back)(struct message *))
{
    struct file_request *request = bdev_io_scratch(io, struct file_request);

    request->file = file;
    request->message.run = back;
    request->reactor = reactor_self;
    file_threads_post(&file->worker.threads, &request->message.mail, kind);
}

static void back_from_worker(struct message *message)
{
    struct bdev_io *io = file_io_of(message);

    finish(file_of_io(io), io, io->status);
}

void file_worker_submit(struct file_bdev *file, struct bdev_io *io)
{
    post(file, io, JOB_IN_ORDER, back_from_worker);
}

static ALWAYS_INLINE void end_use(struct file_bdev *file, struct bdev_io *io)
{
    if (io->op == BDEV_WRITE)
        range_use_end(&file->range_lock, &bdev_io_scratch(io, struct file_request)->use);
}

/* After a call that was free to wait. */
static void conclude(struct file_bdev *file, struct bdev_io *io, long result)
{
    end_use(file, io);
    if ((uint64_t)result == io->length)
        finish(file, io, 0);
    else if (result >= 0 || result == -EAGAIN || result == -EINTR ||
             (result == -EINVAL && io->op != BDEV_FLUSH))
        file_worker_submit(file, io);
    else
        finish(file, io, result);
}

static void back_from_call(struct message *message)
{
    file_complete_offloaded(file_io_of(message), file_io_of(message)->status);
}

static void post_call(struct file_bdev *file, struct bdev_io *io)
{
    bool batched = io->op == BDEV_WRITE && file->holds_aio && !load_relaxed(&file->always_waits) &&
                   aio_reserve();

    post(file, io, batched ? JOB_BATCHED : JOB_PARALLEL, back_from_call);
}

void file_complete_offloaded(struct bdev_io *io, long result)
{
    struct file_bdev *file = file_of_io(io);
    struct file_lane *lane = &file->worker.lanes[reactor_self->index];

    if (lane->backlog.waiting.first)
        post_call(file, bdev_backlog_pop(&lane->backlog));
    else
        lane->posted--;
    conclude(file, io, result);
}

void file_offload(struct file_bdev *file, struct bdev_io *io)
{
    struct file_lane *lane = &file->worker.lanes[reactor_self->index];

    /* The page cache reports a failed write-back to only one of the calls that run together. */
    if (!file->backing.direct && syncs(io)) {
        end_use(file, io);
        file_worker_submit(file, io);
    } else if (lane->posted == FILE_THREADS_MAX) {
        bdev_backlog_push(&lane->backlog, io);
    } else {
        lane->posted++;
        post_call(file, io);
    }
}

static void cancel_waiting(struct bdev_io *io)
{
    end_use(file_of_io(io), io);
    bdev_complete(io, -ECANCELED);
}

static __attribute__((noinline)) void complete_otherwise(struct file_bdev *file, struct bdev_io *io,
                                                         long result)
{
    if (result == -EOPNOTSUPP)
        store_relaxed(&file->always_waits, true);
    /* A write that was to be durable may have failed in its flush, so a failure is not tried again.
     */
    if (result >= 0 || result == -EAGAIN || result == -EOPNOTSUPP || result == -ECANCELED)
        file_offload(file, io);
    else
        conclude(file, io, result);
}

void file_complete(struct file_bdev *file, struct bdev_io *io, long result)
{
    if (unlikely((uint64_t)result != io->length)) {
        complete_otherwise(file, io, result);
        return;
    }
    end_use(file, io);
    bdev_complete(io, 0);
}

int file_worker_start(struct file_bdev *file)
{
    int rc = file_threads_start(&file->worker.threads, perform_job);

    if (rc < 0)
        return rc;
    file->worker.lanes = must_alloc(reactor_count * sizeof(*file->worker.lanes));
    for (unsigned i = 0; i < reactor_count; i++)
        file->worker.lanes[i].backlog.cancel = cancel_waiting;
    return 0;
}

void file_worker_stop(struct file_bdev *file)
{
    file_threads_stop(&file->worker.threads);
    free(file->worker.lanes);
    free(file->worker.buffer);
}
