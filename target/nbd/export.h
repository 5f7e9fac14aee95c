/*
 * An export serves one bdev to NBD clients. Each client has threads of its own, which do all the
 * waiting, so one that is slow or dead holds up nobody else. Exports are not saved.
 *
 * These functions need the control lock and a claim on the bdev's stack, unless they say otherwise.
 */
#pragma once

#include <pthread.h>

#include "base/socket.h"
#include "bdev/core/bdev.h"
#include "vhost/session/access.h"

#define NBD_EXPORTS_MAX 256
#define NBD_CONNECTIONS_MAX 16 /* to one export */

struct nbd_export;

/* A read or a write that a client has asked for, or up to 2 MiB of a longer one. */
struct nbd_piece {
    struct nbd_worker *worker;
    enum bdev_op op;
    unsigned flags;
    uint64_t offset, length;
    uint64_t done; /* bytes */
};

/* On the piece's thread. Reads or writes its next `bytes`, and returns the status. */
int nbd_piece_advance(struct nbd_piece *piece, uint64_t bytes);

struct nbd_export_options {
    struct bdev *bdev;
    struct bdev *since; /* may be NULL. Clients can ask what has changed since this snapshot */
    const char *socket; /* where to listen. With NULL, only nbd_export_attach() adds clients */
    const char *user;   /* for messages, if there is no socket: "NBD device '/dev/nbd0'" */
    struct access_options access;
    bool writable;
    bool internal; /* its requests are the daemon's own, to which no rate limit applies */
    bool borrowed; /* the creator has both bdevs open, and deletes the export before closing one */

    /* The rest are optional, and for the creator. */
    void *owner;
    /* With the control lock, just before the export is freed, for whatever cause. */
    void (*ended)(struct nbd_export *export);
    /* On a client's thread. Advances a piece to its end, at whatever pace it likes, or fails. */
    int (*carry)(struct nbd_export *export, struct nbd_piece *piece);
    /* On a client's thread, without the control lock, when the first client has gone. */
    void (*first_left)(struct nbd_export *export);
};

struct nbd_export {
    /* Fixed. */
    struct nbd_export_options options; /* with none of its strings */
    char socket[SOCKET_PATH_BYTES];    /* empty if it has none */
    char name[NAME_BYTES + 32];        /* for messages */
    char changed_context[NAME_BYTES + 32];
    struct bdev_user user, since_user;
    struct reactor *reactor;
    int listener;
    pthread_t acceptor;

    bool revoked; /* never cleared. Any thread may read it */

    /* Under `lock`, which is never held over a wait for a client or for storage. */
    pthread_mutex_t lock;
    pthread_cond_t client_left;
    LIST_HEAD(, nbd_connection) connections;
    unsigned connection_count;
    bool had_client;

    TAILQ_ENTRY(nbd_export) link; /* under the control lock */
};

extern TAILQ_HEAD(nbd_export_list, nbd_export) nbd_exports;

/* Removing the bdev, or `since`, deletes the export. */
int nbd_export_create(const struct nbd_export_options *options, struct nbd_export **created,
                      struct error *error);
/*
 * Serves a connected socket, which then belongs to the export, also after a failure. A `negotiated`
 * client starts with its requests, and takes simple replies. It needs no claim.
 */
int nbd_export_attach(struct nbd_export *export, int fd, bool negotiated);
/* Any thread. Hangs up on all clients, and starts no further request. It does not wait. */
void nbd_export_revoke(struct nbd_export *export);
/*
 * Revokes it, and waits for the requests that the bdev has already. The wait has no deadline, since
 * storage may still be using their buffers. It gives the control lock up meanwhile, and the owner
 * of a `borrowed` export may call it without that lock.
 */
void nbd_export_drain(struct nbd_export *export);
/* Drains it, and frees it. */
void nbd_export_delete(struct nbd_export *export);

/* NULL if no export listens there. It needs no claim. */
struct nbd_export *nbd_export_at(const char *socket);
/* The transmission flags of the protocol that hold for every client. Any thread. */
uint16_t nbd_export_features(const struct nbd_export *export);
/* STORE/VOLUME for a volume, and the name of any other bdev. NULL for NULL. */
const char *nbd_shown_name(const struct bdev *bdev);
/* Refuses a bdev that has a writer. */
int nbd_check_still(const struct bdev *bdev, struct error *error);
