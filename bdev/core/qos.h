/*
 * Rate limits. A bdev has a budget of its own, and may share a group's as well. A request must be
 * within every limit of both. All but bdev_qos_unthrottle() need the control lock.
 */
#pragma once

#include "bdev/core/device.h"

#define QOS_IOPS_MAX 1000000000ULL
#define QOS_BYTES_MAX (1000000 * MIB)
#define QOS_GROUPS_MAX 4096
#define QOS_WEIGHT_DEFAULT 100
#define QOS_WEIGHT_MAX 10000
/* A drive's depth is in requests of up to this many bytes. A larger one counts as several. */
#define QOS_DEPTH_UNIT (16 * KIB)
#define QOS_DEPTH_DEFAULT 256
#define QOS_DEPTH_MAX 65536

enum qos_limit {
    QOS_IOPS,
    QOS_READ_IOPS,
    QOS_WRITE_IOPS,
    QOS_BYTES,
    QOS_READ_BYTES,
    QOS_WRITE_BYTES,
    QOS_LIMITS,
};

struct qos_settings {
    uint64_t per_second[QOS_LIMITS]; /* 0: no limit */
    /* How much unused rate each limit can save up, to be spent at any speed. */
    uint64_t burst_ops, burst_bytes;
    /* Not for groups. See bdev/core/qos/share.h. 0: the default. */
    uint64_t weight, drive_depth;
};

struct qos_budget {
    struct qos_settings settings;
    struct bucket *buckets[QOS_LIMITS];
};

struct qos_group {
    char name[NAME_BYTES];
    struct qos_budget budget;
    TAILQ_ENTRY(qos_group) link;
};

extern TAILQ_HEAD(qos_group_list, qos_group) qos_groups;

/* Settings are within the maxima above. They apply at once, to waiting requests too. */
void bdev_qos_set(struct bdev *bdev, const struct qos_settings *settings, struct qos_group *group);
struct qos_settings bdev_qos_settings(const struct bdev *bdev);
struct qos_group *bdev_qos_group(const struct bdev *bdev);

/*
 * Finds a group by name. If there is none it returns NULL, and fills `error` unless that is NULL.
 */
struct qos_group *qos_group_find(const char *name, struct error *error);
struct qos_group *qos_group_create(const char *name, struct error *error);
void qos_group_set(struct qos_group *group, const struct qos_settings *settings);
/* Deletes a group. It refuses while the group has members. */
int qos_group_delete(struct qos_group *group, struct error *error);

/*
 * A submitter calls this on its reactor after setting the flag that its requests' `unthrottle`
 * points to. It lets those requests pass, but still charges them. It returns the tick by which the
 * limits will have paid for them, or 0.
 */
uint64_t bdev_qos_unthrottle(void);
/* Grows with each change of any limit, which voids that forecast. Any thread may read it. */
extern uint64_t qos_changes;

/* These are for bdev.c. */
void bdev_qos_detach(struct bdev *bdev);
void qos_groups_clear(void);
