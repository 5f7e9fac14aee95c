/* An account of usage, and the file that holds them all. All of this runs off the reactors. */
#pragma once

#include <jansson.h>

#include "vhost/session/controller.h"

struct balance {
    struct traffic traffic;
    uint64_t closed; /* in seconds since 1970; 0 while the account is open */
};

struct account {
    char id[UUID_STR_LEN], name[NAME_BYTES];
    uuid_t disk; /* as in struct vhost_controller */
    struct labels labels;
    uint64_t opened;
    struct balance now, saving, saved;

    /* NULL once it is closed, and while its disk is yet to be restored. */
    struct vhost_controller *controller;
    struct traffic seen; /* the reading of that controller's meters which `now` includes */
    TAILQ_ENTRY(account) link, waiting_link;
};

TAILQ_HEAD(account_list, account);

json_t *account_describe(const struct account *account, const struct balance *balance);
/* Describes it likewise, and adds what only the file has. */
json_t *account_to_file(const struct account *account, const struct balance *balance);

/*
 * Appends the saved accounts. A damaged file is logged and set aside, since disks must be served.
 */
int accounts_read(const char *folder, struct account_list *accounts, struct error *error);
/* Replaces the file durably with this list of account_to_file(). Returns 0 or a negative errno. */
int accounts_write(const char *folder, json_t *list);
