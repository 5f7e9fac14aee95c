/*
 * Volumes that are on their way to another store, on this host or another. Both stores then have a
 * record with the volume's UUID, and the two states say which is the volume:
 *
 *     source       destination   the volume is
 *     none         ARRIVING      the source. The copy is partial, and is deleted when it is found
 *     none         ARRIVED       the source. The copy was whole, and may have fallen behind
 *     LEAVING      ARRIVED       either, as the VM goes. Only between hosts
 *     HANDED_OVER  ARRIVED       the destination
 *     HANDED_OVER  none          the destination. The source is only waiting to be deleted
 *
 * The source decides: its commit of HANDED_OVER is the moment of the move. From before that commit
 * the replica is bound, so the destination has every write that was acknowledged. A record whose
 * peer cannot be seen is in doubt. It is kept, and serves no request. Until the destination has
 * served a request, a move within the daemon can retreat: the source's record becomes ordinary
 * again, or failing that the destination's becomes ARRIVING.
 *
 * These functions need the control lock, and a claim on each store that they are given. After a
 * commit that fails, the records in memory are as they were, and the drive may have either.
 */
#pragma once

#include "bdev/jobs/job.h"
#include "bdev/lvol.h"

/* Whoever is moving volumes, or is keeping requests off one. */
struct lvol_mover {
    struct lvol_store *stores[2]; /* the second may be NULL */
    /* One of its stores is closing. It must let go, and call lvol_mover_remove(). It may wait. */
    void (*stop)(struct lvol_mover *mover);
    struct job *job; /* while it has one */
    bool abandoned;  /* the next lvol_resolve_transits() is to stop it */
    LIST_ENTRY(lvol_mover) link;
};

/* transit.c */

void lvol_mover_add(struct lvol_mover *mover);
/* This also clears the `mover` of each layer that names it. */
void lvol_mover_remove(struct lvol_mover *mover);
void lvol_movers_stop(struct lvol_store *store);

const char *lvol_transit_name(enum lvol_transit_state state);
/* Refuses a volume that is being moved, or is in doubt. */
int lvol_check_still(const struct lvol *lvol, struct error *error);
/* Refuses a volume that cannot be copied whole, or that another job is working on. */
int lvol_check_sendable(const struct lvol *lvol, struct error *error);
/* Returns the first layer of any open store that has this UUID and is in transit, or NULL. */
struct lvol *lvol_find_in_transit(const uuid_t uuid);
/* Returns whether a layer is one of the move with this id. */
bool lvol_is_of_move(const struct lvol *lvol, const uuid_t id);

/* Checks that the store has neither this name nor this UUID. */
int lvol_check_arrival(const struct lvol_store *store, const char *name, const uuid_t uuid,
                       struct error *error);
/* Gives all of the mover's volumes in this store a transit, in one commit. */
int lvol_record_transit(struct lvol_store *store, const struct lvol_mover *mover,
                        const struct lvol_transit *transit, struct error *error);
/* Gives all layers of a move in this store another state, in one commit. */
int lvol_advance(struct lvol_store *store, const uuid_t id, enum lvol_transit_state state,
                 struct error *error);
/* Makes them ordinary volumes, in one commit. */
int lvol_keep(struct lvol_store *store, const uuid_t id, struct error *error);
/* Deletes them, in one commit, and takes them from their users. They have no mover. */
int lvol_discard(struct lvol_store *store, const uuid_t id, struct error *error);

/* resolve.c */

/*
 * Finishes or undoes each move that nobody is working on, as far as the open stores tell its
 * outcome. It claims what it needs, and leaves to a job what it cannot claim. It runs in a task.
 */
void lvol_resolve_transits(void);
/* Does the same, all in a job. It needs neither a task nor a claim. */
void lvol_resolve_transits_soon(void);
/* For a store that is being opened. Registers a layer that is in transit, if it is to be a bdev. */
int lvol_publish_in_transit(struct lvol *lvol, struct error *error);

/*
 * window.c. Opens a private bdev (bdev/core/private.h) onto any layer, past its filter and its
 * limits.
 */

struct bdev *lvol_window_open(struct lvol *lvol, struct error *error);
/* Closes a window, which may be NULL. */
void lvol_window_close(struct bdev *window);

/* move.c. These start a job. */

/* Moves one volume, which becomes one with no parent. Its snapshots stay where they are. */
int lvol_move(struct lvol *lvol, struct lvol_store *to, const char *name, uint64_t rate,
              struct job **started, struct error *error);
/* Moves all volumes, a family of snapshots and clones at a time, which go on sharing their data. */
int lvol_evacuate(struct lvol_store *from, struct lvol_store *to, uint64_t rate,
                  struct job **started, struct error *error);

/* migration.c. The source's side of a move to another host. */

struct nbd_options;

/* Starts a job that copies the volume to an NBD export, and then keeps that in step. */
int lvol_send(struct lvol *lvol, const struct lvol_transit *transit,
              const struct nbd_options *destination, uint64_t rate, struct job **started,
              struct error *error);
/*
 * Returns the transit of a volume that is being sent, though its record may have none yet, or else
 * NULL.
 */
const struct lvol_transit *lvol_sending(const struct lvol *lvol, bool *in_step);
/*
 * Marks a volume that is being sent as LEAVING. From now on it acknowledges only the writes that
 * both hosts have, and after a restart none.
 */
int lvol_leave(struct lvol *lvol, struct error *error);
/* Marks a volume that is LEAVING as HANDED_OVER. From now on it serves no request. */
int lvol_give_away(struct lvol *lvol, struct error *error);
/* Keeps all requests off a registered volume, until its mover is stopped or lvol_stay(). */
int lvol_hold(struct lvol *lvol, struct error *error);
/* Makes a volume that is held, or is being sent, an ordinary one, and serves what has waited. */
int lvol_stay(struct lvol *lvol, struct error *error);
