/*
 * Records the order in which the sweeper (target/sweeper.h) may close descriptors after the daemon
 * has died. Descriptors are in groups, and any address can name a group. A group's kept descriptors
 * are closed only once the kernel has ended all I/O on its awaited ones. For example, a VM's socket
 * is kept, and the files behind its disk are awaited.
 *
 * Reactors must not call these functions. Until fd_deps_start(), nothing is recorded.
 */
#pragma once

#include "base/error.h"

/* This stands for an awaited descriptor where I/O may go on until the process has exited. */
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

/* Sets the table up in shared memory. A child that is forked afterwards sees all later changes. */
int fd_deps_start(void);
/* Adds a descriptor to a group. The descriptor stays the caller's. */
void fd_dep_add(const void *group, enum fd_dep_kind kind, int fd);
/* Undoes fd_dep_add(). It must be called before the descriptor is closed. */
void fd_dep_remove(const void *group, enum fd_dep_kind kind, int fd);
/*
 * That child calls this once the daemon is dead. It points `deps` at the entries, sorted by group,
 * and returns their count.
 */
unsigned fd_deps_collect(const struct fd_dep **deps);
