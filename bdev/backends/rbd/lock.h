/*
 * Who may write to an image. Two RADOS locks on its header say so, apart from librbd's own:
 *
 * - The open lock is held while the image is open: by one daemon, or by several that share it.
 * - The turn is held by the one sharer that may do I/O.
 *
 * A lock is released only once its holder's writes have ended. So one that is left behind names a
 * connection whose writes may be on their way, and the OSD has recorded its address. That is
 * blocklisted before the lock is broken: at once if the holder was our predecessor, and otherwise
 * when it has stopped watching the image, which is how Ceph itself tells that a client is dead.
 *
 * It is for image.c.
 */
#pragma once

#include "bdev/backends/rbd/types.h"

/* Between these, the image's locks count as in use by this process. */
void lock_enrol(struct image *image);
void lock_withdraw(struct image *image);

/*
 * These take the open lock and the turn. They return -EBUSY if a live daemon has it, and -EAGAIN if
 * one of our own images that is being closed has.
 */
int lock_open(struct image *image, struct error *error);
int lock_turn(struct image *image, struct error *error);
/*
 * Checks a new connection. It returns -ESTALE if another daemon has broken a lock that the old one
 * held.
 */
int lock_check_kept(struct image *image, struct error *error);

/* Releases librbd's own lock, which a sharer is to hold only while it has the turn. */
void lock_release_librbd(struct image *image);
void lock_release_turn(struct image *image);
void lock_release_all(struct image *image);
