/*
 * Barriers: how the rare command gets a part of a disk to itself, at no cost to the common one.
 *
 * A disk has one barrier at a time, in the order in which they reach its home reactor. That closes
 * every lane. A closed lane blocks new commands in the barrier's scope, and answers when those
 * under way have ended. Then the barrier is held.
 *
 * Nothing here can deadlock. A barrier waits only for earlier barriers and for active commands,
 * and those wait only for storage: a command that needs a barrier is never blocked, and is not
 * active until it holds it. None of it needs a queue to be running, or any lock.
 *
 * All of this runs on reactors.
 */
#pragma once

#include "vhost/scsi/disk.h"

/* Asks for the barrier. Its `held` callback runs on this reactor, in a later turn. */
void barrier_raise(struct scsi_barrier *barrier);
/* Releases it. Its `lifted` callback runs likewise, and by then it no longer uses the disk. */
void barrier_lift(struct scsi_barrier *barrier);

bool barrier_covers(const struct scsi_barrier *barrier, const struct scsi_command *command);
/* Tells the lane that a command which its barrier was waiting for has ended. */
void barrier_count_down(struct scsi_lane *lane);

static inline struct scsi_command *command_of_barrier(struct scsi_barrier *barrier)
{
    return container_of(barrier, struct scsi_command, barrier);
}
