/* The files of listening Unix sockets. All of this runs off the reactors. */
#pragma once

#include <sys/types.h>
#include <sys/un.h>

#include "base/error.h"

#define SOCKET_PATH_BYTES sizeof(((struct sockaddr_un *)0)->sun_path) /* with the terminator */
#define NO_GROUP ((gid_t)-1)

/*
 * Returns a listening descriptor. Replaces a socket that a dead process left behind, but refuses
 * a live one, any other file, and a path that is too long. The umask sets the mode.
 */
int socket_listen(const char *path, struct error *error);

/* Opens the socket to `group`, or with NO_GROUP to its owner alone. */
int socket_set_access(const char *path, gid_t group, struct error *error);
