/*
 * SCSI disks on bdevs (SAM-5, SPC-4, SBC-3), for any transport.
 *
 * A port is one initiator's view: its targets and their LUNs. A LUN leads to a disk, which is the
 * logical unit itself, and which LUNs of several ports can share. Commands may arrive on any
 * number of reactors at once, and each ends on the reactor where it began.
 */
#pragma once

#include "bdev/core/bdev.h"

#define SCSI_TARGETS 255
#define SCSI_LUNS 256
#define SCSI_CDB_BYTES 16
#define SCSI_SENSE_BYTES 32
#define SCSI_SERIAL_BYTES_MAX 36 /* a UUID with its dashes */
#define SCSI_TRANSFER_BYTES_MAX (256 * MIB)

struct scsi_disk;
struct scsi_lane;
struct scsi_port;

struct scsi_lun_options {
    bool shared, read_only, write_through;
    bool as_spdk;                           /* see vhost/scsi/spdk_identity.h */
    char serial[SCSI_SERIAL_BYTES_MAX + 1]; /* empty for the default */
};

struct scsi_lun {
    /* All that a plain read or write needs. */
    struct bdev *bdev; /* a move replaces it under load, so reactors use lun_bdev() */
    struct scsi_lane *lanes;
    uint32_t attentions; /* a bit for each pending one. Any thread, atomically */
    uint8_t denied;      /* enum scsi_access. Changes only under a barrier across the disk */
    uint8_t block_shift;
    uint8_t write_flags;

    struct scsi_disk *disk;
    struct scsi_port *port;
    uint8_t target, number;
    struct scsi_lun_options options;
    struct bdev_user user;
    LIST_ENTRY(scsi_lun) link; /* on its disk. Changes only under a barrier */
};

struct scsi_target {
    unsigned lun_count;
    struct scsi_lun *luns[SCSI_LUNS];
};

enum scsi_change {
    SCSI_LUN_ADDED,
    SCSI_LUN_REMOVED,
    SCSI_LUN_RESIZED,
};

/* It starts as all zeros, but for `name` and `changed`. */
struct scsi_port {
    const char *name; /* the initiator's identity in reservations */
    bool migratable;  /* then it has no reservations, since they could not follow the VM */
    const struct bdev_vms *vms; /* as in struct bdev_user */
    /* With the control lock, once commands can see the change. */
    void (*changed)(struct scsi_port *port, enum scsi_change change, unsigned target, unsigned lun);
    /*
     * Any thread. When the throttled requests that were released for its sake will be paid for, in
     * ticks, under the limits as of `qos_changes`. A transport should serve it no sooner.
     */
    uint64_t paid_at, qos_changes;
    char user_name[NAME_BYTES + 16];
    struct scsi_target *targets[SCSI_TARGETS + 1]; /* any byte can index it; the last stays NULL */
};

enum scsi_status {
    SCSI_GOOD = 0x00,
    SCSI_CHECK_CONDITION = 0x02,
    SCSI_RESERVATION_CONFLICT = 0x18,
};

/* What the transport reports. Only a command that was delivered has a status. */
enum scsi_response {
    SCSI_DELIVERED, /* also: the task management function is complete */
    SCSI_OVERRUN,   /* the buffers are too small, or go the wrong way */
    SCSI_NO_TARGET,
    SCSI_NO_LUN, /* this and the rest: task management only */
    SCSI_FUNCTION_SUCCEEDED,
};

enum scsi_function {
    SCSI_ABORT_TASK,
    SCSI_ABORT_TASK_SET,
    SCSI_CLEAR_TASK_SET,
    SCSI_RESET_NEXUS,
    SCSI_RESET_LUN,
    SCSI_QUERY_TASK,
    SCSI_QUERY_TASK_SET,
};

/* Which of a disk's commands a barrier concerns. */
enum scsi_scope {
    SCOPE_NONE,
    SCOPE_RANGE,
    SCOPE_TASK,
    SCOPE_LUN,
    SCOPE_DISK,
};

/* See vhost/scsi/barrier.h. */
struct scsi_barrier {
    struct scsi_lun *lun;
    enum scsi_scope scope;
    bool only_looks; /* holds nothing back, and waits for nothing */
    uint64_t tag, lba, blocks;
    const bool *unthrottle;
    void (*held)(struct scsi_barrier *barrier);
    void (*lifted)(struct scsi_barrier *barrier);

    bool found; /* some command was in its scope */
    struct reactor *origin;
    struct message message;
    STAILQ_ENTRY(scsi_barrier) link;
};

struct scsi_result {
    uint32_t transferred; /* bytes of the buffers that were used */
    uint8_t response, status, sense_bytes;
    bool cancelled; /* it was only cut off (bdev/core/cancel.h), and may run again */
};

struct scsi_command {
    /*
     * The transport sets these, and io.unthrottle. The buffers are either all read or all written,
     * and the command may edit their list.
     */
    uint8_t cdb[SCSI_CDB_BYTES];
    uint64_t tag;
    struct iovec *iov;
    uint32_t iov_count, out_bytes, in_bytes;
    void (*done)(struct scsi_command *command);

    struct scsi_result result;

    /* The rest needs no setting up. */
    struct scsi_lun *lun;
    uint64_t lba, blocks;
    LIST_ENTRY(scsi_command) active;
    uint8_t role; /* enum scsi_role */
    struct bdev_io io;

    /* A plain read or write touches none of these. */
    uint8_t sense[SCSI_SENSE_BYTES];
    const struct scsi_operation *operation;
    const struct scsi_target *target;
    enum scsi_function function;
    STAILQ_ENTRY(scsi_command) waiting;
    void (*step)(struct scsi_command *command);
    uint64_t progress, budget;
    struct iovec piece;
    struct scsi_barrier barrier;
};

/* Runs a command on the calling reactor. command->done() follows, now or later. */
void scsi_execute(const struct scsi_port *port, uint8_t target, unsigned lun,
                  struct scsi_command *command);
/*
 * Runs a task management function likewise. Only `tag`, `done` and io.unthrottle need to be set.
 * Commands are never cut short: an abort or a reset completes in a later turn than the last command
 * that it affects.
 */
void scsi_manage(const struct scsi_port *port, uint8_t target, unsigned lun,
                 enum scsi_function function, struct scsi_command *command);

/* Fills in the serial that the guest sees, and returns its length. Any thread may call it. */
size_t scsi_lun_serial(const struct scsi_lun *lun, char serial[SCSI_SERIAL_BYTES_MAX + 1]);

/* Adds a LUN, with the control lock. Commands to other LUNs go on meanwhile. */
int scsi_port_attach(struct scsi_port *port, unsigned target, unsigned lun, struct bdev *bdev,
                     struct scsi_lun_options options, struct error *error);
/*
 * Returns -EBUSY if adding or removing this LUN could mean waiting for remote storage that is away.
 */
int scsi_check_unstuck(const struct scsi_lun *lun, struct error *error);
/* Waits for the LUN's commands, and frees it. */
void scsi_port_detach(struct scsi_lun *lun);
/* Detaches every LUN, without calling `changed`. No more commands may arrive. */
void scsi_port_clear(struct scsi_port *port);

/* These are for a reactor, until the end of its turn, or for the control lock's holder. */
static inline struct scsi_target *scsi_find_target(const struct scsi_port *port, uint8_t number)
{
    struct scsi_target *target = load_acquire(&port->targets[number]);

    return target && load_relaxed(&target->lun_count) ? target : NULL;
}

static inline struct scsi_lun *scsi_find_lun(const struct scsi_target *target, unsigned number)
{
    return target && number < SCSI_LUNS ? load_acquire(&target->luns[number]) : NULL;
}

/* Returns the LUN with the lowest number from `first` on, or NULL. `target` may be NULL. */
static inline struct scsi_lun *scsi_next_lun(const struct scsi_target *target, unsigned first)
{
    struct scsi_lun *lun = NULL;

    for (; target && !lun && first < SCSI_LUNS; first++)
        lun = scsi_find_lun(target, first);
    return lun;
}
