/*
 * Which processes hold each controller's disk. All of this runs off the reactors.
 *
 * A front end holds it from SET_OWNER, or its first kick descriptor, until it closes its socket.
 * One whose daemon has gone has not let go: it is "absent" until it is back or its process has
 * ended. Holds are by the controller's name, so they outlast a controller that is missing.
 *
 * One holder may write, unless the disk is shared or read-only. A second is refused. On a
 * controller that can migrate, it is the destination, and connects long before its turn: its
 * queues wait if they start before the first has gone, or has stopped its own while logging.
 */
#pragma once

#include "vhost/session/device.h"

struct vhost_session;

/* Loads the holds that `folder` has, and keeps them there from now on. */
int holders_open(const char *folder, struct error *error);
void holders_close(void);

/* The next three need the controller's lock. */

/*
 * Makes the session a holder of the disk, or refuses it. It sets session->awaits_disk if the
 * session's queues must wait for another holder.
 */
int holder_claim(struct vhost_session *session, bool starts_queue, struct error *error);
/*
 * The session's queues have stopped for a migration. The next to start a queue gets the disk. One
 * that is waiting already does not: a destination starts only after its source has stopped.
 */
void holder_hand_over(struct vhost_session *session);
/*
 * Ends the hold of a session whose I/O has ended, and returns whether one that waits may now claim
 * the disk. The hold stays if the daemon is stopping.
 */
bool holder_release(struct vhost_session *session);

/* Fills in the absent holders of a name, and returns how many there are. */
unsigned holders_absent(const char *name, pid_t pids[CONTROLLER_SESSIONS_MAX]);
/*
 * Refuses a controller that is not published yet if it has other data than an absent holder was
 * using.
 */
int holders_check_disk(const struct vhost_controller *controller, struct error *error);
void holders_forget(const char *name);
