/*
 * Who may use a controller: the owner, group and mode of its socket. All of this runs off the
 * reactors.
 */
#pragma once

#include <sys/socket.h>

#include "base/name.h"
#include "base/socket.h"

#define NO_USER ((uid_t)-1)

/* Names or numbers, and an octal mode. NULL leaves one as it is, and "" restores its default. */
struct access_options {
    const char *owner, *group, *mode;
};

/* It starts as all zeros. */
struct access {
    char owner[NAME_BYTES], group[NAME_BYTES], mode[8]; /* as given; empty for the default */
    uid_t uid;
    gid_t gid; /* may be NO_GROUP */
    mode_t bits;
};

void access_set_default_group(gid_t group);
/* Looks the names up. On failure, `access` is of no use. */
int access_change(struct access *access, struct access_options options, struct error *error);
bool access_is_default(const struct access *access);

/* Makes a socket's file say the same. A daemon that may not give files away uses an ACL. */
int access_apply(const struct access *access, const char *path, struct error *error);
/*
 * Returns whether the mode lets the peer of `socket` write. Root and the daemon's user always may.
 */
bool access_admits(const struct access *access, int socket, struct ucred peer);
