#include "bdev/file/fabrics.h"

#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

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

int fabrics_check_live(const char *folder, const char *path, struct error *error)
{
    if (fabrics_state_of(folder) != FABRICS_DOWN)
        return 0;
    return fail(error, -EBUSY,
                "the NVMe target of '%s' cannot be reached, and the kernel is reconnecting; "
                "`nvme list-subsys` shows its paths",
                path);
}
