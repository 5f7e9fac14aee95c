/*
 * The registry of block devices. This header includes the definition of a bdev (bdev/core/device.h)
 * and of its requests (bdev/core/io.h), so it is the one that a back end, a layer or a user needs.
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

/* Hooks for the code that keeps records of bdevs (target/objects/). Either may be NULL. */
extern struct bdev_observer {
    void (*changed)(struct bdev *bdev, enum bdev_change change);
    /* May refuse a name that no bdev has. `bdev` is NULL if the bdev has not been made yet. */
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

/* Starts the block layer and its modules. The reactors must be running. */
void bdevs_start(void);
/* Removes every bdev, and stops the modules. It must come before reactors_stop(). */
void bdevs_stop(void);

/*
 * Checks that a new bdev could have this name, and claims the name. A creator calls it to refuse
 * before it does costly work.
 */
int bdev_check_name(const char *name, struct error *error);
/* Refuses a block size that is not a power of two from 512 to 65536. */
int bdev_check_block_size(uint64_t block_size, struct error *error);

/* Gives a layer its base's block sizes, NUMA node, read-only state and a height above it. */
int bdev_inherit(struct bdev *layer, const struct bdev *base, struct error *error);

/* Sets `chosen` to the UUID that bdev_register() would give. `wanted` may be NULL or all zeros. */
void bdev_choose_uuid(const char *kind, const char *name, const uuid_t wanted, uuid_t chosen);
/*
 * Lists a bdev under `name`. The registry then owns it, and frees it with ops->destroy(); on
 * failure it is still the caller's. With no `uuid`, one is derived from the kind and name, so that
 * a guest sees the same identity after a restart.
 */
int bdev_register(struct bdev *bdev, const char *name, const uuid_t uuid, struct error *error);
/*
 * For a call that would remove `bdev`, or all that is built on it. Refuses with -EBUSY while a VM
 * is connected to any of that, unless the caller was told to `force` it.
 */
int bdev_check_no_vm(const struct bdev *bdev, bool force, struct error *error);
/* Makes every user close the bdev, and so waits for their requests in flight. */
void bdev_evict_users(struct bdev *bdev);
/* Evicts the bdev's users, unregisters it and destroys it. */
void bdev_remove(struct bdev *bdev);
/* Sets a larger size, in bytes, and tells the users. It refuses to shrink the bdev. */
int bdev_grow(struct bdev *bdev, uint64_t size, struct error *error);

/* Claims the bdev's whole stack for this thread's task, if it has one. */
int bdev_claim(struct bdev *bdev, struct error *error);
/* Replaces the second name by which the bdev is found. An empty string removes it. */
void bdev_set_alias(struct bdev *bdev, const char *alias);
/* Gives each the name and the UUID of the other. Their aliases stay. */
void bdev_exchange_names(struct bdev *a, struct bdev *b);

/*
 * Finds a bdev by name, alias or UUID, and claims its stack. It returns NULL, with `error` filled,
 * when there is none or it is busy. If `error` is NULL it claims nothing, and the result is valid
 * only until the lock is next given up.
 */
struct bdev *bdev_find(const char *name, struct error *error);

/*
 * Adds a user, whose name, claim and callbacks the caller has set. It returns -EBUSY if that claim
 * conflicts with another user's. `user` stays the caller's, and must live until it is closed.
 */
int bdev_open(struct bdev *bdev, struct bdev_user *user, struct error *error);
/* Removes a user that has no requests in flight. It does nothing if the user is not open. */
void bdev_close(struct bdev_user *user);
/* Moves the users and parents of `old` to `successor`. Only bdev_replace() calls it. */
void bdev_move_users(struct bdev *old, struct bdev *successor);
