#include "target/methods/vhost_create.h"

#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "base/cpumask.h"
#include "target/objects/record.h"

static bool has_cpumask(const struct vhost_controller *controller, const char *cpumask)
{
    cpu_set_t own, wanted;

    if (!cpumask)
        return !controller->has_cpumask;
    vhost_controller_cpus(controller, &own);
    return cpumask_parse(cpumask, &wanted, &(struct error){0}) == 0 && CPU_EQUAL(&own, &wanted);
}

static const char *find_difference(const struct vhost_controller *controller,
                                   struct controller_request request)
{
    const struct vhost_controller_options *options = request.options;
    const struct access *access = &controller->access;
    char path[PATH_MAX];

    vhost_socket_path(options, path, sizeof(path));

    const struct {
        const char *name;
        bool is_same;
    } settings[] = {
        {"cpumask", has_cpumask(controller, options->cpumask)},
        {"connect_to", controller->is_client == !!options->connect_to},
        {"socket", strcmp(controller->path, path) == 0},
        {"owner", strcmp(access->owner, options->access.owner ?: "") == 0},
        {"group", strcmp(access->group, options->access.group ?: "") == 0},
        {"mode", strcmp(access->mode, options->access.mode ?: "") == 0},
        {"packed_ring",
         !(controller->features & BIT(VIRTIO_F_RING_PACKED)) != options->packed_ring},
        {"without_iommu", controller->without_iommu == options->without_iommu},
        {"shared", controller->shared == options->shared},
        {"migratable", controller->migratable == options->migratable},
        {"labels", strcmp(controller->labels.text, options->labels.text) == 0},
    };
    for (size_t i = 0; i < ARRAY_SIZE(settings); i++)
        if (!settings[i].is_same)
            return settings[i].name;
    return NULL;
}

int controller_refuse_repeat(const struct vhost_controller *controller, const char *setting,
                             struct error *error)
{
    return fail_for(error, -EEXIST, "exists", "controller", controller->name,
                    "there is already a controller '%s', and it differs in '%s'", controller->name,
                    setting);
}

static bool stat_folder(const char *path, struct stat *status)
{
    char copy[PATH_MAX];

    snprintf(copy, sizeof(copy), "%s", path);
    return stat(dirname(copy), status) == 0;
}

/* Both are absolute. Links can give a folder several names, as with /run and /var/run. */
static bool is_same_place(const char *a, const char *b)
{
    struct stat first, second;

    return strcmp(a, b) == 0 || (strcmp(strrchr(a, '/') ?: a, strrchr(b, '/') ?: b) == 0 &&
                                 stat_folder(a, &first) && stat_folder(b, &second) &&
                                 first.st_dev == second.st_dev && first.st_ino == second.st_ino);
}

/* A VM that waits for a missing disk would reconnect to whatever listens in its place. */
static int check_not_awaited(const struct vhost_controller_options *options, struct error *error)
{
    char wanted[PATH_MAX], theirs[PATH_MAX];
    const struct record *record;

    vhost_socket_path(options, wanted, sizeof(wanted));
    for (enum role role = ROLE_BLK; role <= ROLE_SCSI && !restoring_state; role++)
        TAILQ_FOREACH (record, &awaited[role], awaited_link) {
            struct vhost_controller_options saved = {
                .name = record_name(record),
                .socket = json_string_value(json_object_get(record->spec, "socket")),
                .connect_to = json_string_value(json_object_get(record->spec, "connect_to"))};

            vhost_socket_path(&saved, theirs, sizeof(theirs));
            if (record->status == RECORD_MISSING && is_same_place(wanted, theirs))
                return fail_for(error, -EBUSY, "reserved", "controller", saved.name,
                                "socket '%.120s' belongs to the saved controller '%.140s', which "
                                "is missing; see state_get_missing, and give it up with "
                                "state_forget",
                                wanted, saved.name);
        }
    return 0;
}

int controller_check_request(struct controller_request request, const struct vhost_device_ops *ops,
                             struct vhost_controller **existing, struct error *error)
{
    const char *name = request.options->name, *difference;

    if (name_check("controller", name, error) < 0 ||
        !parse_labels(request.labels, &request.options->labels, error))
        return error->code;
    if (!(*existing = vhost_controller_find(name, error)))
        return check_not_awaited(request.options, error);
    if (!request.exist_ok)
        return vhost_controller_refuse_name(name, error);
    difference = (*existing)->ops == ops ? find_difference(*existing, request) : "kind";
    return difference ? controller_refuse_repeat(*existing, difference, error) : 1;
}
