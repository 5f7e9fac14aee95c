#include "vhost/session/access.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/acl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/account.h"

static gid_t default_group = NO_GROUP;

void access_set_default_group(gid_t group)
{
    default_group = group;
}

static int keep(char *to, size_t size, const char *what, const char *text, struct error *error)
{
    if (text && (size_t)snprintf(to, size, "%s", text) >= size)
        return fail(error, -EINVAL, "'%s' may have %zu bytes at most", what, size - 1);
    return 0;
}

static int parse_mode(const char *text, mode_t *bits, struct error *error)
{
    *bits = strtoul(text, NULL, 8);
    if (text[strspn(text, "01234567")] || strlen(text) < 3 || *bits > 0777)
        return fail(error, -EINVAL, "'mode' must be octal, such as \"0660\", not '%s'", text);
    return 0;
}

int access_change(struct access *access, struct access_options options, struct error *error)
{
    if (keep(access->owner, sizeof(access->owner), "owner", options.owner, error) < 0 ||
        keep(access->group, sizeof(access->group), "group", options.group, error) < 0 ||
        keep(access->mode, sizeof(access->mode), "mode", options.mode, error) < 0)
        return error->code;

    access->uid = geteuid();
    access->gid = default_group;
    /* Whoever names an owner means to keep the rest of the default group out. */
    access->bits =
        access->group[0] || (!access->owner[0] && default_group != NO_GROUP) ? 0660 : 0600;
    if ((access->owner[0] && account_find_user(access->owner, &access->uid, error) < 0) ||
        (access->group[0] && account_find_group(access->group, &access->gid, error) < 0) ||
        (access->mode[0] && parse_mode(access->mode, &access->bits, error) < 0))
        return error->code;
    return 0;
}

bool access_is_default(const struct access *access)
{
    return !access->owner[0] && !access->group[0] && !access->mode[0];
}

static const char *rights(mode_t bits)
{
    return bits & 02 ? "rw-" : "---";
}

/* With `names`, the file stays the daemon's, and the list has entries for the owner and group. */
static int set_list(const struct access *access, const char *path, bool names)
{
    char text[128] = "u::rw-,g::---,o::---";

    if (names)
        snprintf(text, sizeof(text), "u::rw-,u:%u:%s,g::---,g:%u:%s,m::rw-,o::%s", access->uid,
                 rights(access->bits >> 6), access->gid == NO_GROUP ? getegid() : access->gid,
                 rights(access->bits >> 3), rights(access->bits));

    acl_t list = acl_from_text(text);
    int rc = list && acl_set_file(path, ACL_TYPE_ACCESS, list) == 0 ? 0 : last_errno();
    acl_free(list);
    return rc;
}

int access_apply(const struct access *access, const char *path, struct error *error)
{
    int rc;

    if (lchown(path, access->uid, access->gid == NO_GROUP ? getegid() : access->gid) < 0) {
        if (access_is_default(access))
            return socket_set_access(path, access->gid, error); /* which names the cause */
        rc = errno == EPERM ? set_list(access, path, true) : last_errno();
    } else {
        set_list(access, path, false); /* a file system that has no lists has none to clear */
        rc = fchmodat(AT_FDCWD, path, access->bits, AT_SYMLINK_NOFOLLOW) < 0 ? last_errno() : 0;
    }
    return rc < 0 ? fail(error, rc, "cannot give socket '%s' its owner, group and mode", path) : 0;
}

static bool has_group(int socket, gid_t group)
{
    socklen_t bytes = 0;
    bool found = false;

    getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, NULL, &bytes);

    gid_t *groups = must_alloc(bytes + 1);
    if (getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, groups, &bytes) == 0)
        for (size_t i = 0; i < bytes / sizeof(*groups); i++)
            found |= groups[i] == group;
    free(groups);
    return found;
}

bool access_admits(const struct access *access, int socket, struct ucred peer)
{
    gid_t group = access->gid == NO_GROUP ? getegid() : access->gid;

    if (peer.uid == 0 || peer.uid == geteuid())
        return true;
    if (peer.uid == access->uid)
        return access->bits & S_IWUSR;
    return access->bits & (peer.gid == group || has_group(socket, group) ? S_IWGRP : S_IWOTH);
}
