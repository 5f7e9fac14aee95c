/* What one reactor keeps for one bdev's rate limits. It is for bdev/ only. */
#pragma once

#include "bdev/core/qos.h"
#include "bdev/core/qos/bucket.h"

/* A reactor's account with one bucket. */
struct meter {
    struct bucket *bucket;
    int64_t credit; /* a request passes while it is positive, and may leave it in debt */
    struct reservation pending; /* 0 tokens when there is none */
    uint8_t directions;         /* a bit for each that it charges */
    bool counts_bytes;
};

enum {
    READING,
    WRITING,
    DIRECTIONS
};

struct gate {
    unsigned meter_count;
    struct bdev_io_list waiting[DIRECTIONS];
    struct meter meters[2 * QOS_LIMITS];
    uint64_t arrivals;
    struct bdev *bdev;
    struct timer timer;
    uint32_t weight, drive_depth; /* this reactor's copy of the settings */
    bool listed;
    LIST_ENTRY(gate) link; /* among those that have waiting requests */
} CACHE_ALIGNED;

struct bdev_qos {
    struct qos_budget budget;
    struct qos_group *group;
    struct gate gates[]; /* one for each reactor */
};

static inline bool is_unthrottled(const struct bdev_io *io)
{
    return io->unthrottle && *io->unthrottle;
}
