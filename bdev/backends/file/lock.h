/*
 * Locks on a backing file. The kernel drops them only when the last I/O of their holder has
 * ended, even if that holder is dead. So they also keep a new daemon from submitting a write
 * again while its predecessor's could still land. Off the reactors.
 */
#pragma once

#include "base/error.h"

enum backing_access {
    BACKING_EXCLUSIVE,
    BACKING_READ_ONLY, /* beside other readers */
    BACKING_SHARED,    /* beside other daemons that say so too, for a migration */
};

/* What tells this daemon, and its successors, from other daemons on any host. */
void backing_lock_set_owner(const char *rpc_socket);

/* -EBUSY while it is held. */
int backing_lock(int fd, enum backing_access access);

/* Marks an open file as this process's, for as long as its locks last. backing_lock() does too. */
void backing_mark(int fd);
/* Whether another open of the file still has that mark. Also in a child of this process. */
bool backing_is_marked(int fd);
