/*
 * The accounts of usage, for billing. All of this runs off the reactors.
 *
 * An account holds the traffic of one disk, for as long as that disk has one bdev and one set of
 * labels. It goes on through reconnections and restarts. It is closed when the disk is deleted or
 * relabelled, and is then kept for a while, so that its last requests can be billed.
 *
 * With a state folder, only what has been saved is reported. So a crash costs the provider the last
 * few seconds, but no figure that anyone has seen ever falls.
 */
#pragma once

#include <jansson.h>

#include "vhost/session/controller.h"

/*
 * Loads the accounts, before there are controllers. `folder` may be NULL, and then nothing is
 * saved.
 */
int usage_open(const char *folder, struct error *error);
/* Saves for the last time, after the controllers have gone. It waits two seconds at most. */
void usage_close(void);

/* The rest need the control lock. This one follows a change of the controller's labels. */
void usage_relabel(struct vhost_controller *controller);
/* This one follows a change of a volume's labels. */
void usage_relabel_users(const struct bdev *bdev);
/* Returns a list of all accounts, the oldest first. */
json_t *usage_describe(void);
/* Drops the closed accounts whose ids are keys of `ids`. If one is open, it drops none. */
int usage_forget(const json_t *ids, struct error *error);
/*
 * Returns once all traffic up to now is saved. The call's time-out is its deadline. It runs in a
 * task.
 */
int usage_save(struct error *error);
