/*
 * Locks on a backing file. The kernel drops them only when the last I/O of their holder has ended,
 * even if that holder is dead. So they also keep a new daemon from submitting a write again while
 * its predecessor's could still land. All of this runs off the reactors.
 */
#pragma once

#include "base/error.h"

enum backing_access {
    BACKING_EXCLUSIVE,
    BACKING_READ_ONLY, /* beside other readers */
    BACKING_SHARED,    /* beside other daemons that say so too, for a migration */
};

/* Sets what tells this daemon, and its successors, from other daemons on any host. */
void backing_lock_set_owner(const char *rpc_socket);

/* Takes the lock without waiting. It returns -EBUSY while another holds it. */
int backing_lock(int fd, enum backing_access access);

/* Marks an open file as this process's, for as long as its locks last. backing_lock() does too. */
void backing_mark(int fd);
/*
 * Returns whether another open of the file still has that mark. A child of this process may call it
 * too.
 */
bool backing_is_marked(int fd);
