/*
 * A logical unit: what the LUNs that lead to one bdev have in common. It is for vhost/scsi/ only.
 */
#pragma once

#include "vhost/scsi/reservation.h"
#include "vhost/scsi/scsi.h"

#define SCSI_DISKS_MAX 8192
#define LANE_BUFFER_BYTES (64 * KIB) /* at least a block */
#define SAME_BYTES_MAX (64 * MIB)
#define UNMAP_BYTES_MAX (512 * MIB)
#define UNMAP_RANGES_MAX 256

enum scsi_role {
    ROLE_PLAIN,
    ROLE_AWAITED, /* a barrier waits for it to end */
    ROLE_OWNER,   /* it runs under a barrier of its own */
};

/* In order of precedence. */
enum scsi_attention {
    ATTENTION_POWER_ON,
    ATTENTION_LUN_RESET,
    ATTENTION_NEXUS_LOST,
    ATTENTION_RESERVATION_PREEMPTED, /* from here on, a reservation conflict comes first */
    ATTENTION_RESERVATION_RELEASED,
    ATTENTION_REGISTRATION_PREEMPTED,
    ATTENTION_MODE_CHANGED,
    ATTENTION_CAPACITY_CHANGED,
    ATTENTION_LUNS_CHANGED,
    ATTENTIONS,
};

STAILQ_HEAD(scsi_command_queue, scsi_command);

/* One reactor's share of a disk. */
struct scsi_lane {
    const struct scsi_barrier *barrier; /* while the lane is closed */
    LIST_HEAD(, scsi_command) active;
    unsigned awaited;
    bool found, closed;                /* `closed` also for a barrier that only looks */
    struct scsi_command_queue blocked; /* behind the barrier; each goes on with its `step` */
    struct scsi_disk *disk;
    struct message message;
    struct timer watch;

    /* For data that the daemon itself must look at. One command at a time has it. */
    uint8_t *buffer;
    struct scsi_command *borrower;
    struct scsi_command_queue borrowers;
    bool lending;
} CACHE_ALIGNED;

struct scsi_modes {
    bool descriptor_sense, write_protected;
};

struct scsi_disk {
    struct bdev *bdev; /* only for the control lock's holder */

    /* Fixed. The first two are copies, since a move changes the bdev's own for a moment. */
    char name[NAME_BYTES];
    uuid_t uuid;
    struct scsi_lane *lanes;
    uint8_t *buffers;
    struct reactor *home;

    /* The home reactor's. The first barrier is the current one. */
    STAILQ_HEAD(, scsi_barrier) barriers;
    unsigned answers_due;
    /* Any reactor's. A port whose stop waits for the current barrier, and so outlasts it. */
    struct scsi_port *stopping_port;

    /* These change only under a barrier across the disk, so any command may read them. */
    struct scsi_modes modes;
    struct reservations reservations;

    /* For a barrier's holder. */
    LIST_HEAD(, scsi_lun) luns;
    struct reservations proposed;

    LIST_ENTRY(scsi_disk) link;
};

/* On a reactor, the result is good until the end of the turn. */
static inline struct bdev *lun_bdev(const struct scsi_lun *lun)
{
    return load_acquire(&lun->bdev);
}

static inline struct scsi_lane *lane_of(const struct scsi_lun *lun)
{
    return &lun->lanes[reactor_self->index];
}

/*
 * Returns whether the LUN's disk may have other readers who never agreed to share it. It must not
 * affect them.
 */
static inline bool is_isolated(const struct scsi_lun *lun)
{
    return lun->options.read_only && !lun->options.shared;
}

static inline uint64_t capacity_of(const struct scsi_lun *lun)
{
    return bdev_size(lun_bdev(lun)) >> lun->block_shift;
}

static inline void scsi_raise(struct scsi_lun *lun, enum scsi_attention attention)
{
    __atomic_fetch_or(&lun->attentions, BIT(attention), __ATOMIC_RELEASE);
}

/* Returns the most blocks that a COMPARE AND WRITE takes. */
static inline unsigned compare_blocks_max(const struct scsi_lun *lun)
{
    return LANE_BUFFER_BYTES >> lun->block_shift;
}

/* This must be called when a lane has closed or opened, or its borrowers have changed. */
void lane_watch(struct scsi_lane *lane);
/*
 * Derives what each LUN is denied from modes and reservations. It runs under a barrier across the
 * disk.
 */
void scsi_disk_update_access(struct scsi_disk *disk);
/*
 * Makes an identifier in NAA's locally assigned format, which must never change. Any thread may
 * call it.
 */
void scsi_make_naa(uint8_t naa[8], const uuid_t space, const char *name);
