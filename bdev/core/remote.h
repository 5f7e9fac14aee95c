/*
 * What back ends share whose storage is across a network. That can be away for hours, and a request
 * that was sent cannot be recalled. So they work on private buffers, and let go of a request that
 * is cut off (bdev/core/cancel.h) before the storage has ended it.
 *
 * A reactor cuts requests into slots, each with a buffer, and posts them to the back end's thread,
 * which sends them back as messages. Only the reactor touches a request and its buffers, so it can
 * let go of them at any time: the slot is then an orphan. Nothing newer may start while an orphan
 * can still change the storage.
 */
#pragma once

#include <semaphore.h>

#include "bdev/core/cancel.h"

#define REMOTES_MAX (TIMERS_MAX / 8) /* each channel has a timer */

/* One call to the storage. */
struct remote_io {
    enum bdev_op op;
    bool may_unmap, fua;
    uint64_t offset, length;
    void *buffer;

    /* For the back end. */
    void (*ended)(struct remote_io *io);
    void *completion;
    int status;
};

struct remote_slot {
    struct message message; /* its mail also takes it to the back end's thread */
    struct remote *remote;
    struct remote_channel *channel;
    struct bdev_io *parent; /* the reactor's. NULL in a free slot and in an orphan */
    uint64_t skip;          /* where in the parent it starts */
    bool orphaned;          /* set by the reactor, and read by the back end */
    struct remote_io io;
    int status;
    TAILQ_ENTRY(remote_slot) link; /* the back end's */
};

TAILQ_HEAD(remote_slots, remote_slot);

struct remote {
    struct remote_channel *channels; /* one for each reactor, once it has been started */

    /* For the back end's thread, which remote_wake() wakes. */
    sem_t wake;
    int wake_fd; /* -1, or an eventfd of the back end's that takes the place of `wake` */
    struct mailbox posted;
    uint64_t cuts;        /* grows after slots have been orphaned */
    uint64_t cuts_passed; /* no orphan of so many cuts is writing */
    bool leaving;         /* its submitter has stopped */

    /* The reactors'. */
    const void *last_io; /* never followed */
    bool stalled;        /* requests were cut off, and none has completed since */

    pthread_mutex_t lock; /* held briefly, and never by a reactor */
    bool has_reactors;    /* slots may be sent to them */
    LIST_ENTRY(remote) link;
};

/*
 * These are called in this order, off the reactors. At the stop it must have no requests, but may
 * have orphans.
 */
void remote_init(struct remote *remote);
int remote_start(struct remote *remote, struct error *error);
void remote_stop(struct remote *remote);
/* Frees it, once the back end has no slots left. The reactors may be gone by then. */
void remote_free(struct remote *remote);

/* The bdev needs no limits, since requests are cut into slots here. It runs on a reactor. */
void remote_submit(struct remote *remote, const struct bdev *bdev, struct bdev_io *io);

/* Any thread may call it. */
void remote_wake(struct remote *remote);

/* Returns a slot that has ended to its reactor. It runs on the back end's thread. */
void remote_send_back(struct remote_slot *slot, int status);
/*
 * Returns whether a slot may go to the storage now, given those that are there. It is asked before
 * each.
 */
bool remote_orphans_have_ended(struct remote *remote, const struct remote_slots *under_way);

/*
 * Tells the back ends that the requests' submitter has stopped, and may go on at another host.
 * Reactors must not call it.
 */
void bdev_remote_leave(struct bdev_span requests);
