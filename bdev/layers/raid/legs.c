/* How bdevs become legs of an array, and stop being that. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/control.h"
#include "base/dma.h"
#include "base/events.h"
#include "base/log.h"
#include "bdev/core/children.h"
#include "bdev/layers/raid/mirror.h"

#define IDLE_POLL_US 2000

/* Those that have left their slots with requests in flight. */
static LIST_HEAD(, raid_leg) lingering;

struct label_read {
    struct bdev_io io;
    struct iovec iov;
    struct bdev *bdev;
    struct event done;
};

static void on_label(struct bdev_io *io)
{
    event_signal(&container_of(io, struct label_read, io)->done);
}

static void submit(void *argument)
{
    struct label_read *read = argument;

    bdev_submit(read->bdev, &read->io);
}

/* Says whether the request has succeeded in time. */
static bool ask(struct label_read *read, struct bdev_io io, uint64_t timeout_ns)
{
    CONTROL_UNLOCKED("its storage");

    read->io = io;
    read->io.flags = BDEV_INTERNAL;
    read->io.done = on_label;
    read->done = (struct event){0};
    reactor_call(reactors[0], submit, read);
    if (reactor_self)
        reactor_await(&read->done);
    return event_wait_for(&read->done, timeout_ns) && !read->io.status;
}

static void drop_read(struct raid_leg *leg)
{
    dma_free(leg->read->iov.iov_base, leg->read->iov.iov_len);
    free(leg->read);
    leg->read = NULL;
}

/* The caller has the claims of the whole array, which a leg that hangs must not keep. */
static void read_label(struct raid_leg *leg, uint64_t timeout_ns)
{
    struct label_read *read = leg->read = must_alloc(sizeof(*read));
    size_t bytes = raid_label_bytes(leg->user.bdev);

    *read = (struct label_read){.iov = {dma_alloc(bytes), bytes}, leg->user.bdev};
    ASSERT(read->iov.iov_base);
    leg->label.kind = LABEL_UNREADABLE;
    if (ask(read, (struct bdev_io){BDEV_READ, .iov_count = 1, .iov = &read->iov, .length = bytes},
            timeout_ns))
        raid_label_parse(&leg->label, read->iov.iov_base, leg->user.bdev);
    /* A daemon that was killed while it wrote the superblock may have left it in a cache only. */
    if (leg->label.kind == LABEL_VALID && mirror_needs_barrier(MIRROR_BARRIER_FOUND) &&
        !ask(read, (struct bdev_io){BDEV_FLUSH}, timeout_ns))
        leg->label.kind = LABEL_UNREADABLE;
    if (event_is_signalled(&read->done))
        drop_read(leg);
}

bool leg_is_idle(const struct raid_leg *leg)
{
    return (!leg->read || event_is_signalled(&leg->read->done)) &&
           (!leg->mirrored || mirror_leg_is_idle(leg->mirrored));
}

static void leg_free(struct raid_leg *leg)
{
    if (leg->read)
        drop_read(leg);
    if (leg->mirrored)
        mirror_leg_free(leg->mirrored);
    bdev_close(&leg->user);
    LIST_REMOVE(leg, link);
    free(leg);
}

void raids_reap(void)
{
    for (struct raid_leg *leg = LIST_FIRST(&lingering), *next; leg; leg = next) {
        next = LIST_NEXT(leg, link);
        if (!leg->closing && leg_is_idle(leg))
            leg_free(leg);
    }
}

void leg_release(struct raid *raid, unsigned slot)
{
    struct raid_leg *leg = raid->slots[slot].leg;

    if (!leg)
        return;
    raid->slots[slot].leg = NULL;
    leg->raid = NULL;
    LIST_INSERT_HEAD(&lingering, leg, link);
    raids_reap();
}

static void tell(struct raid *raid, unsigned slot, const char *what, const char *why)
{
    struct raid_slot *place = &raid->slots[slot];

    snprintf(place->trouble, sizeof(place->trouble), "%s", why);
    log_error("mirror '%s' %s its leg '%s': %s", raid->name, what, place->name, why);
    events_post("changed", "raid", raid->name, "it %s its leg '%s': %s", what, place->name, why);
}

void leg_leave_out(struct raid *raid, unsigned slot, const char *why)
{
    raid->slots[slot].leg->state = LEG_LEFT_OUT;
    tell(raid, slot, "leaves out", why);
}

bool leg_retire(struct raid *raid, unsigned slot, const char *why)
{
    struct raid_leg *leg = raid->slots[slot].leg;
    char text[128];

    if (!leg->mirrored || !mirror_leg_detach(leg->mirrored))
        return false;

    int failure = load_relaxed(&leg->mirrored->failure);
    if (failure == -ETIMEDOUT)
        snprintf(text, sizeof(text), "it gave no answer for %u ms", raid->settings.timeout_ms);
    else
        snprintf(text, sizeof(text), "a request has failed: %s", strerror(-failure));
    leg->state = LEG_FAILED;
    bdev_drop_child(raid->bdev, leg->user.bdev);
    tell(raid, slot, "has lost", (!failure || failure == -ENODEV) && why ? why : text);
    return true;
}

/* The bdev keeps the buffers of its requests, so this has no deadline. */
static void await_idle(const struct raid_leg *leg)
{
    CONTROL_UNLOCKED("its storage");

    while (!leg_is_idle(leg))
        if (reactor_self)
            reactor_turn(reactor_self);
        else
            usleep(IDLE_POLL_US);
}

static void on_removed(struct bdev_user *user)
{
    struct raid_leg *leg = container_of(user, struct raid_leg, user);
    struct raid *raid = leg->raid;
    unsigned slot = 0;

    leg->closing = true;
    while (raid && raid->slots[slot].leg != leg)
        slot++;
    if (raid && leg->state == LEG_ACTIVE && !leg_retire(raid, slot, "its bdev was removed")) {
        log_error("array '%s' goes offline: it cannot do without bdev '%s'", raid->name,
                  user->bdev->name);
        wait_for(raid, "raid_incomplete", "its leg '%s' has been removed", user->bdev->name);
        raid_stop(raid);
    } else if (raid) {
        raid->has_news = true;
        leg_release(raid, slot);
    }
    await_idle(leg);
    leg_free(leg);
}

static int check_fit(const struct raid *raid, const struct bdev *bdev, struct error *error)
{
    if (bdev->read_only || bdev->shared)
        return fail(error, -EINVAL, "bdev '%s' is %s, and so cannot be a leg of array '%s'",
                    bdev->name, bdev->read_only ? "read-only" : "shared with other daemons",
                    raid->name);
    return bdev_check_child(raid->bdev, bdev, error);
}

int leg_open(struct raid *raid, unsigned slot, struct bdev *bdev, struct error *error)
{
    struct raid_leg *leg = must_alloc(sizeof(*leg));

    snprintf(leg->title, sizeof(leg->title), "array '%s'", raid->name);
    leg->user = (struct bdev_user){.name = leg->title, .removed = on_removed};
    if (check_fit(raid, bdev, error) < 0 || bdev_open(bdev, &leg->user, error) < 0) {
        free(leg);
        return error->code;
    }
    read_label(leg, MAX(raid->settings.timeout_ms * NS_PER_MS, NS_PER_S));
    leg->raid = raid;
    raid->slots[slot] = (struct raid_slot){.leg = leg};
    memcpy(raid->slots[slot].name, bdev->name, NAME_BYTES);
    raid->has_news = true;
    return 0;
}

struct raid_leg_info raid_leg_info(const struct raid *raid, unsigned slot)
{
    static const char *const states[] = {"waiting", "in_sync", "failed", "left_out"};
    const struct raid_leg *leg = raid->slots[slot].leg;
    struct raid_leg_info info = {.state = raid->slots[slot].name[0] ? "missing" : "empty"};

    if (raid->bdev) {
        info.data_offset = container_of(raid->bdev, struct raid_bdev, bdev)->data_offset;
        info.data_bytes = container_of(raid->bdev, struct raid_bdev, bdev)->data_bytes;
    }
    if (!leg)
        return info;
    info.bdev = leg->user.bdev;
    info.state = states[leg->state];
    if (leg->state == LEG_ACTIVE && leg->mirrored &&
        !(mirror_in_sync(leg->mirrored->mirror) & BIT(slot)))
        info.state = mirror_live(leg->mirrored->mirror) & BIT(slot) ? "rebuilding" : "failed";
    return info;
}
