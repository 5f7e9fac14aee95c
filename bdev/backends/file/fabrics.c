#include "bdev/backends/file/fabrics.h"

#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bdev/backends/file/sysfs.h"

static bool attribute_is(const char *controller, const char *name, const char *value)
{
    char path[PATH_MAX], line[32];

    snprintf(path, sizeof(path), "%s%s", controller, name);
    return read_line(path, line, sizeof(line)) == 0 && strcmp(line, value) == 0;
}

enum fabrics_state fabrics_state_of(const char *folder)
{
    enum fabrics_state state = FABRICS_NONE;
    char pattern[PATH_MAX];
    glob_t found;

    /*
     * A namespace's device is its controller, or with multipath its subsystem, which links to each
     * controller. Only those of a fabric have the last attribute. A partition is one level down.
     */
    snprintf(pattern, sizeof(pattern), "%s/{,../}device/{,nvme*/}reconnect_delay", folder);
    if (glob(pattern, GLOB_BRACE, NULL, &found) != 0)
        return state;
    for (size_t i = 0; i < found.gl_pathc && state != FABRICS_LIVE; i++) {
        strrchr(found.gl_pathv[i], '/')[1] = '\0';
        state = attribute_is(found.gl_pathv[i], "state", "live") ? FABRICS_LIVE : FABRICS_DOWN;
    }
    globfree(&found);
    return state;
}

static bool has_network_driver(const char *folder)
{
    /* Not nbd, whose server is as likely to be a qemu-nbd with a local image. */
    static const char *const names[] = {"rbd", "rnbd", "etherd!"};
    char path[PATH_MAX], disk[PATH_MAX];

    if (!realpath(disk_attribute(folder, ".", path), disk))
        return false;
    for (size_t i = 0; i < ARRAY_SIZE(names); i++)
        if (strncmp(strrchr(disk, '/') + 1, names[i], strlen(names[i])) == 0)
            return true;
    return false;
}

/* Above a SCSI disk is its target, and above that an iSCSI session, an FC port or an SRP host. */
static bool has_scsi_transport(const char *folder)
{
    static const char *const classes[] = {"device/../../iscsi_session",
                                          "device/../../fc_remote_ports", "device/../../srp_host"};
    char path[PATH_MAX];

    for (size_t i = 0; i < ARRAY_SIZE(classes); i++)
        if (access(disk_attribute(folder, classes[i], path), F_OK) == 0)
            return true;
    return false;
}

/*
 * Only a multipath map, or kpartx's partition of one, is the same disk as its paths. LVM, RAID and
 * caches keep state on one host, which may have a volume of the same name as another's.
 */
static bool is_multipath_on_fabric(const char *folder)
{
    char path[PATH_MAX], uuid[160];
    int skip = 0;
    glob_t paths;

    if (read_line(disk_attribute(folder, "dm/uuid", path), uuid, sizeof(uuid)) < 0)
        return false;
    sscanf(uuid, "part%*[0-9]-%n", &skip);
    if (strncmp(uuid + skip, "mpath-", strlen("mpath-")) != 0 ||
        glob(disk_attribute(folder, "slaves/*", path), 0, NULL, &paths) != 0)
        return false;

    bool all = true;
    for (size_t i = 0; i < paths.gl_pathc; i++)
        all = all && is_on_fabric(paths.gl_pathv[i]);
    globfree(&paths);
    return all;
}

bool is_on_fabric(const char *folder)
{
    return fabrics_state_of(folder) != FABRICS_NONE || has_network_driver(folder) ||
           has_scsi_transport(folder) || is_multipath_on_fabric(folder);
}

int fabrics_check_live(const char *folder, const char *path, struct error *error)
{
    if (fabrics_state_of(folder) != FABRICS_DOWN)
        return 0;
    return fail(error, -EBUSY,
                "the NVMe target of '%s' cannot be reached, and the kernel is reconnecting; "
                "`nvme list-subsys` shows its paths",
                path);
}
