#include "base/socket.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

/* A killed daemon's sockets are closed a moment after its death, by another process. */
#define DEAD_LISTENER_TIMEOUT_MS 5000
#define LISTENER_TIMEOUT_MS 250

static int connect_to(const struct sockaddr_un *address, bool await_hang_up)
{
    int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    int rc = probe < 0 || connect(probe, (const struct sockaddr *)address, sizeof(*address)) < 0
                 ? last_errno()
                 : 0;
    struct ucred listener;

    if (rc == 0 && await_hang_up &&
        getsockopt(probe, SOL_SOCKET, SO_PEERCRED, &listener, &(socklen_t){sizeof(listener)}) ==
            0) {
        bool is_dead = listener.pid > 0 && kill(listener.pid, 0) < 0 && errno == ESRCH;

        poll(&(struct pollfd){probe, POLLRDHUP}, 1,
             is_dead ? DEAD_LISTENER_TIMEOUT_MS : LISTENER_TIMEOUT_MS);
    }
    close_fd(&probe);
    return rc;
}

static int remove_stale(const struct sockaddr_un *address, struct error *error)
{
    const char *path = address->sun_path;
    struct stat status;

    if (lstat(path, &status) < 0)
        return 0; /* bind() will name any real trouble */
    if (!S_ISSOCK(status.st_mode))
        return fail(error, -EEXIST, "'%s' is there and is not a socket; move it away", path);

    int rc = connect_to(address, true) ?: connect_to(address, false);
    if (rc == 0 || rc == -EAGAIN)
        return fail(error, -EEXIST, "socket '%s' is in use: another process is listening on it",
                    path);
    if (rc != -ECONNREFUSED)
        return fail(error, rc, "cannot tell whether socket '%s' is in use", path);
    if (unlink(path) < 0)
        return fail(error, last_errno(), "cannot remove the stale socket '%s'", path);
    return 0;
}

int socket_listen(const char *path, struct error *error)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = strlen(path);

    if (length == 0)
        return fail(error, -EINVAL, "a socket path cannot be empty");
    if (length >= SOCKET_PATH_BYTES)
        return fail(error, -EINVAL,
                    "socket path '%.300s' is too long: it has %zu bytes, and the limit is %zu",
                    path, length, SOCKET_PATH_BYTES - 1);
    memcpy(address.sun_path, path, length);
    int rc = remove_stale(&address, error);
    if (rc < 0)
        return rc;

    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof(address)) < 0 ||
        listen(fd, SOMAXCONN) < 0) {
        rc = fail(error, last_errno(), "cannot create socket '%s'", path);
        close_fd(&fd);
        return rc;
    }
    return fd;
}

int socket_set_access(const char *path, gid_t group, struct error *error)
{
    if (group != NO_GROUP && lchown(path, -1, group) < 0)
        return fail(error, last_errno(),
                    "cannot give socket '%s' to group %d; the daemon's user must be a member", path,
                    (int)group);
    if (fchmodat(AT_FDCWD, path, group == NO_GROUP ? 0600 : 0660, AT_SYMLINK_NOFOLLOW) < 0)
        return fail(error, last_errno(), "cannot set the mode of socket '%s'", path);
    return 0;
}
