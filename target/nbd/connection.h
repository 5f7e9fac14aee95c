/*
 * One client of an export. It is for target/nbd/ only.
 *
 * The connection's first thread does the handshake, and then becomes its first worker. Workers take
 * turns at reading a request; each then serves its request in blocking style, and sends the reply.
 * Another is started when all are busy. A worker has one buffer, and serves a longer request in
 * pieces, so a client cannot choose how much memory it gets.
 */
#pragma once

#include "base/clock.h"
#include "target/nbd/protocol.h"
#include "target/nbd/state.h"

#define NBD_WORKERS_MAX 16 /* of one connection */
#define NBD_BUFFER_BYTES (2 * MIB)
#define NBD_PAYLOAD_BYTES_MAX (32 * MIB)
#define NBD_HANDSHAKE_NS (10 * NS_PER_S)

/* Metadata contexts, by the ids that clients are given. */
enum nbd_context {
    NBD_CONTEXT_ALLOCATION,
    NBD_CONTEXT_CHANGED,
    NBD_CONTEXT_LOST,
    NBD_CONTEXTS,
};

struct nbd_worker {
    struct nbd_connection *connection;
    pthread_t thread;
    void *buffer;
    struct message message;
    struct event done;
    struct bdev_io io;
};

struct nbd_connection {
    struct nbd_export *export;
    int fd;
    bool negotiated, is_first;
    LIST_ENTRY(nbd_connection) link;
    bool unthrottle; /* the reactor's */

    /* Fixed once the handshake has ended. */
    uint64_t deadline_ns; /* of the handshake; 0 for none */
    bool structured;
    unsigned contexts; /* a bit for each that the client has selected */

    pthread_mutex_t sending; /* held over one whole message */
    pthread_mutex_t receiving;
    unsigned idle_workers; /* atomic */
    /* Under `receiving`. */
    bool input_ended;
    unsigned worker_count;
    struct nbd_worker workers[NBD_WORKERS_MAX];
};

/* connection.c */

/* Serves the client on the calling thread, until it has gone and all its requests have ended. */
void nbd_connection_serve(struct nbd_connection *connection);
/*
 * Ends its requests' waits for rate limits, and for remote storage. It runs on the export's
 * reactor.
 */
void nbd_connection_unthrottle(void *connection);
/* These move all of the bytes, or return false. The connection is then of no more use. */
bool nbd_receive(struct nbd_connection *connection, void *data, size_t bytes);
bool nbd_send(struct nbd_connection *connection, const void *header, size_t header_bytes,
              const void *data, size_t data_bytes);
/* Hangs up on a client that has broken the protocol, or cannot be answered within it. */
void nbd_drop(struct nbd_connection *connection, const char *why);
/* Called by the worker that holds `receiving`, once it has read all of its request. */
void nbd_pass_turn(struct nbd_worker *worker);
/* Does one request on the bdev, with the worker's buffer, and returns its status. */
int nbd_do_io(struct nbd_worker *worker, enum bdev_op op, unsigned flags, uint64_t offset,
              uint64_t length);

/* handshake.c. Negotiates, and returns true if the client goes on to send requests. */
bool nbd_handshake(struct nbd_connection *connection);

/*
 * request.c. With `receiving`, reads one request and serves it. It passes the turn, unless there
 * are no more requests: then it returns false.
 */
bool nbd_serve_request(struct nbd_worker *worker);
