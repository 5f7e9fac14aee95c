#include "target/objects/reconnect.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "base/log.h"
#include "bdev/backends/file/identity.h"
#include "bdev/backends/file/sysfs.h"
#include "bdev/core/bdev.h"
#include "target/objects/commit.h"
#include "target/objects/record.h"
#include "target/rpc/task.h"

static bool has_gone(const struct record *record)
{
    const struct bdev *bdev =
        record && record->status == RECORD_OPEN && *spec_text(record->spec, "identity")
            ? bdev_find(record_name(record), NULL)
            : NULL;
    struct bdev_health health;

    if (!bdev)
        return false;
    bdev_health_get(bdev, &health);
    return health.finding.reason && strcmp(health.finding.reason, "device_gone") == 0;
}

static bool is_back(const char *identity)
{
    char path[DEVICE_PATH_BYTES], folder[DEVICE_FOLDER_BYTES], size[sizeof(folder) + 8],
        sectors[32];
    struct error error;
    struct stat status;

    if (identity_find(identity, path, &error) < 0 || stat(path, &status) < 0)
        return false;
    snprintf(size, sizeof(size), "%s/size", device_folder(status.st_rdev, folder));
    return read_line(size, sectors, sizeof(sectors)) == 0 && strcmp(sectors, "0") != 0;
}

static void let_vanish(void *argument)
{
    const char *name = json_string_value(argument);
    const struct record *record = record_with_role(SUBJECT_BDEV, name, ROLE_PROVIDER);
    struct error error;
    struct bdev *bdev;

    if (has_gone(record) && is_back(spec_text(record->spec, "identity")) &&
        (bdev = bdev_find(name, &error))) {
        log_info("the device of bdev '%s' has come back, and is opened anew", name);
        bdev_remove(bdev);
        objects_commit_found(true);
    }
    json_decref(argument);
}

void reconnect_devices(uint64_t stall_ns)
{
    json_t *names = json_array(), *name;
    const struct record *record;
    struct error error;
    size_t index;

    TAILQ_FOREACH (record, &records[ROLE_PROVIDER], role_link)
        if (has_gone(record))
            json_array_append_new(names, json_string(record_name(record)));
    json_array_foreach (names, index, name) {
        int rc = task_run("a device's return", let_vanish, json_incref(name), stall_ns, &error);

        if (rc < 0 && rc != -ETIMEDOUT)
            json_decref(name);
    }
    json_decref(names);
}
