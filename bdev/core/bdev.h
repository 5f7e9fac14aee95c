/*
 * The registry of block devices. With it come what one is (bdev/core/device.h) and its requests
 * (bdev/core/io.h), so this is the header for a back end, a layer or a user.
 *
 * Every function here needs the control lock (base/control.h). One that changes or removes a bdev
 * needs a claim on its stack, and may give the lock up while it waits.
 */
#pragma once

#include "bdev/core/device.h"
#include "bdev/core/health.h"
#include "bdev/core/io.h"
#include "bdev/core/stats.h"

enum bdev_change {
    BDEV_CLAIMED, /* a task may change it */
    BDEV_ADDED,
    BDEV_GROWN,
    BDEV_HANDED_OVER, /* it has given its users or its name to another bdev, or taken them */
    BDEV_EVICTING,    /* its users are about to lose it */
    BDEV_REMOVED,
};

/* Whoever keeps records of bdevs. Both are optional. */
extern struct bdev_observer {
    void (*changed)(struct bdev *bdev, enum bdev_change change);
    /* May refuse a name that no bdev has. `bdev` is NULL when the question comes ahead of it. */
    int (*check_name)(const char *name, const struct bdev *bdev, struct error *error);
} bdev_observer;

/* A back end or a layer that has work at the start or the stop. Each function is optional. */
struct bdev_module {
    void (*start)(void);
    void (*before_stop)(void); /* all bdevs are still there */
    void (*stop)(void);        /* none is left */
    struct bdev_module *next;
};

void bdev_module_register(struct bdev_module *module);
#define BDEV_MODULE(...)                                                                           \
    __attribute__((constructor)) static void register_module(void)                                 \
    {                                                                                              \
        static struct bdev_module module = {__VA_ARGS__};                                          \
        bdev_module_register(&module);                                                             \
    }

/* After reactors_start(). */
void bdevs_start(void);
/* Before reactors_stop(). Removes every bdev. */
void bdevs_stop(void);

/* Whether a new bdev could have this name. Lets a creator refuse before it does costly work. */
int bdev_check_name(const char *name, struct error *error);
int bdev_check_block_size(uint64_t block_size, struct error *error);

/* Gives a layer its base's block sizes, NUMA node, read-only state and a height above it. */
int bdev_inherit(struct bdev *layer, const struct bdev *base, struct error *error);

/* The UUID that bdev_register() would give. `wanted` may be NULL or null. */
void bdev_choose_uuid(const char *kind, const char *name, const uuid_t wanted, uuid_t chosen);
/*
 * On failure the bdev is still the caller's. With no `uuid`, one is derived from the kind and
 * name, so that a guest sees the same identity after a restart.
 */
int bdev_register(struct bdev *bdev, const char *name, const uuid_t uuid, struct error *error);
/*
 * For a call that would remove `bdev`, or all that is built on it. Refuses with -EBUSY while a VM
 * is connected to any of that, unless the caller was told to `force` it.
 */
int bdev_check_no_vm(const struct bdev *bdev, bool force, struct error *error);
/* Takes the bdev from its users, which waits for their requests. */
void bdev_evict_users(struct bdev *bdev);
/* Likewise, and destroys it. */
void bdev_remove(struct bdev *bdev);
/* Refuses to shrink. */
int bdev_grow(struct bdev *bdev, uint64_t size, struct error *error);

/* Claims the bdev's whole stack for this thread's task, if it has one. */
int bdev_claim(struct bdev *bdev, struct error *error);
void bdev_set_alias(struct bdev *bdev, const char *alias);
/* Gives each the name and the UUID of the other. Their aliases stay. */
void bdev_exchange_names(struct bdev *a, struct bdev *b);

/*
 * By name, alias or UUID, and claims it. NULL, with `error` filled, when there is none or it is
 * busy. With no `error` it only looks: the result is good until the lock is next given up.
 */
struct bdev *bdev_find(const char *name, struct error *error);

int bdev_open(struct bdev *bdev, struct bdev_user *user, struct error *error);
void bdev_close(struct bdev_user *user);
/* For bdev_replace(). */
void bdev_move_users(struct bdev *old, struct bdev *successor);
