/*
 * A disk's thread. librbd's calls lock, allocate and wait, so all of them are made here.
 *
 * A slot goes to librbd only when no orphan can still change the image, and on a shared image only
 * while we have the turn. The turn is given up only when nothing is under way.
 */
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "bdev/backends/rbd/disk.h"

#define RECONNECT_NS NS_PER_S
#define TURN_RETRY_MIN_NS (2 * NS_PER_MS)
#define TURN_RETRY_MAX_NS (500 * NS_PER_MS)
#define TURN_WARNING_NS (5 * NS_PER_S)
/* A stop gives the turn up at once. This is for a disk that falls idle without one. */
#define TURN_IDLE_NS (10 * NS_PER_S)
#define NEVER UINT64_MAX

struct worker {
    struct rbd_disk *disk;
    const char *pool, *name; /* for the log */
    struct remote_slots pending, under_way;
    bool leaving;
    uint64_t last_use_ns;
    uint64_t retry_ns, retry_step_ns; /* of a reconnection, or of taking the turn */
    uint64_t turn_waited_ns;
    int logged_code;
};

static struct remote_slot *slot_of(struct mail *mail)
{
    return container_of(mail, struct remote_slot, message.mail);
}

/* On a thread of librbd's, which closing the image waits for. */
static void on_ended(struct remote_io *io)
{
    struct remote_slot *slot = container_of(io, struct remote_slot, io);
    struct rbd_disk *disk = container_of(slot->remote, struct rbd_disk, remote);

    /* The lock keeps the disk from being freed between the post and the wake. */
    pthread_mutex_lock(&disk->lock);
    if (mailbox_post(&disk->ended, &slot->message.mail))
        sem_post(&disk->remote.wake);
    pthread_mutex_unlock(&disk->lock);
}

static void lose_connection(struct worker *worker)
{
    if (worker->disk->state != DISK_READY)
        return;
    log_warning("image '%s/%s': the cluster has blocklisted our connection; its I/O waits for a "
                "new one",
                worker->pool, worker->name);
    worker->retry_ns = 0;
    store_release(&worker->disk->state, DISK_RECONNECTING);
}

static void reap(struct worker *worker)
{
    for (struct mail *mail = mailbox_take(&worker->disk->ended); mail;) {
        struct remote_slot *slot = slot_of(mail);
        int status = image_finish(&slot->io);

        mail = mail->next;
        TAILQ_REMOVE(&worker->under_way, slot, link);
        worker->last_use_ns = clock_ns();
        if (status == -EBLOCKLISTED) {
            lose_connection(worker);
            TAILQ_INSERT_HEAD(&worker->pending, slot, link);
            continue;
        }
        if (status < 0)
            log_limited(LOG_LEVEL_ERROR, "image '%s/%s': %s of %lu bytes at %lu failed: %s",
                        worker->pool, worker->name, bdev_op_name(slot->io.op), slot->io.length,
                        slot->io.offset, strerror(-status));
        remote_send_back(slot, status);
    }
}

static void take_posted(struct worker *worker)
{
    if (__atomic_exchange_n(&worker->disk->remote.leaving, false, __ATOMIC_ACQ_REL))
        worker->leaving = true;
    for (struct mail *mail = mailbox_take(&worker->disk->remote.posted); mail; mail = mail->next) {
        worker->leaving &= load_relaxed(&slot_of(mail)->orphaned);
        TAILQ_INSERT_TAIL(&worker->pending, slot_of(mail), link);
    }
}

/* Sends back the pending slots that are not to be served. */
static void weed(struct worker *worker)
{
    bool fenced = worker->disk->state == DISK_FENCED;

    for (struct remote_slot *slot = TAILQ_FIRST(&worker->pending), *next; slot; slot = next) {
        next = TAILQ_NEXT(slot, link);
        if (fenced || load_relaxed(&slot->orphaned)) {
            TAILQ_REMOVE(&worker->pending, slot, link);
            remote_send_back(slot, -EIO);
        }
    }
}

static void log_once(struct worker *worker, const char *what, const struct error *error)
{
    if (worker->logged_code != error->code)
        log_warning("image '%s/%s': %s: %s", worker->pool, worker->name, what, error->text);
    worker->logged_code = error->code;
}

static void reconnect(struct worker *worker)
{
    struct rbd_disk *disk = worker->disk;
    struct error error;
    int rc = image_reopen(&disk->image, !worker->leaving, &error);

    if (rc == 0)
        log_info("image '%s/%s' is open on a new connection", worker->pool, worker->name);
    else if (rc == -ESTALE)
        log_error("image '%s/%s' is fenced, and fails all I/O until its bdev is created again: %s",
                  worker->pool, worker->name, error.text);
    else
        log_once(worker, "no new connection yet", &error);

    if (rc == 0 || rc == -ESTALE) {
        worker->logged_code = 0;
        store_release(&disk->state, rc ? DISK_FENCED : DISK_READY);
    } else {
        worker->retry_ns = clock_ns() + RECONNECT_NS;
    }
}

static bool has_turn(const struct rbd_disk *disk)
{
    return !disk->options.shared || disk->options.read_only || disk->image.has_turn;
}

static void take_turn(struct worker *worker)
{
    struct error error;
    int rc = image_take_turn(&worker->disk->image, &error);

    worker->last_use_ns = clock_ns();
    if (rc == 0) {
        worker->retry_step_ns = worker->turn_waited_ns = worker->logged_code = 0;
    } else if (rc == -EBLOCKLISTED) {
        lose_connection(worker);
    } else {
        worker->retry_step_ns =
            MIN(2 * worker->retry_step_ns ?: TURN_RETRY_MIN_NS, TURN_RETRY_MAX_NS);
        worker->retry_ns = worker->last_use_ns + worker->retry_step_ns;
        worker->turn_waited_ns += worker->retry_step_ns;
        if (worker->turn_waited_ns > TURN_WARNING_NS)
            log_once(worker, "its I/O waits for its turn", &error);
    }
}

/*
 * A slot can be orphaned just after we look. It is then under way by the time that we come to any
 * newer one, for which `cuts` is read again.
 */
static void submit_pending(struct worker *worker)
{
    struct remote_slot *slot;

    while ((slot = TAILQ_FIRST(&worker->pending)) &&
           remote_orphans_have_ended(&worker->disk->remote, &worker->under_way)) {
        TAILQ_REMOVE(&worker->pending, slot, link);
        if (load_relaxed(&slot->orphaned)) {
            remote_send_back(slot, -EIO);
            continue;
        }
        TAILQ_INSERT_TAIL(&worker->under_way, slot, link);
        slot->io.ended = on_ended;
        image_submit(&worker->disk->image, &slot->io);
    }
}

static bool advance_resize(struct rbd_disk *disk, enum resize_state from, enum resize_state to,
                           uint64_t *bytes)
{
    pthread_mutex_lock(&disk->lock);
    bool wanted = disk->resize.state == from;
    if (wanted) {
        disk->resize.state = to;
        *bytes = disk->resize.bytes;
    }
    pthread_mutex_unlock(&disk->lock);
    return wanted;
}

static void serve_resize(struct worker *worker)
{
    struct rbd_disk *disk = worker->disk;
    struct error error = {0};
    uint64_t bytes;

    if (!advance_resize(disk, RESIZE_ASKED, RESIZE_ASKED, &bytes))
        return;
    /* An outage is spent here, where the caller can still withdraw. */
    int rc = image_ping(&disk->image, &error);
    if (rc == -EBLOCKLISTED) {
        lose_connection(worker);
        return;
    }
    if (!advance_resize(disk, RESIZE_ASKED, RESIZE_RUNNING, &bytes))
        return;
    if (rc == 0)
        image_grow(&disk->image, &bytes, &error);

    pthread_mutex_lock(&disk->lock);
    disk->resize.state = disk->resize.awaited ? RESIZE_DONE : RESIZE_NONE;
    disk->resize.bytes = bytes;
    disk->resize.error = error;
    pthread_mutex_unlock(&disk->lock);
}

/* Returns when it is to be called again, at the latest. A call that blocks is followed by a look.
 */
static uint64_t step(struct worker *worker)
{
    struct rbd_disk *disk = worker->disk;
    bool quiet = TAILQ_EMPTY(&worker->under_way), wanted = !TAILQ_EMPTY(&worker->pending);

    if (disk->state == DISK_FENCED || (disk->state == DISK_RECONNECTING && !quiet))
        return NEVER;
    if (disk->state == DISK_RECONNECTING || (wanted && !has_turn(disk))) {
        if (clock_ns() < worker->retry_ns)
            return worker->retry_ns;
        (disk->state == DISK_RECONNECTING ? reconnect : take_turn)(worker);
        return 0;
    }
    submit_pending(worker);
    if (wanted || !quiet || !disk->image.has_turn)
        return NEVER;
    if (!worker->leaving && clock_ns() < worker->last_use_ns + TURN_IDLE_NS)
        return worker->last_use_ns + TURN_IDLE_NS;
    image_yield_turn(&disk->image);
    return 0;
}

static void serve(struct worker *worker)
{
    struct rbd_disk *disk = worker->disk;

    for (;;) {
        /* First, so that every slot has been posted and orphaned by now if it is set. */
        bool closing = load_acquire(&disk->closing);

        reap(worker);
        take_posted(worker);
        if (disk->state == DISK_READY && !closing)
            serve_resize(worker);
        weed(worker);
        if (closing && TAILQ_EMPTY(&worker->under_way))
            return;

        uint64_t due = closing ? NEVER : step(worker);
        struct timespec deadline = timespec_from_ns(due);
        if (due == NEVER)
            sem_wait(&disk->remote.wake);
        else if (due)
            sem_clockwait(&disk->remote.wake, CLOCK_MONOTONIC, &deadline);
    }
}

void *disk_worker_main(void *argument)
{
    struct rbd_disk *disk = argument;
    struct worker worker = {.disk = disk, .pool = disk->options.pool, .name = disk->options.image};

    pthread_setname_np(pthread_self(), "rbd-worker");
    TAILQ_INIT(&worker.pending);
    TAILQ_INIT(&worker.under_way);
    if (image_open(&disk->image, &disk->image_bytes, &disk->failure) == 0) {
        store_release(&disk->state, DISK_READY);
        serve(&worker);
        image_close(&disk->image);
        store_release(&disk->state, DISK_CLOSED);
    } else {
        store_release(&disk->state, DISK_FAILED);
    }
    disk_release(disk);
    return NULL;
}
