#include "target/nbd/connection.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "base/dma.h"
#include "base/log.h"
#include "bdev/core/cancel.h"
#include "bdev/core/qos.h"

#define STACK_BYTES (256 * KIB)
/* Of all connections, beyond the first of each. That one is enough for a client to get on. */
#define EXTRA_WORKERS_MAX 256

static unsigned extra_workers;

static bool is_ready(const struct nbd_connection *connection, short event)
{
    uint64_t now = clock_ns(), deadline = connection->deadline_ns;
    struct pollfd ready = {connection->fd, event};

    return !deadline || (now < deadline &&
                         TEMP_FAILURE_RETRY(poll(&ready, 1, (deadline - now) / NS_PER_MS)) == 1);
}

bool nbd_receive(struct nbd_connection *connection, void *data, size_t bytes)
{
    int flags = connection->deadline_ns ? MSG_DONTWAIT : MSG_WAITALL;

    for (size_t done = 0; done < bytes;) {
        if (!is_ready(connection, POLLIN))
            return false;

        ssize_t got =
            TEMP_FAILURE_RETRY(recv(connection->fd, (char *)data + done, bytes - done, flags));
        if (got <= 0)
            return false;
        done += got;
    }
    return true;
}

bool nbd_send(struct nbd_connection *connection, const void *header, size_t header_bytes,
              const void *data, size_t data_bytes)
{
    struct iovec parts[] = {{(void *)header, header_bytes}, {(void *)data, data_bytes}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = ARRAY_SIZE(parts)};
    int flags = MSG_NOSIGNAL | (connection->deadline_ns ? MSG_DONTWAIT : 0);

    while (parts[0].iov_len || parts[1].iov_len) {
        ssize_t sent = is_ready(connection, POLLOUT)
                           ? TEMP_FAILURE_RETRY(sendmsg(connection->fd, &message, flags))
                           : -1;

        if (sent <= 0) {
            shutdown(connection->fd, SHUT_RDWR);
            return false;
        }
        for (struct iovec *part = parts; sent && part < parts + ARRAY_SIZE(parts); part++) {
            size_t taken = MIN((size_t)sent, part->iov_len);

            if (taken)
                *part = (struct iovec){(char *)part->iov_base + taken, part->iov_len - taken};
            sent -= taken;
        }
    }
    return true;
}

void nbd_drop(struct nbd_connection *connection, const char *why)
{
    log_input("%s hangs up on a client: %s", connection->export->name, why);
    shutdown(connection->fd, SHUT_RDWR);
}

static void io_done(struct bdev_io *io)
{
    event_signal(&container_of(io, struct nbd_worker, io)->done);
}

/* A socket that was shut down still gives the requests that it held, so they are stopped here. */
static void submit(struct message *message)
{
    struct nbd_worker *worker = container_of(message, struct nbd_worker, message);
    const struct nbd_export *export = worker->connection->export;

    if (load_acquire(&export->revoked)) {
        worker->io.status = -ESHUTDOWN;
        io_done(&worker->io);
    } else {
        bdev_submit(export->options.bdev, &worker->io);
    }
}

static int run_io(struct nbd_worker *worker, enum bdev_op op, unsigned flags, uint64_t offset,
                  uint64_t length, void *data)
{
    struct nbd_export *export = worker->connection->export;
    struct iovec iov = {data, length};

    worker->io = (struct bdev_io){.op = op,
                                  .flags = flags | BDEV_NEVER_HELD |
                                           (export->options.internal ? BDEV_INTERNAL : 0),
                                  .iov = &iov,
                                  .iov_count = data ? 1 : 0,
                                  .offset = offset,
                                  .length = length,
                                  .done = io_done,
                                  .unthrottle = &worker->connection->unthrottle};
    worker->done = (struct event){0};
    worker->message.run = submit;
    reactor_send(export->reactor, &worker->message);
    reactor_await(&worker->done);
    return worker->io.status;
}

int nbd_piece_advance(struct nbd_piece *piece, uint64_t bytes)
{
    uint64_t start = piece->done;

    piece->done += bytes;
    return run_io(piece->worker, piece->op, piece->flags, piece->offset + start, bytes,
                  (char *)piece->worker->buffer + start);
}

int nbd_do_io(struct nbd_worker *worker, enum bdev_op op, unsigned flags, uint64_t offset,
              uint64_t length)
{
    struct nbd_export *export = worker->connection->export;
    struct nbd_piece piece = {worker, op, flags, offset, length};

    if (op != BDEV_READ && op != BDEV_WRITE)
        return run_io(worker, op, flags, offset, length, NULL);
    return export->options.carry ? export->options.carry(export, &piece)
                                 : nbd_piece_advance(&piece, length);
}

void nbd_connection_unthrottle(void *argument)
{
    struct nbd_connection *connection = argument;
    struct bdev_span requests = {connection->workers, sizeof(connection->workers)};

    connection->unthrottle = true;
    bdev_qos_unthrottle();
    if (bdev_is_stuck(requests))
        bdev_cut_off(requests);
}

static void *work(void *argument)
{
    struct nbd_worker *worker = argument;
    struct nbd_connection *connection = worker->connection;

    for (;;) {
        pthread_mutex_lock(&connection->receiving);
        if (connection->input_ended || !nbd_serve_request(worker))
            break;
        __atomic_add_fetch(&connection->idle_workers, 1, __ATOMIC_RELAXED);
    }
    connection->input_ended = true;
    pthread_mutex_unlock(&connection->receiving);
    return NULL;
}

static struct nbd_worker *prepare_worker(struct nbd_connection *connection)
{
    struct nbd_worker *worker = &connection->workers[connection->worker_count];

    worker->connection = connection;
    worker->buffer = dma_alloc(NBD_BUFFER_BYTES);
    /* A job's client fills its buffers, and one huge page makes far fewer segments for a drive. */
    if (worker->buffer && connection->export->options.carry)
        madvise(worker->buffer, NBD_BUFFER_BYTES, MADV_HUGEPAGE);
    return worker->buffer ? worker : NULL;
}

static bool start_worker(struct nbd_connection *connection)
{
    struct nbd_worker *worker = prepare_worker(connection);
    pthread_attr_t attributes;

    if (!worker)
        return false;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    bool started = pthread_create(&worker->thread, &attributes, work, worker) == 0;
    pthread_attr_destroy(&attributes);
    if (!started)
        dma_free(worker->buffer, NBD_BUFFER_BYTES);
    return started;
}

void nbd_pass_turn(struct nbd_worker *worker)
{
    struct nbd_connection *connection = worker->connection;

    /* A manual reactor turns only on its own thread. */
    if (__atomic_sub_fetch(&connection->idle_workers, 1, __ATOMIC_RELAXED) == 0 &&
        connection->worker_count < NBD_WORKERS_MAX && !reactor_self) {
        if (__atomic_add_fetch(&extra_workers, 1, __ATOMIC_RELAXED) <= EXTRA_WORKERS_MAX &&
            start_worker(connection)) {
            connection->worker_count++;
            __atomic_add_fetch(&connection->idle_workers, 1, __ATOMIC_RELAXED);
        } else {
            __atomic_sub_fetch(&extra_workers, 1, __ATOMIC_RELAXED);
        }
    }
    pthread_mutex_unlock(&connection->receiving);
}

void nbd_connection_serve(struct nbd_connection *connection)
{
    if ((!connection->negotiated && !nbd_handshake(connection)) || !prepare_worker(connection))
        return;
    connection->deadline_ns = 0;
    /* A reply that fits lets its worker go on while the client reads. The kernel may give less. */
    setsockopt(connection->fd, SOL_SOCKET, SO_SNDBUF, &(int){NBD_BUFFER_BYTES}, sizeof(int));

    pthread_mutex_init(&connection->sending, NULL);
    pthread_mutex_init(&connection->receiving, NULL);
    connection->worker_count = connection->idle_workers = 1;
    work(&connection->workers[0]);
    for (unsigned i = 0; i < connection->worker_count; i++) {
        if (i > 0)
            pthread_join(connection->workers[i].thread, NULL);
        dma_free(connection->workers[i].buffer, NBD_BUFFER_BYTES);
    }
    __atomic_sub_fetch(&extra_workers, connection->worker_count - 1, __ATOMIC_RELAXED);
    pthread_mutex_destroy(&connection->sending);
    pthread_mutex_destroy(&connection->receiving);
}
