#include "bdev/file/identity.h"

#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/sysmacros.h>

static bool read_attribute(const char *folder, const char *name, char *value, size_t size)
{
    char path[PATH_MAX];

    if (snprintf(path, sizeof(path), "%s/%s", folder, name) >= (int)sizeof(path) ||
        read_line(path, value, size) < 0)
        return false;

    /* Drives pad with spaces, and may report any bytes. */
    size_t length = 0;
    for (const char *c = value + strspn(value, " "); *c; c++)
        value[length++] = *c < ' ' || *c > '~' ? '?' : *c;
    while (length && value[length - 1] == ' ')
        length--;
    value[length] = '\0';
    return length;
}

/* Saved state holds these texts, so their form must never change. */
bool identity_of_folder(const char *folder, char identity[IDENTITY_BYTES])
{
    static const char *const sources[] = {"wwid",   "device/wwid",   "dm/uuid",          "md/uuid",
                                          "serial", "device/serial", "loop/backing_file"};
    char name[64], value[400], start[32];
    bool partition = read_attribute(folder, "partition", start, sizeof(start)) &&
                     read_attribute(folder, "start", start, sizeof(start));

    for (size_t i = 0; i < ARRAY_SIZE(sources); i++) {
        snprintf(name, sizeof(name), "%s%s", partition ? "../" : "", sources[i]);
        if (read_attribute(folder, name, value, sizeof(value))) {
            snprintf(identity, IDENTITY_BYTES, "%s%s%s", value, partition ? " from sector " : "",
                     partition ? start : "");
            return true;
        }
    }
    return false;
}

bool identity_of_device(dev_t device, char identity[IDENTITY_BYTES])
{
    char folder[48];

    snprintf(folder, sizeof(folder), "/sys/dev/block/%u:%u", major(device), minor(device));
    return identity_of_folder(folder, identity);
}

int identity_find(const char *identity, char path[DEVICE_PATH_BYTES], struct error *error)
{
    char other[IDENTITY_BYTES], number[32];
    unsigned found = 0;
    glob_t folders;

    if (glob("/sys/class/block/*", 0, NULL, &folders) == 0) {
        for (size_t i = 0; i < folders.gl_pathc; i++) {
            const char *folder = folders.gl_pathv[i];

            /* The paths of a multipath NVMe namespace are listed too, but have no device. */
            if (read_attribute(folder, "dev", number, sizeof(number)) &&
                identity_of_folder(folder, other) && strcmp(other, identity) == 0 && !found++)
                snprintf(path, DEVICE_PATH_BYTES, "/dev%s", strrchr(folder, '/'));
        }
        globfree(&folders);
    }
    if (found == 1)
        return 0;
    return fail(error, -ENODEV, "%s drive has the identity '%.300s'",
                found ? "more than one" : "no", identity);
}
