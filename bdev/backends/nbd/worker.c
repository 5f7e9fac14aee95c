/*
 * A disk's thread. libnbd's calls lock and allocate, so all of them are made here.
 *
 * A slot goes to the server only when no orphan can still change the export, and no fence holds it.
 * When the connection is lost, the slots under way are sent again on the next one.
 *
 * The server may have lost the writes that it had answered but not flushed, and their data is gone.
 * So the next flush fails, as it does for a drive that has lost its cache. To keep that rare, a
 * disk that has fallen idle is flushed.
 */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "bdev/backends/nbd/command.h"
#include "bdev/backends/nbd/fence.h"
#include "bdev/backends/nbd/status.h"

#define RETRY_MIN_NS (20 * NS_PER_MS)
#define RETRY_MAX_NS NS_PER_S
#define IDLE_FLUSH_NS NS_PER_S
#define NEVER UINT64_MAX

struct worker {
    struct nbd_disk *disk;
    const char *uri;
    struct link link;
    uint64_t retry_ns, retry_step_ns;

    struct remote_slots pending, under_way;
    unsigned retries; /* among those */
    struct fence fence;
    struct block_status status;

    /* Counts of the answered writes that need a flush: all, and those that have had one. */
    uint64_t writes, flushed_writes;
    uint64_t last_write_ns;
    struct remote_slot idle_flush;
};

static struct command *command_of(const struct remote_slot *slot)
{
    return slot->io.completion;
}

static bool changes_data(const struct remote_slot *slot)
{
    return slot->io.op != BDEV_READ && slot->io.op != BDEV_FLUSH;
}

static void add_pending(struct worker *worker, struct remote_slot *slot)
{
    slot->io.completion = must_alloc(sizeof(struct command));
    command_of(slot)->slot = slot;
    TAILQ_INSERT_TAIL(&worker->pending, slot, link);
}

static void end(struct worker *worker, struct remote_slots *list, struct remote_slot *slot,
                int status)
{
    TAILQ_REMOVE(list, slot, link);
    worker->retries -= command_of(slot)->is_retry;
    free(slot->io.completion);
    slot->io.completion = NULL;
    if (slot != &worker->idle_flush)
        remote_send_back(slot, status);
}

static void lose_unflushed_writes(struct worker *worker)
{
    if (worker->writes == worker->flushed_writes)
        return;
    log_error("%s: %lu writes had not been flushed and may be lost, so the next flush fails",
              worker->uri, worker->writes - worker->flushed_writes);
    worker->flushed_writes = worker->writes;
    store_relaxed(&worker->disk->writes_lost, true);
}

static void finish(struct worker *worker, struct remote_slot *slot)
{
    const struct command *command = command_of(slot);
    const struct remote_io *io = &slot->io;
    int status = command_status(command);

    if (status < 0) {
        log_limited(LOG_LEVEL_ERROR, "%s: %s of %lu bytes at %lu failed: %s", worker->uri,
                    bdev_op_name(io->op), io->length, io->offset,
                    strerror(command->progress.error));
        /* The server may report that only once, and no guest has heard of it. */
        if (slot == &worker->idle_flush || (io->op == BDEV_FLUSH && load_relaxed(&slot->orphaned)))
            lose_unflushed_writes(worker);
    } else if (io->op == BDEV_FLUSH) {
        worker->flushed_writes = MAX(worker->flushed_writes, command->writes_seen);
    } else if (changes_data(slot) && io->op != BDEV_DISCARD && !io->fua && worker->link.can_flush) {
        worker->writes++;
        worker->last_write_ns = clock_ns();
    }
    end(worker, &worker->under_way, slot, status);
}

static void advance(struct worker *worker)
{
    for (struct remote_slot *slot = TAILQ_FIRST(&worker->under_way), *next; slot; slot = next) {
        next = TAILQ_NEXT(slot, link);
        if (command_advance(command_of(slot), &worker->link))
            finish(worker, slot);
    }
}

/* Ends the pending slots that are not to be sent. */
static void weed(struct worker *worker, bool all)
{
    struct nbd_disk *disk = worker->disk;
    bool fails_flushes = disk->writes_lost && worker->link.is_up, has_told = false;

    for (struct remote_slot *slot = TAILQ_FIRST(&worker->pending), *next; slot; slot = next) {
        next = TAILQ_NEXT(slot, link);
        if (all || load_relaxed(&slot->orphaned)) {
            end(worker, &worker->pending, slot, -EIO);
        } else if (fails_flushes && slot->io.op == BDEV_FLUSH) {
            has_told |= slot != &worker->idle_flush;
            end(worker, &worker->pending, slot, -EIO);
        }
    }
    if (has_told)
        store_relaxed(&disk->writes_lost, false);
}

static void submit_pending(struct worker *worker)
{
    for (struct remote_slot *slot = TAILQ_FIRST(&worker->pending), *next; slot; slot = next) {
        struct command *command = command_of(slot);

        next = TAILQ_NEXT(slot, link);
        if (!remote_orphans_have_ended(&worker->disk->remote, &worker->under_way))
            return;
        if (load_relaxed(&slot->orphaned)) {
            end(worker, &worker->pending, slot, -EIO);
        } else if (!changes_data(slot) || command->is_retry ||
                   !fence_holds(&worker->fence, &slot->io)) {
            TAILQ_REMOVE(&worker->pending, slot, link);
            TAILQ_INSERT_TAIL(&worker->under_way, slot, link);
            command->writes_seen = worker->writes;
            command->sent_ns = clock_ns();
        }
    }
}

static uint64_t flush_if_idle(struct worker *worker)
{
    uint64_t due = worker->last_write_ns + IDLE_FLUSH_NS;

    if (worker->writes == worker->flushed_writes || command_of(&worker->idle_flush) ||
        worker->disk->writes_lost)
        return NEVER;
    if (clock_ns() < due)
        return due;
    add_pending(worker, &worker->idle_flush);
    return NEVER;
}

static uint64_t give_up_if_silent(struct worker *worker)
{
    const struct remote_slot *oldest = TAILQ_FIRST(&worker->under_way);
    uint32_t give_up_ms = worker->disk->options.give_up_ms;

    if (!oldest || !give_up_ms)
        return NEVER;

    uint64_t due = command_of(oldest)->sent_ns + give_up_ms * NS_PER_MS;
    if (clock_ns() >= due)
        error_format(&worker->link.failure, -ETIMEDOUT, "the server has not answered in %u ms",
                     give_up_ms);
    return due;
}

static void take_back_slots(struct worker *worker)
{
    struct remote_slot *slot;

    while ((slot = TAILQ_LAST(&worker->under_way, remote_slots))) {
        struct command *command = command_of(slot);

        if (changes_data(slot) && !command->is_retry) {
            fence_add(&worker->fence, slot->io.offset, slot->io.length);
            command->is_retry = true;
            worker->retries++;
        }
        command->progress = (struct command_progress){0};
        TAILQ_REMOVE(&worker->under_way, slot, link);
        TAILQ_INSERT_HEAD(&worker->pending, slot, link);
    }
}

static void set_state(struct nbd_disk *disk, enum disk_state state)
{
    bool was_opening = disk->state == DISK_OPENING;

    store_release(&disk->state, state);
    if (was_opening)
        event_signal(&disk->opened);
}

static void lose_link(struct worker *worker)
{
    const struct error *failure = &worker->link.failure;
    struct nbd_disk *disk = worker->disk;
    enum disk_state state = disk->state == DISK_OPENING ? DISK_FAILED
                            : failure->code == -ESTALE  ? DISK_REFUSED
                                                        : DISK_RECONNECTING;

    link_close(&worker->link);
    if (state == DISK_REFUSED && disk->state != state)
        log_limited(LOG_LEVEL_ERROR, "%s is refused, and its I/O waits: %s", worker->uri,
                    failure->text);
    else if (disk->state == DISK_READY)
        log_limited(LOG_LEVEL_WARNING, "%s: the connection is lost: %s", worker->uri,
                    failure->text);
    take_back_slots(worker);
    lose_unflushed_writes(worker);
    worker->retry_step_ns = MIN(2 * worker->retry_step_ns ?: RETRY_MIN_NS, RETRY_MAX_NS);
    worker->retry_ns = disk->options.give_up_ms ? NEVER : clock_ns() + worker->retry_step_ns;

    pthread_mutex_lock(&disk->lock);
    disk->failure = *failure;
    pthread_mutex_unlock(&disk->lock);
    worker->link.failure.code = 0;
    set_state(disk, state);
}

static void maintain_link(struct worker *worker)
{
    struct nbd_disk *disk = worker->disk;
    struct link *link = &worker->link;

    if (!link->handle && clock_ns() >= worker->retry_ns)
        link_start(link, worker->uri);
    if (link->handle && !link->is_up && !link->failure.code && nbd_aio_is_ready(link->handle)) {
        link_accept(link, &disk->options, disk->state == DISK_OPENING);
        if (link->is_up)
            store_relaxed(&disk->stamp, link->stamp);
        if (link->is_up && disk->state != DISK_OPENING) {
            log_limited(LOG_LEVEL_INFO, "%s is connected again", worker->uri);
            store_release(&disk->bdev.renewals, disk->bdev.renewals + 1);
        }
        if (link->is_up)
            set_state(disk, DISK_READY);
    }
    /* A server that drops each connection at once is tried ever less often. */
    if (link->is_up && clock_ns() > worker->retry_ns + RETRY_MAX_NS)
        worker->retry_step_ns = 0;
    if (link->failure.code)
        lose_link(worker);
}

/* Returns when it is to be called again, at the latest. */
static uint64_t step(struct worker *worker)
{
    struct nbd_disk *disk = worker->disk;
    struct link *link = &worker->link;
    uint64_t due = NEVER;

    advance(worker);
    maintain_link(worker);
    for (struct mail *mail = mailbox_take(&disk->remote.posted); mail; mail = mail->next)
        add_pending(worker, container_of(mail, struct remote_slot, message.mail));
    if (link->is_up)
        due = flush_if_idle(worker);
    weed(worker, worker->retry_ns == NEVER);
    if (link->is_up) {
        if (!worker->retries)
            fence_count_down(&worker->fence, disk->options.fence_ms);
        submit_pending(worker);
        advance(worker);
        if (worker->fence.count)
            due = MIN(due, worker->fence.until_ns);
    } else if (!link->handle) {
        due = worker->retry_ns;
    }

    uint64_t status_due = block_status_serve(&worker->status, disk, link);
    uint64_t answer_due = give_up_if_silent(worker);
    return MIN(due, MIN(status_due, answer_due));
}

void *nbd_worker_main(void *argument)
{
    struct worker *worker = must_alloc(sizeof(*worker));
    struct nbd_disk *disk = worker->disk = argument;

    pthread_setname_np(pthread_self(), "nbd-worker");
    worker->uri = disk->options.uri;
    worker->idle_flush.io.op = BDEV_FLUSH;
    TAILQ_INIT(&worker->pending);
    TAILQ_INIT(&worker->under_way);
    if (disk->options.has_predecessor)
        fence_add(&worker->fence, 0, UINT64_MAX);
    while (!load_acquire(&disk->closing)) {
        uint64_t due = step(worker);

        if (disk->state == DISK_FAILED)
            break;
        link_poll(&worker->link, disk->remote.wake_fd, due);
    }
    link_close(&worker->link);
    take_back_slots(worker);
    weed(worker, true);
    free(worker);
    nbd_disk_release(disk);
    return NULL;
}
