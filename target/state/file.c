#include "target/state/file.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/crc32c.h"

#define MAGIC "ringway-state "
#define HEADER_BYTES_MAX 64
#define FILE_BYTES_MAX (64 * MIB)

static size_t format_header(char header[HEADER_BYTES_MAX], const char *body, size_t bytes)
{
    return snprintf(header, HEADER_BYTES_MAX, MAGIC "%d %08x\n", STATE_VERSION,
                    crc32c(0, body, bytes));
}

static bool has_shape(json_t *subsystems)
{
    json_t *subsystem, *call;
    size_t i, j;

    json_array_foreach (subsystems, i, subsystem) {
        json_t *calls = json_object_get(subsystem, "config");

        if (!json_is_string(json_object_get(subsystem, "subsystem")) || !json_is_array(calls))
            return false;
        json_array_foreach (calls, j, call)
            if (!json_is_string(json_object_get(call, "method")) ||
                !json_is_object(json_object_get(call, "params")))
                return false;
    }
    return json_is_array(subsystems);
}

int state_file_parse(const char *text, size_t bytes, json_t **subsystems, struct error *error)
{
    const char *end = memchr(text, '\n', MIN(bytes, HEADER_BYTES_MAX));
    char header[HEADER_BYTES_MAX];

    if (!end || (size_t)(end - text) <= strlen(MAGIC) || memcmp(text, MAGIC, strlen(MAGIC)) != 0)
        return fail(error, -EINVAL, "it is damaged: its first line is not Ringway's");

    const char *body = end + 1, *digits = text + strlen(MAGIC);
    size_t body_bytes = bytes - (body - text);
    unsigned long version = *digits >= '1' && *digits <= '9' ? strtoul(digits, NULL, 10) : 0;
    if (version > STATE_VERSION)
        return fail(error, -EINVAL, "it has version %lu, from a newer Ringway; this one reads %d",
                    version, STATE_VERSION);
    size_t header_bytes = format_header(header, body, body_bytes);
    if (header_bytes != (size_t)(body - text) || memcmp(header, text, header_bytes) != 0)
        return fail(error, -EINVAL, "it is damaged: its checksum is wrong");

    json_t *root = json_loadb(body, body_bytes, JSON_REJECT_DUPLICATES, NULL);
    json_t *list = json_object_get(root, "subsystems");
    *subsystems = has_shape(list) ? json_incref(list) : NULL;
    json_decref(root);
    return *subsystems ? 0 : fail(error, -EINVAL, "it is damaged: it is not a configuration");
}

int state_file_read(const char *folder, json_t **subsystems, struct error *error)
{
    char path[PATH_MAX + 16];

    *subsystems = NULL;
    snprintf(path, sizeof(path), "%s/state", folder);
    FILE *file = fopen(path, "re");
    if (!file)
        return errno == ENOENT ? 0 : fail(error, last_errno(), "cannot open '%s'", path);

    char *text = pages_alloc(FILE_BYTES_MAX);
    ASSERT(text);
    size_t bytes = fread(text, 1, FILE_BYTES_MAX, file);
    int rc = ferror(file) ? fail(error, last_errno(), "it cannot be read")
                          : state_file_parse(text, bytes, subsystems, error);
    pages_free(text, FILE_BYTES_MAX);
    fclose(file);
    if (rc < 0)
        error_format(error, rc, "the saved state '%s' is refused, and left as it is: %s", path,
                     error->text);
    return rc;
}

static bool write_durably(int folder_fd, const char *name, const char *body)
{
    int fd = openat(folder_fd, name, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    char header[HEADER_BYTES_MAX];

    format_header(header, body, strlen(body));
    bool written = fd >= 0 && dprintf(fd, "%s%s", header, body) >= 0 && fsync(fd) == 0;
    int cause = errno;
    close_fd(&fd);
    errno = cause;
    return written;
}

int state_file_write(const char *folder, json_t *subsystems, struct error *error)
{
    json_t *root = json_pack("{sO}", "subsystems", subsystems);
    char *body = json_dumps(root, JSON_INDENT(1));
    int folder_fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC), rc = 0;

    if (!body || strlen(body) >= FILE_BYTES_MAX - HEADER_BYTES_MAX)
        rc = fail(error, -EFBIG, "the state is larger than the limit of 64 MiB");
    else if (folder_fd < 0 || !write_durably(folder_fd, "state.new", body) ||
             renameat(folder_fd, "state.new", folder_fd, "state") < 0 || fsync(folder_fd) < 0)
        rc = fail(error, last_errno(), "cannot write the state in '%s'", folder);
    close_fd(&folder_fd);
    free(body);
    json_decref(root);
    return rc;
}
