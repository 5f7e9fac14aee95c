/* What an export is made with, and what is kept of it. export.h has its functions. */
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

/* Reads or writes its next `bytes`, and returns the status. It runs on the piece's thread. */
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
