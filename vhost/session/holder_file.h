/*
 * The text of the file `holders`: the host's boot id, then a line for each hold. It means nothing
 * after a reboot, so it is replaced atomically, and never synced.
 */
#pragma once

#include <uuid/uuid.h>

#include "base/name.h"
#include "base/process.h"

struct hold {
    char name[NAME_BYTES];
    uuid_t disk; /* as in struct vhost_controller */
    struct process_id process;
    bool writes;
    struct vhost_session *session; /* NULL: absent */
    TAILQ_ENTRY(hold) link;
};

TAILQ_HEAD(hold_list, hold);

/* Appends the holds of this boot, as absent ones. */
int holder_file_read(const char *folder, struct hold_list *holds, struct error *error);
/* The caller frees the text. */
char *holder_file_format(const struct hold_list *holds);
int holder_file_write(const char *folder, const char *text);
