/*
 * Each bdev's status. A thread judges all of them every second, and logs and posts each change.
 * Nothing here waits for a device, or takes the control lock. All of this runs off the reactors.
 */
#pragma once

#include "base/name.h"
#include "bdev/core/request.h"

#define BDEV_HUNG_S 10

/* From best to worst. */
enum bdev_status {
    BDEV_OK,
    BDEV_SLOW,
    BDEV_DEGRADED, /* it serves, but with fewer copies of its data than it should have */
    BDEV_FULL,
    BDEV_HUNG,
    BDEV_FAILED,
    BDEV_MISSING,
};

struct bdev_finding {
    enum bdev_status status;
    const char *reason; /* a string literal that programs may rely on; NULL with BDEV_OK */
    char cause[256];
    /* Whether a write that needs new space could succeed. */
    enum {
        BDEV_ROOM_UNKNOWN,
        BDEV_ROOM_NONE,
        BDEV_ROOM_SOME
    } room;
};

/* Replaces the finding, unless it is as bad or worse. */
void bdev_finding_raise(struct bdev_finding *finding, enum bdev_status status, const char *reason,
                        const char *format, ...) PRINTF(4);

struct bdev_health {
    struct bdev_finding finding;
    char origin[NAME_BYTES]; /* the bdev where the trouble is: this one, or one below */
    uint64_t status_ticks;   /* when the status last changed */
    uint64_t in_flight, oldest_ticks;
    uint64_t errors[BDEV_OPS];
    struct {
        int code; /* 0: there has been none */
        enum bdev_op op;
        uint64_t ticks;
    } last_error;
};

const char *bdev_status_name(enum bdev_status status);

/* Judges every bdev now. */
void bdev_health_refresh(void);
/* Copies the bdev's health as it was last judged. */
void bdev_health_get(const struct bdev *bdev, struct bdev_health *health);

/* The rest is for bdev/ only. */

/* The names and the edges of bdevs may change only between these two calls. */
void bdev_health_lock(void);
void bdev_health_unlock(void);
/* A bdev is attached before it has parents, and detached after them. */
void bdev_health_start(void);
void bdev_health_stop(void);
void bdev_health_attach(struct bdev *bdev);
void bdev_health_detach(struct bdev *bdev);
