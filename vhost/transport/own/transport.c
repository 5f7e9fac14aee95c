/* Ringway's own transport: the sockets that controllers listen on, or connect to. */
#include "vhost/transport/transport.h"

#include <fcntl.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "vhost/session/admission.h"
#include "vhost/transport/own/workers.h"

#define ENDPOINTS_MAX 4096
#define WAKE ENDPOINTS_MAX /* in an event, in place of an endpoint's index */
/* How often a client tries to connect, and a listener that could not accept tries again. */
#define RETRY_NS (250 * NS_PER_MS)

const struct transport_traits transport_traits = {
    .name = "own",
    .controllers_max = ENDPOINTS_MAX,
    .connections_max = 4096,
    .queues_max = VHOST_QUEUES_MAX,
    .features = BIT(VIRTIO_F_ACCESS_PLATFORM),
    .protocol_features = PROTOCOL_MEM_SLOTS | PROTOCOL_RESET_DEVICE | PROTOCOL_STATUS,
};

/* Guards the rest. An event may be about a slot's earlier use, which costs a call in vain. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct endpoint {
    struct vhost_controller *controller; /* NULL: the slot is free */
    int listener;                        /* -1 for a client */
    bool is_resting;                     /* after a failure to accept */
} endpoints[ENDPOINTS_MAX];
static bool needs_retries, is_stopping;

static int events = -1, wake_fd = -1;
static pthread_t thread;

static int watch(int operation, const struct endpoint *endpoint)
{
    struct epoll_event event = {endpoint->is_resting ? 0 : EPOLLIN, {.u32 = endpoint - endpoints}};

    return epoll_ctl(events, operation, endpoint->listener, &event);
}

static void accept_one(struct endpoint *endpoint)
{
    int socket = accept4(endpoint->listener, NULL, NULL, SOCK_CLOEXEC);

    if (socket >= 0) {
        workers_adopt(endpoint->controller, socket);
    } else if (errno != EAGAIN && errno != ECONNABORTED) {
        log_input("controller '%s' leaves a front end waiting: %s", endpoint->controller->name,
                  strerror(errno));
        endpoint->is_resting = needs_retries = true;
        watch(EPOLL_CTL_MOD, endpoint);
    }
}

static void connect_one(struct vhost_controller *controller)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

    memcpy(address.sun_path, controller->path, sizeof(address.sun_path));
    if (fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof(address)) == 0) {
        workers_adopt(controller, fd);
        return;
    }
    if (errno != ENOENT && errno != ECONNREFUSED && errno != EAGAIN)
        log_input("controller '%s' cannot connect to '%s': %s", controller->name, controller->path,
                  strerror(errno));
    close_fd(&fd);
}

static void retry_all(void)
{
    needs_retries = false;
    for (struct endpoint *each = endpoints; each < endpoints + ENDPOINTS_MAX; each++) {
        if (each->controller && each->controller->is_client) {
            needs_retries = true;
            if (!load_relaxed(&each->controller->session_count))
                connect_one(each->controller);
        } else if (each->is_resting) {
            each->is_resting = false;
            watch(EPOLL_CTL_MOD, each);
        }
    }
}

static void *listener_main(void *unused)
{
    uint64_t next_retry_ns = 0;

    pthread_mutex_lock(&lock);
    while (!is_stopping) {
        int timeout_ms = needs_retries ? (int)(RETRY_NS / NS_PER_MS) : -1;
        struct epoll_event event = {0};

        pthread_mutex_unlock(&lock);
        bool has_event = epoll_wait(events, &event, 1, timeout_ms) == 1;
        pthread_mutex_lock(&lock);

        if (has_event && event.data.u32 == WAKE) {
            eventfd_read(wake_fd, &(eventfd_t){0});
            next_retry_ns = 0;
        } else if (has_event && endpoints[event.data.u32].controller &&
                   endpoints[event.data.u32].listener >= 0) {
            accept_one(&endpoints[event.data.u32]);
        }
        if (needs_retries && clock_ns() >= next_retry_ns) {
            next_retry_ns = clock_ns() + RETRY_NS;
            retry_all();
        }
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

int transport_start(struct error *error)
{
    int rc = workers_start(error);

    if (rc < 0)
        return rc;
    if ((events = epoll_create1(EPOLL_CLOEXEC)) < 0 || (wake_fd = eventfd(0, EFD_CLOEXEC)) < 0 ||
        epoll_ctl(events, EPOLL_CTL_ADD, wake_fd, &(struct epoll_event){EPOLLIN, {.u32 = WAKE}}) <
            0)
        rc = last_errno();
    else
        rc = -pthread_create(&thread, NULL, listener_main, NULL);
    if (rc < 0) {
        workers_stop();
        return fail(error, rc, "cannot start the thread for vhost-user sockets");
    }
    pthread_setname_np(thread, "listener");
    return 0;
}

void transport_stop(void)
{
    pthread_mutex_lock(&lock);
    is_stopping = true;
    pthread_mutex_unlock(&lock);
    eventfd_write(wake_fd, 1);
    pthread_join(thread, NULL);
    close_fd(&wake_fd);
    close_fd(&events);
    workers_stop();
}

static void remove_socket(const struct vhost_controller *controller, int listener)
{
    if (listener >= 0)
        unlink(controller->path);
    close_fd(&listener);
}

int transport_open(struct vhost_controller *controller, struct error *error)
{
    struct endpoint *endpoint = endpoints;
    int listener = -1, rc = 0;

    if (!controller->is_client) {
        if ((listener = socket_listen(controller->path, error)) < 0)
            return listener;
        fcntl(listener, F_SETFL, O_NONBLOCK);
        rc = access_apply(&controller->access, controller->path, error);
    }

    pthread_mutex_lock(&lock);
    while (endpoint->controller)
        ASSERT(++endpoint < endpoints + ENDPOINTS_MAX);
    endpoint->listener = listener;
    if (rc == 0 && listener >= 0 && watch(EPOLL_CTL_ADD, endpoint) < 0)
        rc = fail(error, last_errno(), "cannot watch socket '%s'", controller->path);
    if (rc == 0) {
        endpoint->controller = controller;
        controller->endpoint = endpoint;
        needs_retries |= controller->is_client;
    }
    pthread_mutex_unlock(&lock);

    if (rc < 0)
        remove_socket(controller, listener);
    else if (controller->is_client)
        eventfd_write(wake_fd, 1);
    return rc;
}

void transport_close(struct vhost_controller *controller)
{
    struct endpoint *endpoint = controller->endpoint;

    pthread_mutex_lock(&lock);
    int listener = endpoint->listener;
    epoll_ctl(events, EPOLL_CTL_DEL, listener, NULL);
    *endpoint = (struct endpoint){0};
    pthread_mutex_unlock(&lock);

    remove_socket(controller, listener);
    admission_expel(controller);
}

void transport_announce(struct vhost_controller *controller)
{
    admission_wake(controller);
}
