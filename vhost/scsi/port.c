/* The life cycle of LUNs, and of the disks behind them. With the control lock. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/control.h"
#include "base/dma.h"
#include "base/log.h"
#include "bdev/core/cancel.h"
#include "vhost/scsi/barrier.h"
#include "vhost/scsi/store.h"

/* Longer than a command takes to count as stuck. */
#define SURVEY_NS (2 * NS_PER_S)

static LIST_HEAD(, scsi_disk) disks;
static unsigned disk_count;

static void update_access(struct scsi_lun *lun)
{
    const struct scsi_disk *disk = lun->disk;
    bool protected = lun->options.read_only || disk->modes.write_protected;

    lun->denied =
        reservations_deny(&disk->reservations, lun->port->name) | (protected ? ACCESS_MODIFY : 0);
}

void scsi_disk_update_access(struct scsi_disk *disk)
{
    struct scsi_lun *lun;

    LIST_FOREACH (lun, &disk->luns, link)
        update_access(lun);
}

static void disk_free(struct scsi_disk *disk)
{
    if (disk->buffers)
        dma_free(disk->buffers, reactor_count * LANE_BUFFER_BYTES);
    free(disk->lanes);
    pages_free(disk, sizeof(*disk));
}

static struct scsi_disk *disk_create(struct bdev *bdev, struct error *error)
{
    if (disk_count == SCSI_DISKS_MAX) {
        error_format(error, -ENOSPC, "cannot serve bdev '%s': the limit is %d SCSI disks",
                     bdev->name, SCSI_DISKS_MAX);
        return NULL;
    }

    struct scsi_disk *disk = pages_alloc(sizeof(*disk));
    if (!disk || !(disk->buffers = dma_alloc(reactor_count * LANE_BUFFER_BYTES))) {
        if (disk)
            disk_free(disk);
        error_format(error, -ENOMEM, "no memory is left to serve bdev '%s'", bdev->name);
        return NULL;
    }
    if (scsi_store_load(bdev, &disk->reservations, error) < 0) {
        disk_free(disk);
        return NULL;
    }
    disk->bdev = bdev;
    memcpy(disk->name, bdev->name, sizeof(disk->name));
    uuid_copy(disk->uuid, bdev->uuid);
    disk->home = reactors[disk_count++ % reactor_count];
    disk->lanes = must_alloc(reactor_count * sizeof(*disk->lanes));
    STAILQ_INIT(&disk->barriers);
    for (unsigned i = 0; i < reactor_count; i++) {
        struct scsi_lane *lane = &disk->lanes[i];

        lane->disk = disk;
        lane->buffer = disk->buffers + i * LANE_BUFFER_BYTES;
        STAILQ_INIT(&lane->blocked);
        STAILQ_INIT(&lane->borrowers);
    }
    LIST_INSERT_HEAD(&disks, disk, link);
    return disk;
}

static struct scsi_disk *disk_for(struct bdev *bdev, struct error *error)
{
    struct scsi_disk *disk;

    LIST_FOREACH (disk, &disks, link)
        if (disk->bdev == bdev)
            return disk;
    return disk_create(bdev, error);
}

struct awaited_barrier {
    struct scsi_barrier barrier;
    struct event lifted;
};

static void raise_awaited(void *barrier)
{
    barrier_raise(barrier);
}

static void signal_lifted(struct scsi_barrier *barrier)
{
    event_signal(&container_of(barrier, struct awaited_barrier, barrier)->lifted);
}

static void join_disk(struct scsi_barrier *barrier)
{
    LIST_INSERT_HEAD(&barrier->lun->disk->luns, barrier->lun, link);
    update_access(barrier->lun);
    barrier_lift(barrier);
}

static void leave_disk(struct scsi_barrier *barrier)
{
    LIST_REMOVE(barrier->lun, link);
    barrier_lift(barrier);
}

struct survey {
    const struct scsi_lun *lun;
    bool whole_disk;
    bool others_stuck, may_wait; /* for other LUNs' commands */
};

static struct bdev_span span_of(const struct scsi_command *command)
{
    return (struct bdev_span){&command->io, sizeof(command->io)};
}

static void survey_lane(void *argument)
{
    struct survey *survey = argument;
    const struct scsi_disk *disk = survey->lun->disk;
    const struct scsi_lane *lane = &disk->lanes[reactor_self->index];
    const struct scsi_command *command;

    survey->may_wait |= reactor_self == disk->home && !STAILQ_EMPTY(&disk->barriers);
    survey->may_wait |= lane->borrower && lane->borrower->lun != survey->lun;
    LIST_FOREACH (command, &lane->active, active)
        if (command->lun != survey->lun && !survey->others_stuck)
            survey->others_stuck = bdev_is_stuck(span_of(command));
}

/* What we would wait behind is watched for a while, since an outage may have only just begun. */
int scsi_check_unstuck(const struct scsi_lun *lun, struct error *error)
{
    for (uint64_t end = clock_ns() + SURVEY_NS; lun->bdev->remote && clock_ns() < end;) {
        struct survey survey = {lun};

        for (unsigned i = 0; i < reactor_count; i++)
            reactor_call(reactors[i], survey_lane, &survey);
        if (survey.others_stuck)
            return fail(error, -EBUSY,
                        "the storage of bdev '%s' does not answer another controller's commands; "
                        "try again when it does, or delete the bdev",
                        lun->bdev->name);
        if (!survey.may_wait)
            break;
        CONTROL_UNLOCKED("its storage");
        usleep(BDEV_STUCK_CHECK_NS / 1000);
    }
    return 0;
}

/* Their LUN is going, so commands that remote storage does not answer may as well fail now. */
static void cut_off_stuck(void *argument)
{
    const struct survey *survey = argument;
    struct scsi_command *command;

    LIST_FOREACH (command, &lane_of(survey->lun)->active, active)
        if ((survey->whole_disk || command->lun == survey->lun) && bdev_is_stuck(span_of(command)))
            bdev_cut_off(span_of(command));
}

/*
 * Runs `held` when the LUN has no commands. Other LUNs' commands are waited for only if an earlier
 * barrier waits for them, or they have a lane's buffer.
 */
static void when_idle(struct scsi_lun *lun, void (*held)(struct scsi_barrier *), bool disk_is_going)
{
    static const bool always = true;
    struct awaited_barrier awaited = {{.lun = lun,
                                       .scope = SCOPE_LUN,
                                       .unthrottle = &always,
                                       .held = held,
                                       .lifted = signal_lifted}};

    CONTROL_UNLOCKED("a VM's I/O to end");
    reactor_call(lun->disk->home, raise_awaited, &awaited.barrier);
    while (lun->bdev->remote && !event_wait_for(&awaited.lifted, BDEV_STUCK_CHECK_NS))
        for (unsigned i = 0; i < reactor_count; i++)
            reactor_call(reactors[i], cut_off_stuck, &(struct survey){lun, disk_is_going});
    reactor_await(&awaited.lifted);
}

static void announce(struct scsi_port *port, enum scsi_change change, unsigned target,
                     unsigned number)
{
    for (struct scsi_lun *lun = scsi_next_lun(port->targets[target], 0); lun;
         lun = scsi_next_lun(port->targets[target], lun->number + 1))
        if (lun->number != number)
            scsi_raise(lun, ATTENTION_LUNS_CHANGED);
    if (port->changed)
        port->changed(port, change, target, number);
}

static void detach(struct scsi_lun *lun, bool disk_is_going);

static void on_removed(struct bdev_user *user)
{
    detach(container_of(user, struct scsi_lun, user), true);
}

static void on_resized(struct bdev_user *user)
{
    struct scsi_lun *lun = container_of(user, struct scsi_lun, user);

    scsi_raise(lun, ATTENTION_CAPACITY_CHANGED);
    lun->port->changed(lun->port, SCSI_LUN_RESIZED, lun->target, lun->number);
}

static void on_replaced(struct bdev_user *user)
{
    struct scsi_lun *lun = container_of(user, struct scsi_lun, user);

    store_release(&lun->bdev, user->bdev);
    lun->disk->bdev = user->bdev;
}

static int check_place(const struct scsi_port *port, unsigned target, unsigned number,
                       const struct bdev *bdev, struct error *error)
{
    struct bdev_user *user;

    if (target >= SCSI_TARGETS || number >= SCSI_LUNS)
        return fail(error, -EINVAL, "a target's number is from 0 to %d, and a LUN's from 0 to %d",
                    SCSI_TARGETS - 1, SCSI_LUNS - 1);

    const struct scsi_lun *other = scsi_find_lun(port->targets[target], number);
    if (other)
        return fail(error, -EEXIST, "controller '%s' already has bdev '%s' as target %u, LUN %u",
                    port->name, other->bdev->name, target, number);
    TAILQ_FOREACH (user, &bdev->users, link)
        if (user->name == port->user_name)
            return fail(error, -EBUSY, "controller '%s' already serves bdev '%s'", port->name,
                        bdev->name);
    return 0;
}

static int check_migration(const struct scsi_lun *lun, struct error *error)
{
    if (!lun->port->migratable || (!lun->options.shared && !lun->disk->reservations.count))
        return 0;
    return fail(error, -EBUSY, "bdev '%s' %s, so it cannot go on the migratable controller '%s'",
                lun->bdev->name,
                lun->options.shared ? "would be shared between VMs"
                                    : "has a SCSI reservation or registration",
                lun->port->name);
}

static void drop_if_unused(struct scsi_disk *disk)
{
    if (!LIST_EMPTY(&disk->luns))
        return;
    LIST_REMOVE(disk, link);
    disk_count--;
    disk_free(disk);
}

int scsi_port_attach(struct scsi_port *port, unsigned target, unsigned number, struct bdev *bdev,
                     struct scsi_lun_options options, struct error *error)
{
    if (check_place(port, target, number, bdev, error) < 0)
        return error->code;

    struct scsi_lun *lun = must_alloc(sizeof(*lun));
    options.read_only |= bdev->read_only;
    snprintf(port->user_name, sizeof(port->user_name), "controller '%s'", port->name);
    *lun = (struct scsi_lun){
        .bdev = bdev,
        .attentions = BIT(ATTENTION_POWER_ON),
        .block_shift = __builtin_ctz(bdev->block_size),
        .write_flags = options.write_through ? BDEV_FUA : 0,
        .port = port,
        .target = target,
        .number = number,
        .options = options,
        .user = {.name = port->user_name,
                 .claim = options.shared      ? BDEV_CLAIM_SHARED
                          : options.read_only ? BDEV_CLAIM_READ
                                              : BDEV_CLAIM_EXCLUSIVE,
                 .removed = on_removed,
                 .resized = on_resized,
                 .replaced = on_replaced,
                 .vms = port->vms},
    };
    if (bdev_open(bdev, &lun->user, error) < 0 || !(lun->disk = disk_for(bdev, error)) ||
        check_migration(lun, error) < 0 || scsi_check_unstuck(lun, error) < 0) {
        if (lun->disk)
            drop_if_unused(lun->disk);
        bdev_close(&lun->user);
        free(lun);
        return error->code;
    }
    if (options.shared && !scsi_store_is_open())
        log_warning("bdev '%s' is shared, and a restart will lose its reservations, and any fence "
                    "with them; start the daemon with --state-dir",
                    bdev->name);
    lun->lanes = lun->disk->lanes;
    when_idle(lun, join_disk, false);

    if (!port->targets[target])
        store_release(&port->targets[target], must_alloc(sizeof(struct scsi_target)));
    store_release(&port->targets[target]->luns[number], lun);
    counter_add(&port->targets[target]->lun_count, 1);
    announce(port, SCSI_LUN_ADDED, target, number);
    return 0;
}

static void do_nothing(void *unused)
{
}

static void detach(struct scsi_lun *lun, bool disk_is_going)
{
    struct scsi_target *target = lun->port->targets[lun->target];
    struct scsi_disk *disk = lun->disk;

    store_relaxed(&target->luns[lun->number], NULL);
    counter_add(&target->lun_count, -1);
    /* After this, whatever has found the LUN is active, blocked, or ahead of our barrier. */
    for (unsigned i = 0; i < reactor_count; i++)
        reactor_call(reactors[i], do_nothing, NULL);
    when_idle(lun, leave_disk, disk_is_going);

    drop_if_unused(disk);
    bdev_close(&lun->user);
    announce(lun->port, SCSI_LUN_REMOVED, lun->target, lun->number);
    free(lun);
}

void scsi_port_detach(struct scsi_lun *lun)
{
    detach(lun, false);
}

void scsi_port_clear(struct scsi_port *port)
{
    port->changed = NULL;
    for (unsigned i = 0; i < SCSI_TARGETS; i++) {
        for (unsigned number = 0; port->targets[i] && number < SCSI_LUNS; number++)
            if (port->targets[i]->luns[number])
                scsi_port_detach(port->targets[i]->luns[number]);
        free(port->targets[i]);
        port->targets[i] = NULL;
    }
}
