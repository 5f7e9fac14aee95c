/*
 * The transport on librte_vhost, through its public interface alone. The library has one thread for
 * all connections, trusts their front ends, and does not show their sockets.
 */
#include "vhost/transport/transport.h"

#include <string.h>
#include <unistd.h>

#include "vhost/session/admission.h"
#include "vhost/transport/dpdk/environment.h"
#include "vhost/transport/dpdk/hooks.h"

/* The library polls at most 1,024 descriptors. */
#define CONTROLLERS_MAX 500
#define LIBRARY_DEVICES_MAX 1024

const struct transport_traits transport_traits = {
    .name = "dpdk", .controllers_max = CONTROLLERS_MAX, .connections_max = 512, .queues_max = 128};

/* Guards the two tables. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct vhost_controller *controllers[CONTROLLERS_MAX];
static struct connection *connections[LIBRARY_DEVICES_MAX]; /* by the library's id */
static cpu_set_t control_cpus;

static enum rte_vhost_msg_result before_message(int device, void *message)
{
    return connection_before(load_relaxed(&connections[device]), message);
}

static enum rte_vhost_msg_result after_message(int device, void *message)
{
    return connection_after(load_relaxed(&connections[device]));
}

static struct vhost_controller *find_controller(int device)
{
    struct vhost_controller *controller = NULL;
    char path[SOCKET_PATH_BYTES + 1];

    if (rte_vhost_get_ifname(device, path, sizeof(path)) < 0)
        return NULL;
    pthread_mutex_lock(&lock);
    for (unsigned i = 0; i < CONTROLLERS_MAX && !controller; i++)
        if (controllers[i] && strcmp(controllers[i]->path, path) == 0)
            controller = controllers[i];
    pthread_mutex_unlock(&lock);
    return controller;
}

/* The controller lives meanwhile: rte_vhost_driver_unregister() waits for its callbacks. */
static int on_connect(int device)
{
    static const struct rte_vhost_user_extern_ops hooks = {before_message, after_message};
    struct vhost_controller *controller = find_controller(device);
    struct connection *connection;

    /* The library starts its thread on CPUs of its own choice. */
    sched_setaffinity(0, sizeof(control_cpus), &control_cpus);
    if (!controller || device >= LIBRARY_DEVICES_MAX ||
        !(connection = staggered_alloc(sizeof(*connection))))
        return -1;
    connection->device = device;
    connection->session.controller = controller;
    connection->session.peer.uid = NO_USER;
    connection->session.socket = connection->session.wake_fd = -1;
    if (!session_admit(&connection->session)) {
        staggered_free(connection, sizeof(*connection));
        return -1;
    }
    session_join(&connection->session);

    pthread_mutex_lock(&lock);
    store_relaxed(&connections[device], connection);
    pthread_mutex_unlock(&lock);
    return rte_vhost_extern_callback_register(device, &hooks, NULL);
}

static void close_connection(struct connection *connection)
{
    pthread_mutex_lock(&lock);
    if (connections[connection->device] == connection) /* unless the id has been reused already */
        store_relaxed(&connections[connection->device], NULL);
    pthread_mutex_unlock(&lock);
    session_leave(&connection->session);
    staggered_free(connection, sizeof(*connection));
}

/* Waiting here for the old I/O is what holds a reconnecting front end back until it has ended. */
static void on_disconnect(int device)
{
    close_connection(load_relaxed(&connections[device]));
}

static void replace_controller(struct vhost_controller *from, struct vhost_controller *to)
{
    unsigned i = 0;

    pthread_mutex_lock(&lock);
    while (controllers[i] != from)
        ASSERT(++i < CONTROLLERS_MAX);
    controllers[i] = to;
    pthread_mutex_unlock(&lock);
}

int transport_start(struct error *error)
{
    sched_getaffinity(0, sizeof(control_cpus), &control_cpus);
    return dpdk_start(error);
}

void transport_stop(void)
{
}

int transport_open(struct vhost_controller *controller, struct error *error)
{
    static const struct rte_vhost_device_ops callbacks = {.new_connection = on_connect,
                                                          .destroy_connection = on_disconnect};
    const char *path = controller->path;

    /* It could not check whose socket it had reached. */
    if (controller->is_client)
        return fail(error, -ENOTSUP, "'connect_to' is not for --transport dpdk");

    /* A trial, since the library gives no cause for a failure, and cleans up after one badly. */
    int rc = socket_listen(path, error);
    if (rc < 0)
        return rc;
    close(rc);
    unlink(path);

    if (rte_vhost_driver_register(path, 0) < 0)
        return fail(error, -EIO, "librte_vhost cannot register '%s'; see the log", path);
    replace_controller(NULL, controller);
    if (rte_vhost_driver_set_features(path, controller->features | controller->tolerated_features) <
            0 ||
        rte_vhost_driver_callback_register(path, &callbacks) < 0 ||
        rte_vhost_driver_start(path) < 0)
        rc = fail(error, -EIO, "librte_vhost cannot listen on '%s'; see the log", path);
    else
        rc = access_apply(&controller->access, path, error);
    if (rc < 0)
        transport_close(controller);
    return rc;
}

void transport_close(struct vhost_controller *controller)
{
    replace_controller(controller, NULL);
    rte_vhost_driver_unregister(controller->path);
    /* That has closed the connections too, with no callback. */
    for (struct vhost_session *session; (session = TAILQ_FIRST(&controller->sessions));)
        close_connection(container_of(session, struct connection, session));
}

void transport_announce(struct vhost_controller *controller)
{
    pthread_mutex_lock(&lock);
    for (unsigned i = 0; i < LIBRARY_DEVICES_MAX; i++)
        if (connections[i] && connections[i]->session.controller == controller)
            connection_announce_config(connections[i]);
    pthread_mutex_unlock(&lock);
}
