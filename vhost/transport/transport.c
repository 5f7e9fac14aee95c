/* Listening sockets, and the connections that librte_vhost accepts on them. */
#include "vhost/transport.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/log.h"
#include "vhost/transport/connection.h"
#include "vhost/transport/dpdk.h"
#include "vhost/transport/strays.h"

#define LIBRARY_DEVICES_MAX 1024

/* Held briefly. Comes after a controller's lock. */
static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;
static struct vhost_controller *listeners[VHOST_CONTROLLERS_MAX];
static struct connection *connections[LIBRARY_DEVICES_MAX]; /* by the library's id */
static unsigned connection_count;

static int wake_fd = -1;
static cpu_set_t control_cpus;

static enum rte_vhost_msg_result before_message(int id, void *message)
{
    return connection_before(load_relaxed(&connections[id]), message);
}

static enum rte_vhost_msg_result after_message(int id, void *message)
{
    return connection_after(load_relaxed(&connections[id]));
}

static struct vhost_controller *find_listener(int id)
{
    struct vhost_controller *controller = NULL;
    char path[SOCKET_PATH_BYTES + 1];

    if (rte_vhost_get_ifname(id, path, sizeof(path)) < 0)
        return NULL;
    pthread_mutex_lock(&table_lock);
    for (unsigned i = 0; i < VHOST_CONTROLLERS_MAX && !controller; i++)
        if (listeners[i] && strcmp(listeners[i]->path, path) == 0)
            controller = listeners[i];
    pthread_mutex_unlock(&table_lock);
    return controller;
}

static bool is_new_connection(int fd, const char *path)
{
    struct sockaddr_un address = {0};
    struct timeval timeout;
    int listening;

    return getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof(address) - 1}) == 0 &&
           address.sun_family == AF_UNIX && strcmp(address.sun_path, path) == 0 &&
           getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listening, &(socklen_t){sizeof(listening)}) ==
               0 &&
           !listening &&
           getsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, &(socklen_t){sizeof(timeout)}) == 0 &&
           timeout.tv_sec == 0;
}

/*
 * The library does not say which descriptor it has just accepted. We need it, to put a deadline
 * on a front end that sends half a message, or reads no replies.
 */
static int find_socket(const char *path)
{
    struct timeval timeout = {.tv_sec = FRONT_END_TIMEOUT_S};

    for (int fd = 0, end = getdtablesize(); fd < end; fd++)
        if (is_new_connection(fd, path)) {
            setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
            return fd;
        }
    return -1;
}

static pid_t peer_of(int socket)
{
    struct ucred peer = {0};

    getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof(peer)});
    return peer.pid;
}

/* The controller lives meanwhile: rte_vhost_driver_unregister() waits for its callbacks. */
static int on_connect(int id)
{
    static const struct rte_vhost_user_extern_ops hooks = {before_message, after_message};
    struct vhost_controller *controller = find_listener(id);

    if (!controller || id >= LIBRARY_DEVICES_MAX)
        return -1;
    if (load_relaxed(&connection_count) == VHOST_CONNECTIONS_MAX) {
        log_input("controller '%s' refuses a connection: the daemon has its limit of %d",
                  controller->name, VHOST_CONNECTIONS_MAX);
        return -1;
    }

    struct connection *connection = must_alloc(sizeof(*connection));
    connection->version_announced = load_acquire(&controller->config_version);
    pthread_mutex_lock(&controller->lock);
    bool opened = session_open(&connection->session, controller, id);
    pthread_mutex_unlock(&controller->lock);
    if (!opened) {
        free(connection);
        return -1;
    }

    connection->socket = find_socket(controller->path);
    connection->pid = peer_of(connection->socket);
    pthread_mutex_lock(&table_lock);
    store_relaxed(&connections[id], connection);
    counter_add(&connection_count, 1);
    pthread_mutex_unlock(&table_lock);
    rte_vhost_extern_callback_register(id, &hooks, NULL);
    log_limited(LOG_LEVEL_INFO, "controller '%s': a front end has connected", controller->name);
    return 0;
}

static void close_connection(struct connection *connection)
{
    struct vhost_controller *controller = connection->session.controller;

    log_limited(LOG_LEVEL_INFO, "controller '%s': a front end has gone", controller->name);
    pthread_mutex_lock(&controller->lock);
    session_release(&connection->session);

    /* In one step, so that a controller that is listed with no session can be deleted. */
    pthread_mutex_lock(&table_lock);
    if (connections[connection->session.id] ==
        connection) /* unless the id has been reused already */
        store_relaxed(&connections[connection->session.id], NULL);
    counter_add(&connection_count, -1);
    session_close(&connection->session);
    pthread_mutex_unlock(&table_lock);
    pthread_mutex_unlock(&controller->lock);
    free(connection);
}

/* Waiting here for the old I/O is what holds a reconnecting front end back until it has ended. */
static void on_disconnect(int id)
{
    close_connection(load_relaxed(&connections[id]));
}

static void replace_listener(struct vhost_controller *from, struct vhost_controller *to)
{
    unsigned i = 0;

    pthread_mutex_lock(&table_lock);
    while (listeners[i] != from)
        ASSERT(++i < VHOST_CONTROLLERS_MAX);
    listeners[i] = to;
    pthread_mutex_unlock(&table_lock);
}

int transport_listen(struct vhost_controller *controller, gid_t group, struct error *error)
{
    static const struct rte_vhost_device_ops callbacks = {.new_connection = on_connect,
                                                          .destroy_connection = on_disconnect};
    const char *path = controller->path;
    uint64_t protocol_features = PROTOCOL_MQ | PROTOCOL_REPLY_ACK | PROTOCOL_BACKEND_REQ |
                                 PROTOCOL_INFLIGHT |
                                 (controller->features & FEATURE_LOG_ALL ? PROTOCOL_LOG : 0) |
                                 (controller->ops->read_config ? PROTOCOL_CONFIG : 0);

    /* A trial, since the library gives no cause for a failure, and cleans up after one badly. */
    int rc = socket_listen(path, error);
    if (rc < 0)
        return rc;
    close(rc);
    unlink(path);

    if (rte_vhost_driver_register(path, 0) < 0)
        return fail(error, -EIO, "librte_vhost cannot register '%s'; see the log", path);
    replace_listener(NULL, controller);
    if (rte_vhost_driver_set_features(path, controller->features) < 0 ||
        rte_vhost_driver_set_protocol_features(path, protocol_features) < 0 ||
        rte_vhost_driver_callback_register(path, &callbacks) < 0 ||
        rte_vhost_driver_start(path) < 0)
        rc = fail(error, -EIO, "librte_vhost cannot listen on '%s'; see the log", path);
    else
        rc = socket_set_access(path, group, error);
    if (rc < 0)
        transport_close(controller);
    transport_wake();
    return rc;
}

void transport_close(struct vhost_controller *controller)
{
    struct vhost_session *session, *next;

    replace_listener(controller, NULL);
    rte_vhost_driver_unregister(controller->path);
    /* That has closed the connections too, with no callback. */
    for (session = TAILQ_FIRST(&controller->sessions); session; session = next) {
        next = TAILQ_NEXT(session, link);
        close_connection(container_of(session, struct connection, session));
    }
    transport_wake();
}

unsigned transport_list_sessions(const struct vhost_controller *controller,
                                 struct session_summary sessions[CONTROLLER_SESSIONS_MAX])
{
    unsigned count = 0;

    pthread_mutex_lock(&table_lock);
    for (int id = 0; id < LIBRARY_DEVICES_MAX && count < CONTROLLER_SESSIONS_MAX; id++)
        if (connections[id] && connections[id]->session.controller == controller)
            sessions[count++] = (struct session_summary){
                id, load_relaxed(&connections[id]->session.running_count), connections[id]->pid};
    pthread_mutex_unlock(&table_lock);
    return count;
}

/*
 * The event thread sees a change to its set of sockets only when its poll() returns, which can
 * take a second. So the library is given one connection whose front end we are.
 */
void transport_wake(void)
{
    struct vhost_message message = {.type = MSG_SET_OWNER, .flags = MSG_FLAG_VERSION};

    /* When the socket is full, a wake-up is on its way already. */
    send(wake_fd, &message, MSG_HEADER_BYTES, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static enum rte_vhost_msg_result on_wake(int id, void *message)
{
    static bool started;

    if (!started) {
        started = true;
        /* The library starts its thread on CPUs of its own choice. */
        sched_setaffinity(0, sizeof(control_cpus), &control_cpus);
        strays_measure(message);
    }

    pthread_mutex_lock(&table_lock);
    for (unsigned i = 0; i < LIBRARY_DEVICES_MAX; i++)
        if (connections[i] && !load_relaxed(&connections[i]->session.controller->closing))
            connection_announce_config(connections[i]);
    pthread_mutex_unlock(&table_lock);
    return RTE_VHOST_MSG_RESULT_OK;
}

static int on_wake_connect(int id)
{
    static const struct rte_vhost_user_extern_ops hooks = {.pre_msg_handle = on_wake};

    return rte_vhost_extern_callback_register(id, &hooks, NULL);
}

static int connect_wake(const char *path, struct error *error)
{
    static const struct rte_vhost_device_ops callbacks = {.new_connection = on_wake_connect};
    int listener = socket_listen(path, error);

    if (listener < 0)
        return listener;
    if (rte_vhost_driver_register(path, RTE_VHOST_USER_CLIENT | RTE_VHOST_USER_NO_RECONNECT) == 0 &&
        rte_vhost_driver_callback_register(path, &callbacks) == 0 &&
        rte_vhost_driver_start(path) == 0)
        wake_fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    close(listener);
    unlink(path);
    return wake_fd < 0 ? fail(error, -EIO, "librte_vhost cannot start; see the log") : 0;
}

int transport_start(struct error *error)
{
    char folder[] = "/tmp/ringwayd-XXXXXX", path[sizeof(folder) + 8];
    int rc = dpdk_start(error);

    if (rc < 0)
        return rc;
    sched_getaffinity(0, sizeof(control_cpus), &control_cpus);
    if (!mkdtemp(folder))
        return fail(error, last_errno(), "cannot create a temporary folder in /tmp");
    snprintf(path, sizeof(path), "%s/wake", folder);
    rc = connect_wake(path, error);
    rmdir(folder);
    if (rc == 0)
        strays_send_probe(wake_fd);
    return rc;
}
