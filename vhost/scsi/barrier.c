#include "vhost/scsi/barrier.h"

static void post(struct reactor *reactor, struct message *message, void (*run)(struct message *))
{
    message->run = run;
    reactor_send(reactor, message);
}

static struct scsi_barrier *barrier_in(struct message *message)
{
    return container_of(message, struct scsi_barrier, message);
}

static struct scsi_lane *lane_in(struct message *message)
{
    return container_of(message, struct scsi_lane, message);
}

static void tell_lanes(struct scsi_disk *disk, void (*run)(struct message *))
{
    disk->answers_due = reactor_count;
    for (unsigned i = 0; i < reactor_count; i++)
        post(reactors[i], &disk->lanes[i].message, run);
}

bool barrier_covers(const struct scsi_barrier *barrier, const struct scsi_command *command)
{
    switch (barrier->scope) {
    case SCOPE_RANGE:
        return command->lba < barrier->lba + barrier->blocks &&
               barrier->lba < command->lba + command->blocks;
    case SCOPE_TASK:
        return command->lun == barrier->lun && command->tag == barrier->tag;
    case SCOPE_LUN:
        return command->lun == barrier->lun;
    default:
        return barrier->scope == SCOPE_DISK;
    }
}

static void run_held(struct message *message)
{
    barrier_in(message)->held(barrier_in(message));
}

static void count_closed(struct message *message)
{
    struct scsi_disk *disk = lane_in(message)->disk;
    struct scsi_barrier *barrier = STAILQ_FIRST(&disk->barriers);

    barrier->found |= lane_in(message)->found;
    if (--disk->answers_due == 0)
        post(barrier->origin, &barrier->message, run_held);
}

static void report_closed(struct message *message)
{
    post(lane_in(message)->disk->home, message, count_closed);
}

void barrier_count_down(struct scsi_lane *lane)
{
    /* By way of our own next turn, so that this turn's completions are published first. */
    if (--lane->awaited == 0)
        post(reactor_self, &lane->message, report_closed);
}

static void close_lane(struct message *message)
{
    struct scsi_lane *lane = lane_in(message);
    const struct scsi_barrier *barrier = STAILQ_FIRST(&lane->disk->barriers);
    struct scsi_command *command;

    lane->barrier = barrier->only_looks ? NULL : barrier;
    lane->found = false;
    lane->awaited = 1;
    LIST_FOREACH (command, &lane->active, active) {
        if (!barrier_covers(barrier, command))
            continue;
        lane->found = true;
        if (lane->barrier) {
            command->role = ROLE_AWAITED;
            lane->awaited++;
        }
    }
    lane->closed = true;
    lane_watch(lane);
    barrier_count_down(lane);
}

static void begin_first(struct scsi_disk *disk)
{
    store_relaxed(&disk->stopping_port, NULL);
    tell_lanes(disk, close_lane);
}

static void enqueue(struct message *message)
{
    struct scsi_barrier *barrier = barrier_in(message);
    struct scsi_disk *disk = barrier->lun->disk;
    bool first = STAILQ_EMPTY(&disk->barriers);

    STAILQ_INSERT_TAIL(&disk->barriers, barrier, link);
    if (first)
        begin_first(disk);
}

void barrier_raise(struct scsi_barrier *barrier)
{
    barrier->found = false;
    barrier->origin = reactor_self;
    post(barrier->lun->disk->home, &barrier->message, enqueue);
}

static void run_lifted(struct message *message)
{
    barrier_in(message)->lifted(barrier_in(message));
}

static void count_opened(struct message *message)
{
    struct scsi_disk *disk = lane_in(message)->disk;
    struct scsi_barrier *barrier = STAILQ_FIRST(&disk->barriers);

    if (--disk->answers_due)
        return;
    STAILQ_REMOVE_HEAD(&disk->barriers, link);

    /* Once the last barrier's owner has been told, the disk may be freed. */
    bool more = !STAILQ_EMPTY(&disk->barriers);
    post(barrier->origin, &barrier->message, run_lifted);
    if (more)
        begin_first(disk);
}

static void open_lane(struct message *message)
{
    struct scsi_lane *lane = lane_in(message);
    struct scsi_command *command;

    lane->barrier = NULL;
    lane->closed = false;
    lane_watch(lane);
    while ((command = STAILQ_FIRST(&lane->blocked))) {
        STAILQ_REMOVE_HEAD(&lane->blocked, waiting);
        command->step(command);
    }
    post(lane->disk->home, message, count_opened);
}

static void open_lanes(struct message *message)
{
    tell_lanes(barrier_in(message)->lun->disk, open_lane);
}

void barrier_lift(struct scsi_barrier *barrier)
{
    post(barrier->lun->disk->home, &barrier->message, open_lanes);
}
