/*
 * Signals eventfds that others own. A plain write() blocks while the counter is full, and the owner
 * can both fill it and clear O_NONBLOCK, which would hang a reactor. The kernel's own signal at the
 * end of an asynchronous I/O never blocks, so a poll of /dev/null, which ends at once, is submitted
 * for each, many in one call. A socket may stand in for an eventfd, as user-mode Linux has it. All
 * of this runs on one thread.
 */
#pragma once

#include <libaio.h>

#include "base/util.h"

#define SIGNALLER_BATCH 32

struct signaller {
    unsigned count, unreaped;
    int fds[SIGNALLER_BATCH];
    io_context_t context; /* NULL on a host without AIO, where write() has to do */
    int null_fd;
};

void signaller_init(struct signaller *signaller);
void signaller_free(struct signaller *signaller);

/* Queues a signal, which signaller_flush() sends. `fd` must stay open until then. */
void signaller_add(struct signaller *signaller, int fd);
void signaller_flush(struct signaller *signaller);
