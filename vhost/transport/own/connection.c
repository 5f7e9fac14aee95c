#include "vhost/transport/own/connection.h"

#include <poll.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "base/log.h"
#include "vhost/session/admission.h"
#include "vhost/session/iommu.h"
#include "vhost/session/message.h"
#include "vhost/transport/own/wire.h"

#define IOTLB_PAYLOAD_BYTES 32

static bool watch(const struct connection *connection, int fd)
{
    return epoll_ctl(connection->events, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN}) == 0;
}

static void free_connection(struct connection *connection)
{
    close_fd(&connection->events);
    close_fd(&connection->channel);
    close_fd(&connection->session.wake_fd);
    close_fd(&connection->session.socket);
    staggered_free(connection, sizeof(*connection));
}

struct connection *connection_create(struct vhost_controller *controller, int socket)
{
    struct connection *connection = staggered_alloc(sizeof(*connection));

    if (!connection) {
        log_input("controller '%s' refuses a connection: no memory is left", controller->name);
        close_fd(&socket);
        return NULL;
    }

    struct vhost_session *session = &connection->session;
    session->controller = controller;
    session->socket = socket;
    connection->channel = -1;
    connection->events = epoll_create1(EPOLL_CLOEXEC);
    session->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (connection->events < 0 || session->wake_fd < 0 || !watch(connection, socket) ||
        !watch(connection, session->wake_fd) ||
        getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &session->peer,
                   &(socklen_t){sizeof(session->peer)}) < 0)
        log_input("controller '%s' refuses a connection: %s", controller->name, strerror(errno));
    else if (session_admit(session))
        return connection;
    free_connection(connection);
    return NULL;
}

void connection_destroy(struct connection *connection)
{
    session_leave(&connection->session);
    free_connection(connection);
}

static void end_question(struct connection *connection)
{
    struct vhost_session *session = &connection->session;

    if (!connection->awaits_answer)
        return;
    connection->awaits_answer = false;
    epoll_ctl(connection->events, EPOLL_CTL_DEL, connection->channel, NULL);
    pthread_mutex_lock(&session->controller->lock);
    iommu_answered(session);
    pthread_mutex_unlock(&session->controller->lock);
}

static void replace_channel(struct connection *connection, int fd)
{
    end_question(connection);
    close_fd(&connection->channel);
    connection->channel = fd;
}

/* The answer's status says nothing that the translations before it have not. */
static void take_answer(struct connection *connection)
{
    struct envelope answer;
    struct error error;
    int rc = wire_receive(connection->channel, &answer, &error);

    envelope_close_fds(&answer);
    if (rc < 0)
        replace_channel(connection, -1);
    else if (rc > 0)
        end_question(connection);
}

/* There is no deadline: only this VM waits, and QEMU answers from its main loop, when it can. */
static void ask_iommu(struct connection *connection)
{
    struct vhost_session *session = &connection->session;
    struct iotlb_miss miss;
    struct error error;

    pthread_mutex_lock(&session->controller->lock);
    connection->awaits_answer = iommu_next_miss(session, &miss);
    pthread_mutex_unlock(&session->controller->lock);
    if (!connection->awaits_answer)
        return;

    struct envelope question = {{BACKEND_IOTLB, MSG_FLAG_VERSION | MSG_FLAG_NEED_REPLY,
                                 IOTLB_PAYLOAD_BYTES,
                                 .iotlb = {.address = miss.address,
                                           .permissions = miss.writable ? IOTLB_WRITE : IOTLB_READ,
                                           .type = IOTLB_MISS}}};
    if (wire_send(connection->channel, &question, WIRE_DEADLINE_NS, &error) < 0 ||
        !watch(connection, connection->channel)) {
        replace_channel(connection, -1);
        eventfd_write(session->wake_fd, 1); /* for the next miss */
    }
}

static void send_requests(struct connection *connection)
{
    struct envelope notice = {{BACKEND_CONFIG_CHANGE, MSG_FLAG_VERSION}};
    struct error error;

    /* A channel that is full has notices enough. */
    if (connection->channel >= 0 && message_owes_config_notice(&connection->session))
        wire_send(connection->channel, &notice, 0, &error);
    if (!connection->awaits_answer && session_has_iommu(&connection->session))
        ask_iommu(connection);
}

static int handle(struct connection *connection, struct envelope *envelope, struct error *error)
{
    struct vhost_session *session = &connection->session;
    struct vhost_message *message = &envelope->message;
    int rc = message_check(session, message, error) ?: message_apply(session, envelope, error);

    if (rc == 0 && message->type == MSG_SET_BACKEND_REQ_FD)
        replace_channel(connection, envelope_take_fd(envelope));
    if (rc <= 0)
        envelope_close_fds(envelope);
    if (rc < 0) {
        message_log_refusal(session, message->type, error->text);
        /* A front end that cannot be told must not go on as if all were well. */
        if (message_has_reply(session, message) || !(message->flags & MSG_FLAG_NEED_REPLY))
            return -EPIPE;
    }
    if (rc <= 0) {
        if (!(message->flags & MSG_FLAG_NEED_REPLY))
            return 0;
        message->u64 = rc < 0;
        message->size = sizeof(message->u64);
    }
    message->flags = MSG_FLAG_VERSION | MSG_FLAG_REPLY;
    rc = wire_send(session->socket, envelope, WIRE_DEADLINE_NS, error);
    envelope_close_fds(envelope);
    return rc;
}

bool connection_serve(struct connection *connection)
{
    struct vhost_session *session = &connection->session;
    struct envelope envelope;
    struct error error;

    if (!connection->has_joined)
        session_join(session);
    connection->has_joined = true;
    eventfd_read(session->wake_fd, &(eventfd_t){0});

    /* An answer counts only after the translations that were sent before it. */
    bool is_answered =
        connection->awaits_answer && poll(&(struct pollfd){connection->channel, POLLIN}, 1, 0) > 0;
    int rc = wire_receive(session->socket, &envelope, &error);
    if (rc > 0)
        rc = handle(connection, &envelope, &error);
    else if (rc == 0 && is_answered)
        take_answer(connection);

    if (rc == 0)
        send_requests(connection);
    else if (rc != -EPIPE)
        log_input("controller '%s' drops a front end: %s", session->controller->name, error.text);
    return rc == 0;
}
