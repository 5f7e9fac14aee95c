#include "target/luks/key_file.h"

#include <acl/libacl.h>
#include <ctype.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PASSPHRASE_BYTES_MAX (64 * KIB)
#define RANDOM_BYTES 32

int key_file_parse(const char *given, char key_file[LUKS_KEY_FILE_BYTES], struct error *error)
{
    bool is_valid = given[0] && given[0] != '.' && strlen(given) < LUKS_KEY_FILE_BYTES &&
                    (given[0] == '/' || !strchr(given, '/'));

    for (const char *c = given; *c; c++)
        is_valid &= !iscntrl((unsigned char)*c);
    if (!is_valid)
        return fail(error, -EINVAL,
                    "'key_file' is an absolute path, or the name of a systemd credential, of up to "
                    "%d bytes",
                    LUKS_KEY_FILE_BYTES - 1);
    memset(key_file, 0, LUKS_KEY_FILE_BYTES);
    memcpy(key_file, given, strlen(given) + 1);
    return 0;
}

static int locate(const char *key_file, const char *title, char path[PATH_MAX], struct error *error)
{
    const char *credentials = getenv("CREDENTIALS_DIRECTORY");

    if (key_file[0] == '/')
        snprintf(path, PATH_MAX, "%s", key_file);
    else if (credentials)
        snprintf(path, PATH_MAX, "%s/%s", credentials, key_file);
    else
        return fail_for(error, -ENOKEY, "key_missing", "bdev", title,
                        "the key of '%s' is the credential '%s', and systemd has given the daemon "
                        "none; add it to the service and restart that, or give an absolute path",
                        title, key_file);
    return 0;
}

static int refuse_unreadable(const char *key_file, const char *title, struct error *error)
{
    return fail_for(error, -ENOKEY, "key_missing", "bdev", title,
                    "the daemon cannot read the %s '%s', which has the key of '%s': %s%s",
                    key_file[0] == '/' ? "file" : "credential", key_file, title, strerror(errno),
                    key_file[0] == '/' ? "" : "; systemd loads credentials as the service starts");
}

int key_file_stat(const char *key_file, const char *title, struct stat *status, struct error *error)
{
    char path[PATH_MAX];

    return locate(key_file, title, path, error)
               ?: stat(path, status) < 0 ? refuse_unreadable(key_file, title, error)
                                         : 0;
}

static bool is_trusted(uid_t user)
{
    return user == 0 || user == geteuid();
}

static bool lets_others_in(acl_entry_t entry)
{
    acl_permset_t permissions;
    acl_tag_t tag;

    if (acl_get_tag_type(entry, &tag) < 0 || acl_get_permset(entry, &permissions) < 0)
        return true;
    if (tag == ACL_USER_OBJ || tag == ACL_MASK ||
        (!acl_get_perm(permissions, ACL_READ) && !acl_get_perm(permissions, ACL_WRITE)))
        return false;

    uid_t *user = tag == ACL_USER ? acl_get_qualifier(entry) : NULL;
    bool is_other = !user || !is_trusted(*user);
    if (user)
        acl_free(user);
    return is_other;
}

/* systemd gives the service a credential through an ACL, whose mask shows as the group's bits. */
static bool is_exposed(int fd, const struct stat *status)
{
    if (!is_trusted(status->st_uid) || status->st_mode & (S_IROTH | S_IWOTH))
        return true;
    if (!(status->st_mode & (S_IRGRP | S_IWGRP)))
        return false;

    acl_t acl = acl_get_fd(fd);
    acl_entry_t entry;
    bool exposed = !acl;

    for (int which = ACL_FIRST_ENTRY; !exposed && acl_get_entry(acl, which, &entry) == 1;
         which = ACL_NEXT_ENTRY)
        exposed = lets_others_in(entry);
    if (acl)
        acl_free(acl);
    return exposed;
}

static int read_open_file(int fd, const char *key_file, const char *title,
                          struct passphrase *passphrase, struct error *error)
{
    struct stat status;

    if (fd < 0 || fstat(fd, &status) < 0)
        return refuse_unreadable(key_file, title, error);
    if (!S_ISREG(status.st_mode) || !status.st_size ||
        (uint64_t)status.st_size > PASSPHRASE_BYTES_MAX)
        return fail_for(error, -ENOKEY, "key_missing", "bdev", title,
                        "the key file '%s' of '%s' must be a regular file of 1 byte to %llu KiB",
                        key_file, title, PASSPHRASE_BYTES_MAX / KIB);
    if (is_exposed(fd, &status))
        return fail_for(error, -EACCES, "key_exposed", "bdev", title,
                        "others can read or change the key file '%s' of '%s' (owner %u, mode "
                        "%04o); give it to the daemon's user, with mode 0400",
                        key_file, title, status.st_uid, status.st_mode & ALLPERMS);
    passphrase->length = status.st_size;
    passphrase->bytes = luks_secret_alloc(passphrase->length + 2);
    errno = EAGAIN; /* if it has shrunk meanwhile */
    if (read(fd, passphrase->bytes, passphrase->length) != status.st_size)
        return refuse_unreadable(key_file, title, error);
    /* A crash can leave such a file, and the service's default credential is one. */
    if (is_all_zeros(passphrase->bytes, passphrase->length))
        return fail_for(error, -ENOKEY, "key_missing", "bdev", title,
                        "the key file '%s' of '%s' has only zeros, and no key", key_file, title);
    return 0;
}

int key_file_read(const char *key_file, const char *title, struct passphrase *passphrase,
                  struct error *error)
{
    char path[PATH_MAX];
    int rc = locate(key_file, title, path, error);

    if (rc < 0)
        return rc;

    int fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    rc = read_open_file(fd, key_file, title, passphrase, error);
    close_fd(&fd);
    return rc;
}

bool passphrase_is_random(const struct passphrase *passphrase)
{
    size_t digits = 0, distinct = 0;
    bool seen[UCHAR_MAX + 1] = {0}, is_binary = false;

    for (size_t i = 0; i < passphrase->length; i++) {
        unsigned char byte = passphrase->bytes[i];

        digits += !!isxdigit(byte);
        distinct += !seen[byte];
        seen[byte] = true;
        is_binary |= iscntrl(byte) && !isspace(byte);
    }
    /* Text in UTF-16 has control characters too, but few different bytes. */
    if (is_binary)
        return passphrase->length >= RANDOM_BYTES &&
               distinct >= MIN(passphrase->length * 3 / 4, (size_t)128);
    return digits >= (size_t)2 * RANDOM_BYTES && digits + 2 >= passphrase->length && distinct >= 12;
}
