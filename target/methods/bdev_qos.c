/* Methods for rate limits. */
#include <string.h>

#include "bdev/core/qos.h"
#include "target/methods/kinds.h"
#include "target/objects/sync.h"

/** @section Limits and placement (density.md) */

#define SETTING(member) offsetof(struct qos_settings, member)

static const struct field {
    const char *name;
    size_t offset;
    uint64_t unit;
    bool always_shown;  /* SPDK's four */
    uint64_t share_max; /* for the two that are not rates, and not a group's */
} fields[] = {
    {"rw_ios_per_sec", SETTING(per_second[QOS_IOPS]), 1, true},
    {"rw_mbytes_per_sec", SETTING(per_second[QOS_BYTES]), MIB, true},
    {"r_mbytes_per_sec", SETTING(per_second[QOS_READ_BYTES]), MIB, true},
    {"w_mbytes_per_sec", SETTING(per_second[QOS_WRITE_BYTES]), MIB, true},
    {"r_ios_per_sec", SETTING(per_second[QOS_READ_IOPS]), 1},
    {"w_ios_per_sec", SETTING(per_second[QOS_WRITE_IOPS]), 1},
    {"burst_ios", SETTING(burst_ops), 1},
    {"burst_mbytes", SETTING(burst_bytes), MIB},
    {"weight", SETTING(weight), 1, .share_max = QOS_WEIGHT_MAX},
    {"drive_depth", SETTING(drive_depth), 1, .share_max = QOS_DEPTH_MAX},
};

static uint64_t *value_of(struct qos_settings *settings, const struct field *field)
{
    return (uint64_t *)((char *)settings + field->offset);
}

/* Checks the parameters' names. The values of the settings are for update(). */
static bool parse(json_t *params, const char **name, const char **group, struct error *error)
{
    struct rpc_param table[ARRAY_SIZE(fields) + 3] = {REQUIRED("name", name)};
    size_t count = 1;
    json_t *unused;

    for (const struct field *field = fields; field < fields + ARRAY_SIZE(fields); field++)
        if (group || !field->share_max)
            table[count++] = OPTIONAL(field->name, &unused);
    if (group)
        table[count] = OPTIONAL("group", group);
    return rpc_parse_table(params, table, error);
}

/* A setting that is not given stays. Returns how many were given. */
static int update(struct qos_settings *settings, json_t *params, struct error *error)
{
    int given = 0;

    for (const struct field *field = fields; field < fields + ARRAY_SIZE(fields); field++) {
        json_t *value = json_object_get(params, field->name);
        json_int_t number = json_integer_value(value);
        json_int_t max = field->share_max ?: field->unit == 1 ? QOS_IOPS_MAX : QOS_BYTES_MAX / MIB;

        if (!value || json_is_null(value))
            continue;
        if (!json_is_integer(value) || number < 0 || number > max)
            return fail(error, -EINVAL, "'%s' must be an integer from 1 to %lld, or 0 for %s",
                        field->name, max, field->share_max ? "the default" : "none");
        *value_of(settings, field) = number * field->unit;
        given++;
    }
    return given;
}

static json_t *to_json(struct qos_settings settings, bool with_zeros)
{
    json_t *object = json_object();

    for (const struct field *field = fields; field < fields + ARRAY_SIZE(fields); field++)
        if (*value_of(&settings, field) || (with_zeros && field->always_shown))
            json_object_set_new(object, field->name,
                                json_integer(*value_of(&settings, field) / field->unit));
    return object;
}

void describe_limits(const struct bdev *bdev, json_t *description)
{
    const struct qos_group *group = bdev_qos_group(bdev);

    json_object_set_new(description, "assigned_rate_limits",
                        to_json(bdev_qos_settings(bdev), true));
    json_object_set_new(description, "qos_group", group ? json_string(group->name) : json_null());
}

static void save_group_settings(const struct qos_group *group, json_t *calls)
{
    json_t *params = to_json(group->budget.settings, false);

    json_object_set_new(params, "name", json_string(group->name));
    save_call(calls, "bdev_set_qos_group", params);
}

void save_group(const char *name, json_t *calls)
{
    const struct qos_group *group = qos_group_find(name, NULL);

    if (group)
        save_group_settings(group, calls);
}

void save_limit(const struct bdev *bdev, json_t *calls)
{
    const struct qos_group *group = bdev_qos_group(bdev);
    json_t *params = to_json(bdev_qos_settings(bdev), false);

    if (group)
        json_object_set_new(params, "group", json_string(group->name));
    if (json_object_size(params) == 0) {
        json_decref(params);
        return;
    }
    json_object_set_new(params, "name", json_string(bdev->name));
    save_call(calls, "bdev_set_qos_limit", params);
}

void save_limits(json_t *calls)
{
    struct qos_group *group;
    struct bdev *bdev;

    TAILQ_FOREACH (group, &qos_groups, link)
        save_group_settings(group, calls);
    bdev_foreach (bdev)
        save_limit(bdev, calls);
}

/**
 * Change a bdev's [limits](density.md), or its group. 0 removes a setting, and one that is left out
 * stays.
 *
 * @param rw_ios_per_sec, rw_mbytes_per_sec, r_mbytes_per_sec, w_mbytes_per_sec, r_ios_per_sec,
 *     w_ios_per_sec, burst_ios, burst_mbytes, weight, drive_depth (integer)
 * @param group: `""` for none
 */
RPC_METHOD(bdev_set_qos_limit)
{
    const char *name, *group_name = NULL;
    struct bdev *bdev;

    if (!parse(params, &name, &group_name, error) || !(bdev = bdev_find(name, error)))
        return NULL;

    struct qos_settings settings = bdev_qos_settings(bdev);
    struct qos_group *group = group_name ? NULL : bdev_qos_group(bdev);
    int given = update(&settings, params, error);
    if (given < 0 || (group_name && *group_name && !(group = qos_group_find(group_name, error))))
        return NULL;
    if (!given && !group_name)
        return rpc_true_unless(fail(error, -EINVAL, "give a limit, such as rw_ios_per_sec"));
    bdev_qos_set(bdev, &settings, group);
    return json_true();
}

/**
 * Create a group, or change its [limits](density.md). 0 removes a setting, and one that is left out
 * stays.
 *
 * @param rw_ios_per_sec, rw_mbytes_per_sec, r_mbytes_per_sec, w_mbytes_per_sec, r_ios_per_sec,
 *     w_ios_per_sec, burst_ios, burst_mbytes (integer)
 */
RPC_METHOD(bdev_set_qos_group)
{
    const char *name;

    if (!parse(params, &name, NULL, error))
        return NULL;

    struct qos_group *group = qos_group_find(name, NULL);
    struct qos_settings settings = group ? group->budget.settings : (struct qos_settings){0};
    if (update(&settings, params, error) < 0 ||
        (!group && !(group = qos_group_create(name, error))))
        return NULL;
    qos_group_set(group, &settings);
    objects_touch(SUBJECT_GROUP, name);
    return json_true();
}

/**
 * Remove a group.
 *
 * @returns None: true; -16 while it has members
 */
RPC_METHOD(bdev_delete_qos_group)
{
    struct qos_group *group;
    const char *name;

    if (!rpc_parse(params, error, REQUIRED("name", &name)) ||
        !(group = qos_group_find(name, error)))
        return NULL;
    objects_touch(SUBJECT_GROUP, name);
    return rpc_true_unless(qos_group_delete(group, error));
}

static json_t *describe_group(const struct qos_group *group)
{
    json_t *members = json_array();
    struct bdev *bdev;

    bdev_foreach (bdev)
        if (bdev_qos_group(bdev) == group)
            json_array_append_new(members, json_string(bdev->name));
    return json_pack("{ss so so}", "name", group->name, "assigned_rate_limits",
                     to_json(group->budget.settings, true), "bdevs", members);
}

/**
 * Describe all groups, or one.
 *
 * @returns list[QosGroup]: a list: name, assigned_rate_limits, bdevs
 * @python name
 */
RPC_METHOD(bdev_get_qos_groups)
{
    struct qos_group *group;
    const char *name = NULL;

    if (!rpc_parse(params, error, OPTIONAL("name", &name)))
        return NULL;
    if (name)
        return (group = qos_group_find(name, error)) ? json_pack("[o]", describe_group(group))
                                                     : NULL;

    json_t *list = json_array();
    TAILQ_FOREACH (group, &qos_groups, link)
        json_array_append_new(list, describe_group(group));
    return list;
}
