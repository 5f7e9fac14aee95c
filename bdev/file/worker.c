/*
 * Blocking I/O on a file bdev's own thread: discard and write-zeroes, whose fallbacks take several
 * calls, and whatever the kernel did only in part or declined to do asynchronously.
 */
#include <fcntl.h>
#include <linux/fs.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/log.h"
#include "bdev/file/engine.h"

#define STACK_BYTES (256 * KIB)

/* In the request's scratch. One message carries it to the worker, and then back. */
struct job {
    struct message message;
    struct reactor *reactor;
    struct file_bdev *file;
};

/* Never written, so it takes no memory. */
static char zeros[MIB] __attribute__((aligned(4096)));

static struct bdev_io *io_of(struct message *message)
{
    return container_of(message, struct bdev_io, scratch);
}

static int transfer_one(int fd, bool writing, char *buffer, size_t length, uint64_t offset)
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
        rc =
            transfer_one(fd, io->op == BDEV_WRITE, io->iov[i].iov_base, io->iov[i].iov_len, offset);
    return rc;
}

static int change_space(int fd, int mode, const struct bdev_io *io)
{
    int rc = TEMP_FAILURE_RETRY(fallocate(fd, mode | FALLOC_FL_KEEP_SIZE, io->offset, io->length));

    return rc < 0 ? last_errno() : 0;
}

static int discard(const struct backing *backing, const struct bdev_io *io)
{
    uint64_t range[2] = {io->offset, io->length};
    int rc;

    if (backing->is_device)
        rc = ioctl(backing->fd, BLKDISCARD, range) < 0 ? last_errno() : 0;
    else
        rc = change_space(backing->fd, FALLOC_FL_PUNCH_HOLE, io);
    return rc == -EOPNOTSUPP ? 0 : rc; /* a discard is only a hint */
}

static int write_zeroes(int fd, const struct bdev_io *io)
{
    int rc = -EOPNOTSUPP;

    if (io->flags & BDEV_MAY_UNMAP)
        rc = change_space(fd, FALLOC_FL_PUNCH_HOLE, io);
    if (rc == -EOPNOTSUPP)
        rc = change_space(fd, FALLOC_FL_ZERO_RANGE, io);
    if (rc != -EOPNOTSUPP)
        return rc;
    rc = 0;
    for (uint64_t done = 0; done < io->length && rc == 0; done += sizeof(zeros))
        rc =
            transfer_one(fd, true, zeros, MIN(sizeof(zeros), io->length - done), io->offset + done);
    return rc;
}

static bool syncs(const struct bdev_io *io)
{
    return io->op == BDEV_FLUSH || (io->op != BDEV_READ && (io->flags & BDEV_FUA));
}

static int perform(const struct backing *backing, const struct bdev_io *io)
{
    int rc = 0;

    if (io->op == BDEV_READ || io->op == BDEV_WRITE)
        rc = transfer(backing->fd, io);
    else if (io->op == BDEV_DISCARD)
        rc = discard(backing, io);
    else if (io->op == BDEV_WRITE_ZEROES)
        rc = write_zeroes(backing->fd, io);
    if (rc == 0 && syncs(io) && fdatasync(backing->fd) < 0)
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
    if (unlikely(status))
        log_limited(LOG_LEVEL_ERROR, "bdev '%s': %s of %lu bytes at %lu in '%s' failed: %s",
                    file->bdev.name, bdev_op_name(io->op), io->length, io->offset,
                    file->backing.path, strerror(-status));
    bdev_complete(io, status);
}

static void finish_job(struct message *message)
{
    struct bdev_io *io = io_of(message);

    finish(bdev_io_scratch(io, struct job)->file, io, io->status);
}

static void *worker_main(void *argument)
{
    struct file_bdev *file = argument;

    while (!load_acquire(&file->worker.stopping)) {
        sem_wait(&file->worker.posted);
        for (struct mail *mail = mailbox_take(&file->worker.jobs); mail;) {
            struct job *job = container_of(mail, struct job, message.mail);
            struct bdev_io *io = io_of(&job->message);

            mail = mail->next;
            io->status = perform(&file->backing, io);
            reactor_send(job->reactor, &job->message);
        }
    }
    return NULL;
}

void file_worker_submit(struct file_bdev *file, struct bdev_io *io)
{
    struct job *job = bdev_io_scratch(io, struct job);

    *job = (struct job){.message.run = finish_job, .reactor = reactor_self, .file = file};
    if (mailbox_post(&file->worker.jobs, &job->message.mail))
        sem_post(&file->worker.posted);
}

void file_complete(struct file_bdev *file, struct bdev_io *io, long result)
{
    if (likely((uint64_t)result == io->length))
        finish(file, io, 0);
    else if (result >= 0 || result == -EAGAIN || result == -EINTR || result == -ECANCELED)
        file_worker_submit(file, io);
    else
        finish(file, io, result);
}

int file_worker_start(struct file_bdev *file)
{
    pthread_attr_t attributes;

    sem_init(&file->worker.posted, 0, 0);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int rc = -pthread_create(&file->worker.thread, &attributes, worker_main, file);
    pthread_attr_destroy(&attributes);
    if (rc == 0)
        pthread_setname_np(file->worker.thread, "file-worker");
    return rc;
}

void file_worker_stop(struct file_bdev *file)
{
    store_release(&file->worker.stopping, true);
    sem_post(&file->worker.posted);
    pthread_join(file->worker.thread, NULL);
    sem_destroy(&file->worker.posted);
}
