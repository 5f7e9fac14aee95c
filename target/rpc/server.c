#include "target/rpc/server.h"

#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/control.h"
#include "base/log.h"
#include "target/rpc/client.h"
#include "target/rpc/monitor.h"
#include "target/rpc/request.h"
#include "target/rpc/wait.h"

#define CLIENTS_MAX 256
#define STACK_BYTES MIB
#define LAST_RESPONSE_S 1
/* Kept back, so that a daemon that has run out of descriptors can still be asked about that. */
#define SPARE_DESCRIPTORS 4

struct slot {
    pthread_t thread;
    bool taken; /* until its thread is joined */
    int fd;     /* -1 once the thread is done */
    bool is_monitor;
};

/* Each has its own slots and its own thread, so a crowd at one delays nobody at the other. */
struct server {
    struct slot *slots;
    unsigned slot_count;
    bool is_monitor;
    int listener;
    const char *path;
    pthread_t acceptor;
    bool accepting;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct slot slots[CLIENTS_MAX + MONITOR_CLIENTS_MAX];
static struct server servers[] = {{slots, CLIENTS_MAX, false, -1},
                                  {slots + CLIENTS_MAX, MONITOR_CLIENTS_MAX, true, -1}};

static int stop_fd = -1;
static int spares[SPARE_DESCRIPTORS]; /* the main socket's */
static unsigned spare_count;

static void *client_main(void *argument)
{
    struct slot *slot = argument;

    serving_monitor = slot->is_monitor;
    rpc_client_serve(slot->fd);
    pthread_mutex_lock(&lock);
    close_fd(&slot->fd);
    pthread_mutex_unlock(&lock);
    return NULL;
}

static struct slot *find_slot(const struct server *server)
{
    struct slot *found = NULL;

    pthread_mutex_lock(&lock);
    for (struct slot *slot = server->slots; slot < server->slots + server->slot_count; slot++) {
        if (slot->taken && slot->fd < 0) {
            pthread_join(slot->thread, NULL);
            slot->taken = false;
        }
        if (!slot->taken && !found)
            found = slot;
    }
    pthread_mutex_unlock(&lock);
    return found;
}

static void refuse_client(const struct server *server, int fd)
{
    char text[256];
    int bytes = snprintf(
        text, sizeof(text),
        "{\"jsonrpc\":\"2.0\",\"id\":null,\"error\":{\"code\":-16,\"message\":"
        "\"Device or resource busy: the daemon has its limit of %u %s clients\","
        "\"data\":{\"reason\":\"limit\",\"remedy\":\"Close other clients\",\"object\":null}}}\n",
        server->slot_count, server->is_monitor ? "read-only" : "RPC");

    log_input("an RPC client is refused at '%s': there are too many", server->path);
    send(fd, text, bytes, MSG_DONTWAIT | MSG_NOSIGNAL);
    close(fd);
}

static void start_client(const struct server *server, int fd)
{
    struct slot *slot = find_slot(server);
    pthread_attr_t attributes;

    if (slot) {
        slot->fd = fd;
        slot->is_monitor = server->is_monitor;
        pthread_attr_init(&attributes);
        pthread_attr_setstacksize(&attributes, STACK_BYTES);
        slot->taken = pthread_create(&slot->thread, &attributes, client_main, slot) == 0;
        pthread_attr_destroy(&attributes);
    }
    if (!slot || !slot->taken)
        refuse_client(server, fd);
}

static bool take_spares(void)
{
    while (spare_count < SPARE_DESCRIPTORS && (spares[spare_count] = eventfd(0, EFD_CLOEXEC)) >= 0)
        spare_count++;
    return spare_count == SPARE_DESCRIPTORS;
}

static int accept_client(const struct server *server)
{
    int listener = server->listener;

    if (server->is_monitor)
        return accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    take_spares();

    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (fd >= 0 || errno != EMFILE || !spare_count)
        return fd;
    log_limited(LOG_LEVEL_ERROR, "the daemon has run out of descriptors; raise its limit of open "
                                 "files (LimitNOFILE, ulimit -n)");
    close(spares[--spare_count]);
    return accept4(listener, NULL, NULL, SOCK_CLOEXEC);
}

static void *acceptor_main(void *argument)
{
    const struct server *server = argument;
    struct pollfd ready[] = {{server->listener, POLLIN}, {stop_fd, POLLIN}};

    while (TEMP_FAILURE_RETRY(poll(ready, ARRAY_SIZE(ready), -1)) > 0 && !ready[1].revents) {
        int fd = accept_client(server);

        if (fd >= 0) {
            start_client(server, fd);
        } else if (errno != EINTR && errno != ECONNABORTED) {
            log_limited(LOG_LEVEL_ERROR, "cannot accept an RPC client: %s", strerror(errno));
            usleep(100000);
        }
    }
    return NULL;
}

static int listen_at(struct server *server, const char *path, gid_t group, struct error *error)
{
    int fd = socket_listen(path, error);

    if (fd < 0)
        return fd;
    server->listener = fd;
    server->path = path;
    if (stop_fd < 0 && ((stop_fd = eventfd(0, EFD_CLOEXEC)) < 0 || !take_spares()))
        return fail(error, last_errno(), "too few descriptors to serve RPC clients");
    return socket_set_access(path, group, error);
}

int rpc_server_listen(const char *path, gid_t group, struct error *error)
{
    return listen_at(&servers[0], path, group, error);
}

int rpc_server_listen_monitor(const char *path, gid_t group, struct error *error)
{
    return path ? listen_at(&servers[1], path, group, error) : 0;
}

int rpc_server_start(struct error *error)
{
    for (struct server *server = servers; server < servers + ARRAY_SIZE(servers); server++) {
        if (server->listener < 0)
            continue;

        int rc = -pthread_create(&server->acceptor, NULL, acceptor_main, server);
        if (rc < 0)
            return fail(error, rc, "cannot start the RPC thread");
        server->accepting = true;
        pthread_setname_np(server->acceptor, server->is_monitor ? "monitor" : "rpc");
    }
    return 0;
}

static void shut_clients(int how)
{
    pthread_mutex_lock(&lock);
    for (struct slot *slot = slots; slot < slots + ARRAY_SIZE(slots); slot++)
        if (slot->taken && slot->fd >= 0)
            shutdown(slot->fd, how);
    pthread_mutex_unlock(&lock);
}

void rpc_server_stop_clients(void)
{
    struct timespec deadline;

    if (!servers[0].accepting && !servers[1].accepting)
        return;
    eventfd_write(stop_fd, 1);
    for (struct server *server = servers; server < servers + ARRAY_SIZE(servers); server++) {
        if (server->accepting)
            pthread_join(server->acceptor, NULL);
        server->accepting = false;
    }

    shut_clients(SHUT_RD);
    control_lock();
    rpc_end_waits();
    control_unlock();

    /* A client that does not read its last response is cut off. */
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += LAST_RESPONSE_S;
    for (struct slot *slot = slots; slot < slots + ARRAY_SIZE(slots); slot++) {
        if (slot->taken && pthread_timedjoin_np(slot->thread, NULL, &deadline) != 0) {
            shut_clients(SHUT_RDWR);
            pthread_join(slot->thread, NULL);
        }
        slot->taken = false;
    }
}

void rpc_server_close(void)
{
    /* The main socket goes last, since the next daemon waits for that. */
    for (struct server *server = servers + ARRAY_SIZE(servers); server-- > servers;) {
        if (server->listener >= 0)
            unlink(server->path);
        close_fd(&server->listener);
    }
    close_fd(&stop_fd);
    while (spare_count)
        close(spares[--spare_count]);
}
