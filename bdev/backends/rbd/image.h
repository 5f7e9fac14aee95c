/* An open image. All of this is for its disk's thread, and may block for as long as an outage. */
#pragma once

#include "bdev/backends/rbd/types.h"
#include "bdev/core/remote.h"

/* Opens and locks it, and fences whoever had it before. On failure, nothing is left to close. */
int image_open(struct image *image, uint64_t *size, struct error *error);
/*
 * Opens the image again on a new connection, after -EBLOCKLISTED and with no I/O in flight. -ESTALE
 * says that the image has been taken from us, or the turn if it was ours and is needed. After any
 * other failure, this may be tried again.
 */
int image_reopen(struct image *image, bool needs_turn, struct error *error);
/* Closes the image, which has no I/O in flight. */
void image_close(struct image *image);

/*
 * Takes the turn of a shared image, which only the turn's holder may use. It returns -EBUSY while
 * another daemon has it.
 */
int image_take_turn(struct image *image, struct error *error);
/* Gives the turn up. The image has no I/O in flight. */
void image_yield_turn(struct image *image);

/* Returns 0 if the cluster answers. */
int image_ping(struct image *image, struct error *error);
/* Makes it at least *size bytes long, and sets *size to its length. */
int image_grow(struct image *image, uint64_t *size, struct error *error);

/*
 * Starts a request. io->ended() follows on any thread, perhaps inside this call, and image_finish()
 * is then due.
 */
void image_submit(struct image *image, struct remote_io *io);
/* Releases a request that has ended, and returns 0 or a negative errno. */
int image_finish(struct remote_io *io);
