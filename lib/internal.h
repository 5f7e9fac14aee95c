/* What the files of the library share. */
#pragma once

#include <signal.h>

#include "base/control.h"
#include "bdev/core/bdev.h"
#include "lib/ringway.h"

struct ringway_disk {
    struct bdev *bdev; /* atomic; NULL once it is going */
    struct bdev_user user;
    struct ringway_geometry geometry; /* `size` is atomic */
    struct {
        unsigned in_flight;
    } CACHE_ALIGNED reactors[];
};

/* Returns this thread's last failure. */
struct error *library_error(void);

/* What libringway-config does in other ways. With the control lock, which `stop` may give up. */
extern struct library_hooks {
    struct bdev *(*find)(const char *name, struct error *error);
    void (*stop)(void);
} library_hooks;

/* The disks and channels that are open. It runs with the control lock. */
extern unsigned library_users;

/* A call that may block. */
struct library_call {
    struct control_task task;
    sigset_t signals;
};

/*
 * Waits for any other such call, takes the control lock, and begins a task. It blocks signals, so
 * that the threads that are started meanwhile never run the program's handlers.
 */
void library_enter(struct library_call *call);
/* Undoes library_enter(), and returns `rc`. */
int library_leave(struct library_call *call, int rc);
int library_check_running(void);
