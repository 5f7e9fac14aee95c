/*
 * A stop releases its own queue's throttled requests. But one of its commands may be waiting for
 * those of another queue, behind a barrier or for a lane's buffer. So lanes where anything waits
 * look for that now and then, and release those too.
 */
#include "base/clock.h"
#include "bdev/core/qos.h"
#include "vhost/scsi/disk.h"

#define WATCH_NS (10 * NS_PER_MS)
_Static_assert(SCSI_DISKS_MAX <= TIMERS_MAX / 8, "each lane has a timer");

static const bool always = true;

static bool is_set(const bool *flag)
{
    return flag && load_relaxed(flag);
}

static struct scsi_port *find_stopping_port(const struct scsi_command_queue *commands)
{
    const struct scsi_command *command;

    STAILQ_FOREACH (command, commands, waiting)
        if (is_set(command->io.unthrottle))
            return command->lun->port;
    return NULL;
}

static void release_for(struct scsi_port *port)
{
    uint64_t paid = bdev_qos_unthrottle(), known = load_relaxed(&port->paid_at);

    if (!paid)
        return;
    store_relaxed(&port->qos_changes, load_relaxed(&qos_changes));
    while (known < paid && !__atomic_compare_exchange_n(&port->paid_at, &known, paid, true,
                                                        __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        ;
}

static void watch_barrier(struct scsi_lane *lane)
{
    struct scsi_disk *disk = lane->disk;
    struct scsi_port *port = find_stopping_port(&lane->blocked);
    struct scsi_command *command;
    struct scsi_barrier *barrier;

    if (reactor_self == disk->home)
        STAILQ_FOREACH (barrier, &disk->barriers, link)
            if (is_set(barrier->unthrottle))
                port = barrier->lun->port;
    if (port)
        store_relaxed(&disk->stopping_port, port);
    else if (!(port = load_relaxed(&disk->stopping_port)))
        return;
    LIST_FOREACH (command, &lane->active, active)
        if (command->role != ROLE_PLAIN)
            command->io.unthrottle = &always;
    release_for(port);
}

static void watch(struct timer *timer)
{
    struct scsi_lane *lane = container_of(timer, struct scsi_lane, watch);
    struct scsi_port *port;

    if (lane->closed)
        watch_barrier(lane);
    if ((port = find_stopping_port(&lane->borrowers))) {
        lane->borrower->io.unthrottle = &always;
        release_for(port);
    }
    lane_watch(lane);
}

void lane_watch(struct scsi_lane *lane)
{
    lane->watch.fire = watch;
    if (!lane->closed && STAILQ_EMPTY(&lane->borrowers))
        timer_cancel(&lane->watch);
    else if (!timer_is_set(&lane->watch))
        timer_set(&lane->watch, reactor_self->now + ticks_from_ns(WATCH_NS));
}
