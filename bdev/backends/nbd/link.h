/* One connection to an NBD server. It is for a disk's worker only. */
#pragma once

#include <libnbd.h>

#include "bdev/backends/nbd.h"

#define LINK_TIMEOUT_S 5

struct link {
    struct nbd_handle *handle; /* NULL when there is no connection */
    uint64_t deadline_ns;      /* of the handshake */
    struct error failure;      /* why it has ended; the code is 0 until then */

    /* Known after the handshake. */
    bool is_up;
    bool can_flush, can_fua, can_trim, can_zero, has_block_status;
    uint64_t max_payload;
    uint64_t stamp; /* a hash of the export's description, or 0 */
};

/* Starts to connect. Only the look-up of a host's name is waited for. */
void link_start(struct link *link, const char *uri);
/* Waits for the socket, `wake_fd` or the deadline, and lets libnbd run its callbacks. */
void link_poll(struct link *link, int wake_fd, uint64_t deadline_ns);
/*
 * After the handshake. Checks the export against `options`, and sets `is_up` or the failure, which
 * is then -ESTALE. The first connection fills in what the options leave open.
 */
void link_accept(struct link *link, struct nbd_options *options, bool is_first);
/* Takes libnbd's last error as the failure, unless there is one already. */
void link_fail(struct link *link);
/* Closes the connection, whereupon libnbd forgets the commands in flight. The failure is kept. */
void link_close(struct link *link);
