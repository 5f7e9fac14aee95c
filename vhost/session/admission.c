#include "vhost/session/admission.h"

#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/control.h"
#include "base/events.h"
#include "base/fd_deps.h"
#include "base/log.h"
#include "vhost/transport/transport.h"

#define LEAVING_NS NS_PER_S

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t left = PTHREAD_COND_INITIALIZER;
static unsigned total, next_id;

static int check(const struct vhost_session *session, struct error *error)
{
    const struct vhost_controller *controller = session->controller;
    /* By default the socket's file alone decides, so that an administrator can change that. */
    bool is_guarded = controller->is_client || !access_is_default(&controller->access);

    if (is_guarded && session->socket >= 0 &&
        !access_admits(&controller->access, session->socket, session->peer))
        return fail(error, -EACCES, "its owner, group and mode do not admit user %u (process %d)",
                    session->peer.uid, session->peer.pid);
    if (controller->session_count == CONTROLLER_SESSIONS_MAX)
        return fail(error, -ENOSPC, "it has its limit of %d", CONTROLLER_SESSIONS_MAX);
    if (total == transport_traits.connections_max)
        return fail(error, -ENOSPC, "the daemon has its limit of %u", total);
    return 0;
}

static void announce(const struct vhost_session *session, const char *type, const char *word)
{
    const char *name = session->controller->name;
    char who[64] = "";

    if (session->peer.uid != NO_USER)
        snprintf(who, sizeof(who), " (uid %u, pid %d)", session->peer.uid, session->peer.pid);
    log_limited(LOG_LEVEL_INFO, "controller '%s': a front end has %s%s", name, word, who);
    events_post(type, "controller", name, "a front end has %s%s", word, who);
}

bool session_admit(struct vhost_session *session)
{
    struct vhost_controller *controller = session->controller;
    struct error error;
    bool admitted = false;

    pthread_mutex_lock(&lock);
    if (!controller->closing && !(admitted = check(session, &error) == 0))
        log_input("controller '%s' refuses a connection: %s", controller->name, error.text);
    if (admitted) {
        session->id = next_id++ & INT_MAX;
        session->version_announced = load_acquire(&controller->config_version);
        TAILQ_INSERT_TAIL(&controller->admitted, session, admitted_link);
        counter_add(&controller->session_count, 1);
        total++;
        if (session->socket >= 0)
            fd_dep_add(&controller->vms, FD_DEP_KEPT, session->socket);
    }
    pthread_mutex_unlock(&lock);
    if (admitted)
        announce(session, "connected", "connected");
    return admitted;
}

/* How many of the sessions before `end` have lost their front ends. */
static unsigned count_gone(const struct vhost_controller *controller,
                           const struct vhost_session *end)
{
    const struct vhost_session *session;
    unsigned count = 0;

    TAILQ_FOREACH (session, &controller->admitted, admitted_link) {
        if (session == end)
            break;
        count += poll(&(struct pollfd){session->socket, POLLRDHUP}, 1, 0) > 0;
    }
    return count;
}

void session_await_departures(const struct vhost_session *session)
{
    pthread_mutex_lock(&lock);
    while (count_gone(session->controller, session))
        pthread_cond_wait(&left, &lock);
    pthread_mutex_unlock(&lock);
}

void session_join(struct vhost_session *session)
{
    struct vhost_controller *controller = session->controller;

    session_await_departures(session);
    pthread_mutex_lock(&controller->lock);
    session_open(session);
    pthread_mutex_unlock(&controller->lock);
}

void session_leave(struct vhost_session *session)
{
    struct vhost_controller *controller = session->controller;

    announce(session, "disconnected", "gone");
    pthread_mutex_lock(&controller->lock);
    session_close(session);
    pthread_mutex_unlock(&controller->lock);

    pthread_mutex_lock(&lock);
    TAILQ_REMOVE(&controller->admitted, session, admitted_link);
    counter_add(&controller->session_count, -1);
    total--;
    fd_dep_remove(&controller->vms, FD_DEP_KEPT, session->socket);
    pthread_cond_broadcast(&left);
    pthread_mutex_unlock(&lock);
}

unsigned admission_list(const struct vhost_controller *controller,
                        struct session_summary sessions[CONTROLLER_SESSIONS_MAX])
{
    const struct vhost_session *session;
    unsigned count = 0;

    pthread_mutex_lock(&lock);
    TAILQ_FOREACH (session, &controller->admitted, admitted_link)
        sessions[count++] = (struct session_summary){session->id,
                                                     session->peer,
                                                     load_relaxed(&session->running_count),
                                                     load_relaxed(&session->set_up),
                                                     load_relaxed(&session->awaits_disk),
                                                     load_relaxed(&session->protocol_features) != 0,
                                                     load_relaxed(&session->version_read) ==
                                                         load_relaxed(&controller->config_version),
                                                     load_relaxed(&session->features)};
    pthread_mutex_unlock(&lock);
    return count;
}

unsigned admission_count_staying(const struct vhost_controller *controller)
{
    struct timespec deadline = timespec_from_ns(clock_ns() + LEAVING_NS);

    CONTROL_UNLOCKED("a VM to leave");
    pthread_mutex_lock(&lock);
    while (controller->session_count && count_gone(controller, NULL) == controller->session_count &&
           pthread_cond_clockwait(&left, &lock, CLOCK_MONOTONIC, &deadline) == 0)
        ;
    unsigned count = controller->session_count;
    pthread_mutex_unlock(&lock);
    return count;
}

void admission_set_access(struct vhost_controller *controller, const struct access *access)
{
    pthread_mutex_lock(&lock);
    controller->access = *access;
    pthread_mutex_unlock(&lock);
}

void admission_wake(const struct vhost_controller *controller)
{
    const struct vhost_session *session;

    pthread_mutex_lock(&lock);
    TAILQ_FOREACH (session, &controller->admitted, admitted_link)
        eventfd_write(session->wake_fd, 1);
    pthread_mutex_unlock(&lock);
}

bool admission_close(struct vhost_controller *controller, bool force)
{
    pthread_mutex_lock(&lock);
    bool closes = force || !controller->session_count;
    if (closes)
        store_relaxed(&controller->closing, true);
    pthread_mutex_unlock(&lock);
    return closes;
}

void admission_hang_up(const struct vhost_controller *controller)
{
    const struct vhost_session *session;

    pthread_mutex_lock(&lock);
    TAILQ_FOREACH (session, &controller->admitted, admitted_link)
        shutdown(session->socket, SHUT_RDWR);
    pthread_mutex_unlock(&lock);
}

void admission_expel(struct vhost_controller *controller)
{
    admission_hang_up(controller);
    pthread_mutex_lock(&lock);
    while (controller->session_count)
        pthread_cond_wait(&left, &lock);
    pthread_mutex_unlock(&lock);
}
