#include "target/nbd/export.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/control.h"
#include "base/log.h"
#include "bdev/core/cancel.h"
#include "bdev/core/extents.h"
#include "target/nbd/connection.h"

#define STACK_BYTES (512 * KIB)
#define ACCEPT_RETRY_US 100000

struct nbd_export_list nbd_exports = TAILQ_HEAD_INITIALIZER(nbd_exports);
static unsigned export_count, next_reactor;

uint16_t nbd_export_features(const struct nbd_export *export)
{
    /* A flush covers the whole bdev, and nothing is cached, so connections see the same data. */
    return NBD_HAS_FLAGS | NBD_SEND_FLUSH | NBD_CAN_MULTI_CONN |
           (export->options.writable ? NBD_SEND_FUA | NBD_SEND_TRIM | NBD_SEND_WRITE_ZEROES
                                     : NBD_READ_ONLY);
}

static void *client_main(void *argument)
{
    struct nbd_connection *connection = argument;
    struct nbd_export *export = connection->export;

    pthread_setname_np(pthread_self(), "nbd");
    nbd_connection_serve(connection);
    if (connection->is_first && export->options.first_left)
        export->options.first_left(export);

    pthread_mutex_lock(&export->lock);
    LIST_REMOVE(connection, link);
    counter_add(&export->connection_count, -1);
    close(connection->fd);
    free(connection);
    pthread_cond_signal(&export->client_left);
    pthread_mutex_unlock(&export->lock);
    return NULL;
}

static int start_client(struct nbd_export *export, int fd, bool negotiated)
{
    struct nbd_connection *connection = must_alloc(sizeof(*connection));
    pthread_attr_t attributes;
    pthread_t thread;

    connection->export = export;
    connection->fd = fd;
    connection->negotiated = negotiated;
    connection->deadline_ns = clock_ns() + NBD_HANDSHAKE_NS;
    connection->is_first = !export->had_client;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);

    int rc = -pthread_create(&thread, &attributes, client_main, connection);
    pthread_attr_destroy(&attributes);
    if (rc < 0) {
        free(connection);
        return rc;
    }
    LIST_INSERT_HEAD(&export->connections, connection, link);
    counter_add(&export->connection_count, 1);
    export->had_client = true;
    return 0;
}

int nbd_export_attach(struct nbd_export *export, int fd, bool negotiated)
{
    pthread_mutex_lock(&export->lock);

    int rc = load_relaxed(&export->revoked) ? -ESHUTDOWN
             : export->connection_count == NBD_CONNECTIONS_MAX
                 ? -EUSERS
                 : start_client(export, fd, negotiated);
    pthread_mutex_unlock(&export->lock);
    if (rc < 0) {
        log_input("%s refuses a client: %s", export->name, strerror(-rc));
        close(fd);
    }
    return rc;
}

static void *acceptor_main(void *argument)
{
    struct nbd_export *export = argument;

    while (!load_acquire(&export->revoked)) {
        int fd = accept4(export->listener, NULL, NULL, SOCK_CLOEXEC);

        if (fd >= 0) {
            nbd_export_attach(export, fd, false);
        } else if (errno != EINTR && errno != ECONNABORTED && errno != EINVAL) {
            log_limited(LOG_LEVEL_ERROR, "%s cannot accept a client: %s", export->name,
                        strerror(errno));
            usleep(ACCEPT_RETRY_US);
        }
    }
    return NULL;
}

static int start_listening(struct nbd_export *export, const struct nbd_export_options *options,
                           struct error *error)
{
    struct access_options wanted = options->access;
    struct access access = {0};
    int rc;

    if (options->socket[0] != '/')
        return fail(error, -EINVAL, "'socket' must be an absolute path");
    /* The group of the disks' sockets is QEMU's, which has no business here. */
    if (!(wanted.mode && wanted.mode[0]) && !(wanted.group && wanted.group[0]))
        wanted.mode = "0600";
    if ((rc = access_change(&access, wanted, error)) < 0 ||
        (rc = export->listener = socket_listen(options->socket, error)) < 0)
        return rc;
    snprintf(export->socket, sizeof(export->socket), "%s", options->socket);
    if ((rc = access_apply(&access, export->socket, error)) == 0 &&
        (rc = -pthread_create(&export->acceptor, NULL, acceptor_main, export)) < 0)
        error_format(error, rc, "cannot start a thread for %s", export->name);
    if (rc < 0) {
        unlink(export->socket);
        close_fd(&export->listener);
    }
    return rc;
}

static void on_bdev_removed(struct bdev_user *user)
{
    nbd_export_delete(container_of(user, struct nbd_export, user));
}

static void on_since_removed(struct bdev_user *user)
{
    nbd_export_delete(container_of(user, struct nbd_export, since_user));
}

const char *nbd_shown_name(const struct bdev *bdev)
{
    return !bdev ? NULL : bdev->alias[0] ? bdev->alias : bdev->name;
}

static int check_descent(struct bdev *bdev, struct bdev *since, struct error *error)
{
    struct bdev_extent extent;
    int rc;

    {
        CONTROL_UNLOCKED("its store");
        rc = bdev_extent(bdev, since, 0, bdev->block_size, &extent);
    }
    return rc < 0 ? fail(error, rc, "'%s' is not an earlier snapshot of '%s'",
                         nbd_shown_name(since), nbd_shown_name(bdev))
                  : 0;
}

int nbd_check_still(const struct bdev *bdev, struct error *error)
{
    const struct bdev_user *user = TAILQ_FIRST(&bdev->users);

    if (bdev->read_only || !user || user->claim == BDEV_CLAIM_READ)
        return 0;
    return fail_for(error, -EBUSY, "in_use", "bdev", bdev->name,
                    "'%s' is being written by %s, so a copy would be torn; export a snapshot of it",
                    nbd_shown_name(bdev), user->name);
}

static int open_bdevs(struct nbd_export *export, struct error *error)
{
    struct bdev *bdev = export->options.bdev, *since = export->options.since;
    int rc;

    export->user = (struct bdev_user){.name = export->name,
                                      .claim = export->options.writable ? BDEV_CLAIM_EXCLUSIVE
                                                                        : BDEV_CLAIM_READ,
                                      .removed = on_bdev_removed};
    export->since_user = (struct bdev_user){
        .name = export->name, .claim = BDEV_CLAIM_READ, .removed = on_since_removed};
    if (export->options.writable && bdev->read_only)
        return fail(error, -EROFS, "bdev '%s' is read-only", nbd_shown_name(bdev));
    if (since && (rc = check_descent(bdev, since, error)) < 0)
        return rc;
    if (since)
        snprintf(export->changed_context, sizeof(export->changed_context), "qemu:dirty-bitmap:%s",
                 basename(nbd_shown_name(since)));
    if (export->options.borrowed)
        return 0;
    if (since && (rc = bdev_open(since, &export->since_user, error)) < 0)
        return rc;
    if (!export->options.writable && (rc = nbd_check_still(bdev, error)) < 0)
        return rc;
    return bdev_open(bdev, &export->user, error);
}

static void export_free(struct nbd_export *export)
{
    bdev_close(&export->user);
    bdev_close(&export->since_user);
    pthread_cond_destroy(&export->client_left);
    pthread_mutex_destroy(&export->lock);
    free(export);
}

int nbd_export_create(const struct nbd_export_options *options, struct nbd_export **created,
                      struct error *error)
{
    if (export_count >= NBD_EXPORTS_MAX)
        return fail_for(error, -ENOSPC, "limit", NULL, "", "the daemon has its limit of %d exports",
                        NBD_EXPORTS_MAX);

    struct nbd_export *export = must_alloc(sizeof(*export));
    export->options = *options;
    export->options.socket = export->options.user = NULL;
    export->options.access = (struct access_options){0};
    export->reactor = reactors[next_reactor++ % reactor_count];
    export->listener = -1;
    pthread_mutex_init(&export->lock, NULL);
    pthread_cond_init(&export->client_left, NULL);
    if (options->socket)
        snprintf(export->name, sizeof(export->name), "NBD export '%.120s'", options->socket);
    else
        snprintf(export->name, sizeof(export->name), "%s", options->user);

    int rc = open_bdevs(export, error);
    if (rc == 0 && options->socket)
        rc = start_listening(export, options, error);
    if (rc < 0) {
        export_free(export);
        return rc;
    }
    TAILQ_INSERT_TAIL(&nbd_exports, export, link);
    export_count++;
    *created = export;
    return 0;
}

void nbd_export_revoke(struct nbd_export *export)
{
    struct nbd_connection *connection;

    pthread_mutex_lock(&export->lock);
    store_release(&export->revoked, true);
    if (export->listener >= 0)
        shutdown(export->listener, SHUT_RDWR);
    LIST_FOREACH (connection, &export->connections, link)
        shutdown(connection->fd, SHUT_RDWR);
    pthread_mutex_unlock(&export->lock);
}

void nbd_export_drain(struct nbd_export *export)
{
    CONTROL_UNLOCKED("its NBD clients' requests");
    struct nbd_connection *connection;

    nbd_export_revoke(export);
    pthread_mutex_lock(&export->lock);
    while (export->connection_count) {
        struct timespec next_look = timespec_from_ns(clock_ns() + BDEV_STUCK_CHECK_NS);

        LIST_FOREACH (connection, &export->connections, link)
            reactor_call(export->reactor, nbd_connection_unthrottle, connection);
        pthread_cond_clockwait(&export->client_left, &export->lock, CLOCK_MONOTONIC, &next_look);
    }
    pthread_mutex_unlock(&export->lock);
}

void nbd_export_delete(struct nbd_export *export)
{
    TAILQ_REMOVE(&nbd_exports, export, link);
    if (export->socket[0])
        unlink(export->socket);
    nbd_export_drain(export);
    if (export->listener >= 0)
        pthread_join(export->acceptor, NULL);
    close_fd(&export->listener);
    export_count--;
    if (export->options.ended)
        export->options.ended(export);
    export_free(export);
}

struct nbd_export *nbd_export_at(const char *socket)
{
    struct nbd_export *export;

    TAILQ_FOREACH (export, &nbd_exports, link)
        if (socket[0] && strcmp(export->socket, socket) == 0)
            break;
    return export;
}
