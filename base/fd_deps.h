/*
 * What must stay open after the daemon's death, and until when. A group's kept descriptors are
 * closed once the kernel has ended all I/O on its awaited ones (target/sweeper.h). Any address
 * names a group. Off the reactors; without fd_deps_start(), nothing is noted.
 */
#pragma once

#include "base/error.h"

/* In the place of an awaited descriptor: I/O may go on until the process has exited. */
#define FD_DEP_PROCESS (-1)

enum fd_dep_kind {
    FD_DEP_KEPT,
    FD_DEP_AWAITED, /* it has been given to backing_mark() */
};

struct fd_dep {
    const void *group; /* NULL: vacant */
    int fd;
    enum fd_dep_kind kind;
};

/* Before a fork, whose child then sees all later changes. */
int fd_deps_start(void);
void fd_dep_add(const void *group, enum fd_dep_kind kind, int fd);
/* Before the descriptor is closed. */
void fd_dep_remove(const void *group, enum fd_dep_kind kind, int fd);
/* For that child, when the daemon is dead. Returns the count, with each group's side by side. */
unsigned fd_deps_collect(const struct fd_dep **deps);
