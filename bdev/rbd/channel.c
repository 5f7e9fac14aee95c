/* The reactors' side of an RBD bdev: slots, copies to and from them, and cutting requests off. */
#include <stdlib.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "base/iov.h"
#include "bdev/rbd/disk.h"
#include "bdev/remote.h"

/* Discard and write-zeroes need no buffer, but librbd makes a request for each object. */
#define RANGE_BYTES (64 * MIB)
/* What writes may copy, and reads too, before the reactor's other queues get a turn. */
#define TURN_COPY_BYTES MIB
#define STUCK_NS NS_PER_S

_Static_assert(RBD_DISKS_MAX <= TIMERS_MAX / 8, "each channel has a timer");

/* In a request's scratch. */
struct progress {
    uint64_t arrival; /* ticks */
    uint64_t issued;  /* bytes */
    unsigned holds;   /* one for each slot, and one while it is waiting */
};

static __thread struct {
    LIST_HEAD(, channel) channels;
    uint64_t turn, gathered, scattered;
} self;

static struct progress *progress_of(struct bdev_io *io)
{
    return bdev_io_scratch(io, struct progress);
}

static void drop_hold(struct bdev_io *io, int status)
{
    io->status = io->status ?: status;
    if (--progress_of(io)->holds == 0)
        bdev_complete(io, io->status);
}

static void fill(struct slot *slot, struct bdev_io *io)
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
    slot->io.offset = offset;
    slot->io.length = length;
    if (io->op == BDEV_WRITE)
        self.gathered += iov_gather(slot->io.buffer, io->iov, io->iov_count, slot->skip, length);
    progress->issued += length;
    progress->holds++;
}

static void note_turn(void)
{
    if (self.turn != reactor_self->now) {
        self.turn = reactor_self->now;
        self.gathered = self.scattered = 0;
    }
}

static void issue_waiting(struct channel *channel)
{
    struct rbd_disk *disk = channel->disk;
    struct bdev_io *io;

    note_turn();
    while ((io = channel->waiting.first) && channel->free_count) {
        if (io->op == BDEV_WRITE && self.gathered >= TURN_COPY_BYTES) {
            timer_set(&channel->timer, reactor_self->now + 1);
            return;
        }
        struct slot *slot = channel->free[--channel->free_count];

        fill(slot, io);
        if (progress_of(io)->issued == io->length)
            drop_hold(bdev_io_list_pop(&channel->waiting), 0);
        if (mailbox_post(&disk->posted, &slot->message.mail))
            sem_post(&disk->wake);
    }
}

static void go_on(struct timer *timer)
{
    issue_waiting(container_of(timer, struct channel, timer));
}

void channel_submit(struct bdev *bdev, struct bdev_io *io)
{
    struct rbd_disk *disk = disk_of(bdev);
    struct channel *channel = &disk->channels[reactor_self->index];

    if (bdev->shared)
        store_relaxed(&disk->last_io, io);
    io->status = 0;
    *progress_of(io) = (struct progress){.arrival = reactor_self->now, .holds = 1};
    bdev_io_list_push(&channel->waiting, io);
    issue_waiting(channel);
}

static void take_back(struct message *message)
{
    struct slot *slot = container_of(message, struct slot, message);
    struct channel *channel = slot->channel;
    struct bdev_io *io = slot->parent;

    if (io) {
        if (io->op == BDEV_READ && slot->status == 0) {
            note_turn();
            if (self.scattered >= TURN_COPY_BYTES) {
                reactor_send(reactor_self, message); /* for the next turn */
                return;
            }
            self.scattered +=
                iov_scatter(io->iov, io->iov_count, slot->skip, slot->io.buffer, slot->io.length);
        }
        if (load_relaxed(&channel->disk->stalled))
            store_relaxed(&channel->disk->stalled, false);
        drop_hold(io, slot->status);
    }
    slot->parent = NULL;
    channel->free[channel->free_count++] = slot;
    issue_waiting(channel);
}

static bool is_stuck(const struct channel *channel, struct bdev_io *io, struct bdev_span requests)
{
    return io && bdev_span_has(requests, io) &&
           (load_relaxed(&channel->disk->stalled) ||
            reactor_self->now > progress_of(io)->arrival + ticks_from_ns(STUCK_NS));
}

bool bdev_remote_is_stuck(struct bdev_span requests)
{
    struct channel *channel;

    LIST_FOREACH (channel, &self.channels, link) {
        for (struct bdev_io *io = channel->waiting.first; io; io = io->next)
            if (is_stuck(channel, io, requests))
                return true;
        for (unsigned i = 0; channel->free_count < CHANNEL_SLOTS && i < CHANNEL_SLOTS; i++)
            if (is_stuck(channel, channel->slots[i].parent, requests))
                return true;
    }
    return false;
}

static void cut_off(struct channel *channel, struct bdev_span requests)
{
    struct bdev_io_list waiting = channel->waiting;
    bool any = false;

    channel->waiting = (struct bdev_io_list){0};
    for (struct bdev_io *io; (io = bdev_io_list_pop(&waiting));)
        if (bdev_span_has(requests, io))
            drop_hold(io, -ECANCELED);
        else
            bdev_io_list_push(&channel->waiting, io);

    for (unsigned i = 0; channel->free_count < CHANNEL_SLOTS && i < CHANNEL_SLOTS; i++) {
        struct slot *slot = &channel->slots[i];

        if (slot->parent && bdev_span_has(requests, slot->parent)) {
            store_relaxed(&slot->orphaned, true);
            drop_hold(slot->parent, -ECANCELED);
            slot->parent = NULL;
            any = true;
        }
    }
    if (!any)
        return;
    store_relaxed(&channel->disk->stalled, true);
    /* Before the completion phase, and so before any request that is to come after these. */
    __atomic_fetch_add(&channel->disk->cuts, 1, __ATOMIC_RELEASE);
    sem_post(&channel->disk->wake);
}

void bdev_remote_cut_off(struct bdev_span requests)
{
    struct channel *channel;

    LIST_FOREACH (channel, &self.channels, link)
        cut_off(channel, requests);
}

static void enlist(void *argument)
{
    struct channel *channel = argument;

    LIST_INSERT_HEAD(&self.channels, channel, link);
}

static void delist(void *argument)
{
    struct channel *channel = argument;

    ASSERT(!channel->waiting.first);
    timer_cancel(&channel->timer);
    LIST_REMOVE(channel, link);
}

static bool channel_init(struct channel *channel, struct rbd_disk *disk, struct reactor *reactor)
{
    channel->disk = disk;
    channel->reactor = reactor;
    channel->timer.fire = go_on;
    if (!(channel->buffers = pages_alloc(CHANNEL_SLOTS * SLOT_BYTES)))
        return false;
    /* A small request is to touch one small page. */
    madvise(channel->buffers, CHANNEL_SLOTS * SLOT_BYTES, MADV_NOHUGEPAGE);
    for (unsigned i = 0; i < CHANNEL_SLOTS; i++) {
        channel->slots[i] = (struct slot){.message.run = take_back,
                                          .channel = channel,
                                          .io.buffer = channel->buffers + i * SLOT_BYTES};
        channel->free[channel->free_count++] = &channel->slots[i];
    }
    return true;
}

int channels_start(struct rbd_disk *disk, struct error *error)
{
    disk->channels = must_alloc((reactor_count + 1) * sizeof(*disk->channels));
    for (unsigned i = 0; i < reactor_count; i++)
        if (!channel_init(&disk->channels[i], disk, reactors[i])) {
            channels_free(disk);
            return fail(error, -ENOMEM, "no memory is left for an RBD bdev's buffers");
        }
    for (unsigned i = 0; i < reactor_count; i++)
        reactor_call(reactors[i], enlist, &disk->channels[i]);
    pthread_mutex_lock(&disk->lock);
    disk->has_reactors = true;
    pthread_mutex_unlock(&disk->lock);
    return 0;
}

void channels_stop(struct rbd_disk *disk)
{
    pthread_mutex_lock(&disk->lock);
    disk->has_reactors = false;
    pthread_mutex_unlock(&disk->lock);
    /* The orphans that were sent until now arrive before these calls. */
    for (unsigned i = 0; i < reactor_count; i++)
        reactor_call(reactors[i], delist, &disk->channels[i]);
}

/* The reactors may be gone by now, so the list ends with a channel that has no buffers. */
void channels_free(struct rbd_disk *disk)
{
    for (struct channel *channel = disk->channels; channel && channel->buffers; channel++)
        pages_free(channel->buffers, CHANNEL_SLOTS * SLOT_BYTES);
    free(disk->channels);
    disk->channels = NULL;
}
