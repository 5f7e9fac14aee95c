/*
 * An export serves one bdev to NBD clients. Each client has threads of its own, which do all the
 * waiting, so one that is slow or dead holds up nobody else. Exports are not saved.
 *
 * These functions need the control lock and a claim on the bdev's stack, unless they say otherwise.
 */
#pragma once

#include "target/nbd/state.h"

extern TAILQ_HEAD(nbd_export_list, nbd_export) nbd_exports;

/* Removing the bdev, or `since`, deletes the export. */
int nbd_export_create(const struct nbd_export_options *options, struct nbd_export **created,
                      struct error *error);
/*
 * Serves a connected socket, which then belongs to the export, also after a failure. A `negotiated`
 * client starts with its requests, and takes simple replies. It needs no claim.
 */
int nbd_export_attach(struct nbd_export *export, int fd, bool negotiated);
/*
 * Hangs up on all clients, and starts no further request. It does not wait. Any thread may call it.
 */
void nbd_export_revoke(struct nbd_export *export);
/*
 * Revokes it, and waits for the requests that the bdev has already. The wait has no deadline, since
 * storage may still be using their buffers. It gives the control lock up meanwhile, and the owner
 * of a `borrowed` export may call it without that lock.
 */
void nbd_export_drain(struct nbd_export *export);
/* Drains it, and frees it. */
void nbd_export_delete(struct nbd_export *export);

/* Returns the export that listens there, or NULL. It needs no claim. */
struct nbd_export *nbd_export_at(const char *socket);
/*
 * Returns the transmission flags of the protocol that hold for every client. Any thread may call
 * it.
 */
uint16_t nbd_export_features(const struct nbd_export *export);
/* Returns STORE/VOLUME for a volume, the name of any other bdev, and NULL for NULL. */
const char *nbd_shown_name(const struct bdev *bdev);
/* Refuses a bdev that has a writer. */
int nbd_check_still(const struct bdev *bdev, struct error *error);
