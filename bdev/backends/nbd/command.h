/*
 * A slot's work, as the commands that this server takes. It may need several, one after another:
 * for a server with a small limit, one that cannot write zeros, or one without FUA. It is for a
 * disk's worker only.
 */
#pragma once

#include "bdev/backends/nbd/link.h"
#include "bdev/core/remote.h"

struct command {
    struct remote_slot *slot;
    bool is_retry;        /* a write that was in flight on a lost connection */
    uint64_t writes_seen; /* for a flush: how many writes had been answered when it was sent */
    uint64_t sent_ns;

    /* Zeros before the first command_advance(). */
    struct command_progress {
        uint64_t bytes; /* that have been sent */
        bool has_flushed, in_flight;
        int error; /* an errno */
    } progress;
};

/*
 * Sends the next command, unless one is in flight. Returns true when the slot's work has ended,
 * with or without an error. A failure of the connection ends nothing: it is left in the link.
 */
bool command_advance(struct command *command, struct link *link);
/* Returns the status that the slot's bdev request ends with. */
int command_status(const struct command *command);
