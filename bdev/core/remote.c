#include "bdev/core/remote.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

#include "base/iov.h"
#include "bdev/core/device.h"

#define CHANNEL_SLOTS 128
#define SLOT_BYTES (256 * KIB)
/* Discard and write-zeroes need no buffer, but the storage may make a request for each object. */
#define RANGE_BYTES (64 * MIB)
/* What writes may copy, and reads too, before the reactor's other queues get a turn. */
#define TURN_COPY_BYTES MIB

/* One reactor's share of a remote. */
struct remote_channel {
    struct remote *remote;
    struct reactor *reactor;
    struct bdev_io_list waiting; /* requests with parts that have no slot yet */
    struct timer timer;
    char *buffers;
    unsigned free_count;
    struct remote_slot *free[CHANNEL_SLOTS]; /* a stack, so that few pages are ever touched */
    struct remote_slot slots[CHANNEL_SLOTS];
    struct bdev_holder holder;
} CACHE_ALIGNED;

/* In a request's scratch. */
struct progress {
    uint64_t issued; /* bytes */
    unsigned holds;  /* one for each slot, and one while it is waiting */
};

static struct {
    uint64_t turn, gathered, scattered;
} CACHE_ALIGNED copied[REACTORS_MAX];

static pthread_mutex_t remotes_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, remote) remotes;

static struct progress *progress_of(struct bdev_io *io)
{
    return bdev_io_scratch(io, struct progress);
}

void remote_wake(struct remote *remote)
{
    if (remote->wake_fd < 0)
        sem_post(&remote->wake);
    else
        eventfd_write(remote->wake_fd, 1);
}

static void drop_hold(struct bdev_io *io, int status)
{
    io->status = io->status ?: status;
    if (--progress_of(io)->holds == 0)
        bdev_complete(io, io->status);
}

static void fill(struct remote_slot *slot, struct bdev_io *io)
{
    struct progress *progress = progress_of(io);
    uint64_t most = io->op <= BDEV_WRITE ? SLOT_BYTES : RANGE_BYTES;
    uint64_t offset = io->offset + progress->issued;
    uint64_t length = MIN(io->length - progress->issued, most - offset % most);

    slot->parent = io;
    slot->skip = progress->issued;
    slot->orphaned = false;
    slot->io.op = io->op;
    slot->io.may_unmap = io->flags & BDEV_MAY_UNMAP;
    slot->io.fua = io->flags & BDEV_FUA && (io->op == BDEV_WRITE || io->op == BDEV_WRITE_ZEROES);
    slot->io.offset = offset;
    slot->io.length = length;
    if (io->op == BDEV_WRITE)
        copied[reactor_self->index].gathered +=
            iov_gather(slot->io.buffer, io->iov, io->iov_count, slot->skip, length);
    progress->issued += length;
    progress->holds++;
}

static void note_turn(void)
{
    if (copied[reactor_self->index].turn != reactor_self->now) {
        copied[reactor_self->index].turn = reactor_self->now;
        copied[reactor_self->index].gathered = copied[reactor_self->index].scattered = 0;
    }
}

static void issue_waiting(struct remote_channel *channel)
{
    struct remote *remote = channel->remote;
    struct bdev_io *io;

    note_turn();
    while ((io = channel->waiting.first) && channel->free_count) {
        if (io->op == BDEV_WRITE && copied[reactor_self->index].gathered >= TURN_COPY_BYTES) {
            timer_set(&channel->timer, reactor_self->now + 1);
            return;
        }
        struct remote_slot *slot = channel->free[--channel->free_count];

        fill(slot, io);
        if (progress_of(io)->issued == io->length)
            drop_hold(bdev_io_list_pop(&channel->waiting), 0);
        if (mailbox_post(&remote->posted, &slot->message.mail))
            remote_wake(remote);
    }
}

static void go_on(struct timer *timer)
{
    issue_waiting(container_of(timer, struct remote_channel, timer));
}

void remote_submit(struct remote *remote, const struct bdev *bdev, struct bdev_io *io)
{
    struct remote_channel *channel = &remote->channels[reactor_self->index];

    if (bdev->shared)
        store_relaxed(&remote->last_io, bdev_io_root(io));
    if (io->op == BDEV_WRITE_ZEROES && !(io->flags & BDEV_MAY_UNMAP))
        io->zeros_written = io->length;
    io->status = 0;
    *progress_of(io) = (struct progress){.holds = 1};
    bdev_io_list_push(&channel->waiting, io);
    issue_waiting(channel);
}

static void take_back(struct message *message)
{
    struct remote_slot *slot = container_of(message, struct remote_slot, message);
    struct remote_channel *channel = slot->channel;
    struct bdev_io *io = slot->parent;

    if (io) {
        if (io->op == BDEV_READ && slot->status == 0) {
            note_turn();
            if (copied[reactor_self->index].scattered >= TURN_COPY_BYTES) {
                reactor_send(reactor_self, message); /* for the next turn */
                return;
            }
            copied[reactor_self->index].scattered +=
                iov_scatter(io->iov, io->iov_count, slot->skip, slot->io.buffer, slot->io.length);
        }
        if (load_relaxed(&channel->remote->stalled))
            store_relaxed(&channel->remote->stalled, false);
        drop_hold(io, slot->status);
    }
    slot->parent = NULL;
    channel->free[channel->free_count++] = slot;
    issue_waiting(channel);
}

static bool is_stuck(const struct remote_channel *channel, struct bdev_io *io,
                     struct bdev_span requests)
{
    return io && bdev_span_has(requests, io) &&
           (load_relaxed(&channel->remote->stalled) || bdev_io_is_overdue(io));
}

static bool any_is_stuck(struct bdev_holder *holder, struct bdev_span requests)
{
    const struct remote_channel *channel = container_of(holder, struct remote_channel, holder);

    for (struct bdev_io *io = channel->waiting.first; io; io = io->next)
        if (is_stuck(channel, io, requests))
            return true;
    for (unsigned i = 0; channel->free_count < CHANNEL_SLOTS && i < CHANNEL_SLOTS; i++)
        if (is_stuck(channel, channel->slots[i].parent, requests))
            return true;
    return false;
}

static void cut_off(struct bdev_holder *holder, struct bdev_span requests)
{
    struct remote_channel *channel = container_of(holder, struct remote_channel, holder);
    struct bdev_io_list cut = bdev_io_list_extract(&channel->waiting, requests);
    bool any = false;

    for (struct bdev_io *io; (io = bdev_io_list_pop(&cut));)
        drop_hold(io, -ECANCELED);
    for (unsigned i = 0; channel->free_count < CHANNEL_SLOTS && i < CHANNEL_SLOTS; i++) {
        struct remote_slot *slot = &channel->slots[i];

        if (slot->parent && bdev_span_has(requests, slot->parent)) {
            store_relaxed(&slot->orphaned, true);
            drop_hold(slot->parent, -ECANCELED);
            slot->parent = NULL;
            any = true;
        }
    }
    if (!any)
        return;
    store_relaxed(&channel->remote->stalled, true);
    /* Before the completion phase, and so before any request that is to come after these. */
    __atomic_fetch_add(&channel->remote->cuts, 1, __ATOMIC_RELEASE);
    remote_wake(channel->remote);
}

void remote_send_back(struct remote_slot *slot, int status)
{
    struct remote *remote = slot->remote;

    slot->status = status;
    pthread_mutex_lock(&remote->lock);
    if (remote->has_reactors)
        reactor_send(slot->channel->reactor, &slot->message);
    pthread_mutex_unlock(&remote->lock);
}

bool remote_orphans_have_ended(struct remote *remote, const struct remote_slots *under_way)
{
    uint64_t cuts = load_acquire(&remote->cuts);
    const struct remote_slot *slot;

    if (cuts == remote->cuts_passed)
        return true;
    TAILQ_FOREACH (slot, under_way, link)
        if (slot->io.op != BDEV_READ && slot->io.op != BDEV_FLUSH && load_relaxed(&slot->orphaned))
            return false;
    remote->cuts_passed = cuts;
    return true;
}

void bdev_remote_leave(struct bdev_span requests)
{
    struct remote *remote;

    pthread_mutex_lock(&remotes_lock);
    LIST_FOREACH (remote, &remotes, link)
        if (bdev_span_covers(requests, load_relaxed(&remote->last_io))) {
            store_relaxed(&remote->last_io, NULL);
            store_release(&remote->leaving, true);
            remote_wake(remote);
        }
    pthread_mutex_unlock(&remotes_lock);
}

static void enlist(void *argument)
{
    struct remote_channel *channel = argument;

    bdev_holder_add(&channel->holder);
}

static void delist(void *argument)
{
    struct remote_channel *channel = argument;

    ASSERT(!channel->waiting.first);
    timer_cancel(&channel->timer);
    bdev_holder_remove(&channel->holder);
}

static bool channel_init(struct remote_channel *channel, struct remote *remote,
                         struct reactor *reactor)
{
    channel->remote = remote;
    channel->reactor = reactor;
    channel->timer.fire = go_on;
    channel->holder = (struct bdev_holder){any_is_stuck, cut_off};
    if (!(channel->buffers = pages_alloc(CHANNEL_SLOTS * SLOT_BYTES)))
        return false;
    /* A small request is to touch one small page. */
    madvise(channel->buffers, CHANNEL_SLOTS * SLOT_BYTES, MADV_NOHUGEPAGE);
    for (unsigned i = 0; i < CHANNEL_SLOTS; i++) {
        channel->slots[i] = (struct remote_slot){.message.run = take_back,
                                                 .remote = remote,
                                                 .channel = channel,
                                                 .io.buffer = channel->buffers + i * SLOT_BYTES};
        channel->free[channel->free_count++] = &channel->slots[i];
    }
    return true;
}

void remote_init(struct remote *remote)
{
    *remote = (struct remote){.wake_fd = -1, .lock = PTHREAD_MUTEX_INITIALIZER};
    sem_init(&remote->wake, 0, 0);
    pthread_mutex_lock(&remotes_lock);
    LIST_INSERT_HEAD(&remotes, remote, link);
    pthread_mutex_unlock(&remotes_lock);
}

int remote_start(struct remote *remote, struct error *error)
{
    remote->channels = must_alloc((reactor_count + 1) * sizeof(*remote->channels));
    for (unsigned i = 0; i < reactor_count; i++)
        if (!channel_init(&remote->channels[i], remote, reactors[i]))
            return fail(error, -ENOMEM, "no memory is left for a remote bdev's buffers");
    for (unsigned i = 0; i < reactor_count; i++)
        reactor_call(reactors[i], enlist, &remote->channels[i]);
    pthread_mutex_lock(&remote->lock);
    remote->has_reactors = true;
    pthread_mutex_unlock(&remote->lock);
    return 0;
}

void remote_stop(struct remote *remote)
{
    pthread_mutex_lock(&remote->lock);
    remote->has_reactors = false;
    pthread_mutex_unlock(&remote->lock);
    /* The orphans that were sent until now arrive before these calls. */
    for (unsigned i = 0; i < reactor_count; i++)
        reactor_call(reactors[i], delist, &remote->channels[i]);
}

void remote_free(struct remote *remote)
{
    pthread_mutex_lock(&remotes_lock);
    LIST_REMOVE(remote, link);
    pthread_mutex_unlock(&remotes_lock);
    /* With the reactors gone, so is their count. The list ends with a channel that has no buffers.
     */
    for (struct remote_channel *channel = remote->channels; channel && channel->buffers; channel++)
        pages_free(channel->buffers, CHANNEL_SLOTS * SLOT_BYTES);
    free(remote->channels);
    sem_destroy(&remote->wake);
    pthread_mutex_destroy(&remote->lock);
}
