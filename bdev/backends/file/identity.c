#include "bdev/backends/file/identity.h"

#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "bdev/backends/file/fabrics.h"
#include "bdev/backends/file/sysfs.h"

/* The WWID that Linux makes up for a namespace with no id, or with one that another drive has. */
#define MADE_UP_WWID "nvme."
#define VPD_HEADER_BYTES 4

/* An identity is these three in a row. Saved state holds it, so their forms must never change. */
struct parts {
    char id[400];
    char unit[320]; /* tells apart drives that share an id: " serial S1 nsid 1" */
    char place[48]; /* " from sector 2048" */
    bool is_namespace;
};

/* Drives pad with spaces, and may report any bytes. Returns whether anything is left. */
static bool tidy(char *value)
{
    size_t length = 0;

    for (const char *c = value + strspn(value, " "); *c; c++)
        value[length++] = *c < ' ' || *c > '~' ? '?' : *c;
    while (length && value[length - 1] == ' ')
        length--;
    value[length] = '\0';
    return length;
}

static bool read_own(const char *folder, const char *name, char *value, size_t size)
{
    char path[PATH_MAX];

    return snprintf(path, sizeof(path), "%s/%s", folder, name) < (int)sizeof(path) &&
           read_line(path, value, size) == 0 && tidy(value);
}

static bool read_of_disk(const char *folder, const char *name, char *value, size_t size)
{
    char path[PATH_MAX];

    return read_line(disk_attribute(folder, name, path), value, size) == 0 && tidy(value);
}

static bool read_scsi_serial(const char *folder, char *serial, size_t size)
{
    char path[PATH_MAX];
    FILE *page = fopen(disk_attribute(folder, "device/vpd_pg80", path), "re");
    size_t length = 0;

    if (!page)
        return false;
    if (fread(serial, 1, VPD_HEADER_BYTES, page) == VPD_HEADER_BYTES)
        length = fread(serial, 1, size - 1, page);
    fclose(page);
    serial[length] = '\0';
    return tidy(serial);
}

/* A target on a fabric is known by its NQN. Linux's makes up a new serial whenever it is set up. */
static void read_unit(const char *folder, struct parts *parts)
{
    bool on_fabric = fabrics_state_of(folder) != FABRICS_NONE;
    char name[256], nsid[16];

    parts->is_namespace =
        read_of_disk(folder, "nsid", nsid, sizeof(nsid)) &&
        read_of_disk(folder, on_fabric ? "device/subsysnqn" : "device/serial", name, sizeof(name));
    if (parts->is_namespace)
        snprintf(parts->unit, sizeof(parts->unit), " %s %s nsid %s", on_fabric ? "nqn" : "serial",
                 name, nsid);
    else if (read_scsi_serial(folder, name, sizeof(name)))
        snprintf(parts->unit, sizeof(parts->unit), " serial %s", name);
}

static bool read_parts(const char *folder, struct parts *parts)
{
    static const char *const sources[] = {"wwid",   "device/wwid",   "dm/uuid",          "md/uuid",
                                          "serial", "device/serial", "loop/backing_file"};
    char start[32];

    *parts = (struct parts){0};
    if (read_own(folder, "partition", start, sizeof(start)) &&
        read_own(folder, "start", start, sizeof(start)))
        snprintf(parts->place, sizeof(parts->place), " from sector %s", start);
    for (size_t i = 0; i < ARRAY_SIZE(sources); i++)
        if (read_of_disk(folder, sources[i], parts->id, sizeof(parts->id))) {
            read_unit(folder, parts);
            return true;
        }
    return false;
}

bool identity_of_folder(const char *folder, char identity[IDENTITY_BYTES])
{
    struct parts parts;
    bool found = read_parts(folder, &parts);

    if (found)
        snprintf(identity, IDENTITY_BYTES, "%s%s%s", parts.id, parts.unit, parts.place);
    return found;
}

static bool is_made_up(const char *wwid)
{
    return strncmp(wwid, MADE_UP_WWID, strlen(MADE_UP_WWID)) == 0;
}

bool identity_matches(const char *folder, const char *identity)
{
    char text[IDENTITY_BYTES];
    struct parts parts;

    if (!read_parts(folder, &parts))
        return false;
    /* Release 0.1.0 saved no unit. */
    snprintf(text, sizeof(text), "%s%s", parts.id, parts.place);
    if (strcmp(identity, text) == 0)
        return true;

    size_t length = strlen(identity);
    size_t rest = snprintf(text, sizeof(text), "%s%s", parts.unit, parts.place);
    if (length <= rest || strcmp(identity + length - rest, text) != 0)
        return false;
    /* Of two drives that share an id, the first to be probed has it, and that changes by boot. */
    if (parts.is_namespace && is_made_up(identity) != is_made_up(parts.id))
        return true;
    return length - rest == strlen(parts.id) && memcmp(identity, parts.id, length - rest) == 0;
}

int identity_find(const char *identity, char path[DEVICE_PATH_BYTES], struct error *error)
{
    char number[32];
    unsigned found = 0;
    glob_t folders;

    if (glob("/sys/class/block/*", 0, NULL, &folders) == 0) {
        for (size_t i = 0; i < folders.gl_pathc; i++) {
            const char *folder = folders.gl_pathv[i];

            /* The paths of a multipath NVMe namespace are listed too, but have no device. */
            if (read_own(folder, "dev", number, sizeof(number)) &&
                identity_matches(folder, identity) && !found++)
                snprintf(path, DEVICE_PATH_BYTES, "/dev%s", strrchr(folder, '/'));
        }
        globfree(&folders);
    }
    if (found == 1)
        return 0;
    return fail(error, -ENODEV, "%s drive has the identity '%.300s'",
                found ? "more than one" : "no", identity);
}
