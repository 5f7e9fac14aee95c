/* How to reach Ceph clusters: their settings, the keys among those, and names for them. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "target/methods/bdev_rbd.h"
#include "target/objects/sync.h"
#include "target/rpc/monitor.h"

/** @section Ceph (ceph.md) */

#define CLUSTERS_MAX 256
#define OPTIONS_MAX 256

/* The parameters of each bdev_rbd_register_cluster, by name. */
static json_t *clusters;

static const char *text_of(json_t *params, const char *key)
{
    return json_string_value(json_object_get(params, key));
}

/* Ceph ignores space around an option's name. */
static bool is_secret(const char *name)
{
    while (isspace((unsigned char)*name))
        name++;
    return (strncasecmp(name, "key", 3) == 0 && !isalpha((unsigned char)name[3])) ||
           strcasestr(name, "secret") || strcasestr(name, "password");
}

void drop_ceph_secrets(json_t *params)
{
    json_t *config = json_object_get(params, "config") ?: json_object_get(params, "config_param");
    const char *name;
    json_t *value;
    void *next;

    json_object_foreach_safe (config, next, name, value)
        if (serving_monitor || is_secret(name))
            json_object_del(config, name);
}

json_t *show_ceph_params(json_t *params)
{
    json_t *copy = json_object(), *value;
    const char *name;

    json_object_foreach (params, name, value)
        if (!json_is_null(value))
            json_object_set_new(copy, name, json_deep_copy(value));
    if (!saving_state)
        drop_ceph_secrets(copy);
    return copy;
}

int copy_ceph_text(char *to, size_t size, const char *what, const char *text, struct error *error)
{
    if (!*text || strlen(text) >= size)
        return fail(error, -EINVAL, "'%s' must have from 1 to %zu bytes", what, size - 1);
    memcpy(to, text, strlen(text) + 1);
    return 0;
}

static int add_option(struct rbd_settings *settings, size_t *used, const char *name,
                      const char *value, struct error *error)
{
    if (!*name || !value)
        return fail(error, -EINVAL,
                    "each of Ceph's options needs a name, and a string as its value");
    if (strlen(name) + strlen(value) + 3 > sizeof(settings->options) - *used)
        return fail(error, -EINVAL, "Ceph's options have more than %d bytes; use 'config_file'",
                    RBD_SETTINGS_BYTES);
    *used = stpcpy(stpcpy(settings->options + *used, name) + 1, value) + 1 - settings->options;
    return 0;
}

static int by_name(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* In order of name, so that the order in which they were given costs no second connection. */
static int add_options(struct rbd_settings *settings, json_t *config, const char *key_file,
                       struct error *error)
{
    const char *names[OPTIONS_MAX], *name;
    size_t count = 0, used = 0;
    json_t *value;
    int rc = 0;

    if (json_object_size(config) > OPTIONS_MAX)
        return fail(error, -EINVAL, "the limit is %d of Ceph's options; use 'config_file'",
                    OPTIONS_MAX);
    json_object_foreach (config, name, value)
        names[count++] = name;
    qsort(names, count, sizeof(names[0]), by_name);
    for (size_t i = 0; i < count && rc == 0; i++)
        rc = add_option(settings, &used, names[i], text_of(config, names[i]), error);
    return rc == 0 && key_file ? add_option(settings, &used, "keyring", key_file, error) : rc;
}

static int parse_own(json_t *params, const char *config_key, struct rbd_settings *settings,
                     struct error *error)
{
    const char *user = text_of(params, "user_id"), *file = text_of(params, "config_file");
    json_t *config = json_object_get(params, config_key);

    memset(settings, 0, sizeof(*settings));
    if (json_is_null(config))
        config = NULL;
    if (config && !json_is_object(config))
        return fail(error, -EINVAL, "'%s' must be an object of Ceph's options", config_key);
    if (user && strncmp(user, "client.", strlen("client.")) == 0)
        return fail(error, -EINVAL, "'user_id' is the name without \"client.\"");
    if (user && copy_ceph_text(settings->user, sizeof(settings->user), "user_id", user, error) < 0)
        return -EINVAL;
    if (file && copy_ceph_text(settings->config_file, sizeof(settings->config_file), "config_file",
                               file, error) < 0)
        return -EINVAL;
    /* As in SPDK: a bdev's own options take the place of that file, and a cluster's add to it. */
    if (!file)
        settings->default_file = strcmp(config_key, "config") != 0 ? RBD_DEFAULT_FILE_OPTIONAL
                                 : config                          ? RBD_DEFAULT_FILE_UNUSED
                                                                   : RBD_DEFAULT_FILE_NEEDED;
    return add_options(settings, config, text_of(params, "key_file"), error);
}

static json_t *find_cluster(const char *name, struct error *error)
{
    json_t *cluster = json_object_get(clusters, name);

    if (!cluster)
        error_format(error, -ENODEV,
                     "there is no cluster '%.140s'; bdev_rbd_get_clusters_info lists them", name);
    return cluster;
}

int parse_ceph_settings(json_t *params, struct rbd_settings *settings, struct error *error)
{
    const char *name = text_of(params, "cluster_name");

    if (!name)
        return parse_own(params, "config", settings, error);
    if (text_of(params, "user_id") || text_of(params, "config_file") ||
        json_object_size(json_object_get(params, "config")))
        return fail(error, -EINVAL,
                    "'cluster_name' takes the place of 'user_id', 'config' and 'config_file'");

    json_t *cluster = find_cluster(name, error);
    return cluster ? parse_own(cluster, "config_param", settings, error) : error->code;
}

/**
 * Give a name to a cluster's settings, for `cluster_name`. `key_file` is a keyring.
 *
 * @param config_param (object of strings)
 * @param config_file, key_file (path)
 * @returns str: the name
 */
RPC_METHOD(bdev_rbd_register_cluster)
{
    struct rbd_settings settings;
    const char *name, *text;
    json_t *config;

    if (!rpc_parse(params, error, REQUIRED("name", &name), OPTIONAL("user_id", &text),
                   OPTIONAL("config_param", &config), OPTIONAL("config_file", &text),
                   OPTIONAL("key_file", &text), IGNORED("core_mask")) ||
        name_check("cluster", name, error) < 0 ||
        parse_own(params, "config_param", &settings, error) < 0)
        return NULL;
    if (json_object_get(clusters, name))
        return rpc_true_unless(
            fail(error, -EEXIST, "there is already a cluster '%s'; choose another name", name));
    if (json_object_size(clusters) == CLUSTERS_MAX)
        return rpc_true_unless(
            fail(error, -ENOSPC, "cannot add cluster '%s': the limit is %d", name, CLUSTERS_MAX));

    json_t *kept = json_deep_copy(params);
    json_object_del(kept, "core_mask");
    clusters = clusters ?: json_object();
    json_object_set_new(clusters, name, kept);
    objects_touch(SUBJECT_CLUSTER, name);
    return json_string(name);
}

/**
 * Forget a cluster that no bdev uses.
 *
 * @returns None: true; -16 while a bdev uses it
 */
RPC_METHOD(bdev_rbd_unregister_cluster)
{
    const char *name, *user;

    if (!rpc_parse(params, error, REQUIRED("name", &name)) || !find_cluster(name, error))
        return NULL;
    if ((user = find_bdev_of_cluster(name)))
        return rpc_true_unless(fail(
            error, -EBUSY, "cluster '%s' is used by bdev '%s'; delete that first", name, user));
    json_object_del(clusters, name);
    objects_touch(SUBJECT_CLUSTER, name);
    return json_true();
}

static json_t *describe(json_t *cluster)
{
    json_t *description = show_ceph_params(cluster);

    json_object_set(description, "cluster_name", json_object_get(description, "name"));
    json_object_del(description, "name");
    return description;
}

/**
 * Describe the registered clusters, or one, without their keys.
 *
 * @returns list[CephCluster]: a list, or with a name that one
 * @python by hand
 */
RPC_METHOD(bdev_rbd_get_clusters_info)
{
    const char *name = NULL;
    json_t *cluster;

    if (!rpc_parse(params, error, OPTIONAL("name", &name)))
        return NULL;
    if (name)
        return (cluster = find_cluster(name, error)) ? describe(cluster) : NULL;

    json_t *list = json_array();
    json_object_foreach (clusters, name, cluster)
        json_array_append_new(list, describe(cluster));
    return list;
}

void save_ceph_cluster(const char *name, json_t *calls)
{
    json_t *cluster = json_object_get(clusters, name);

    if (cluster)
        save_call(calls, "bdev_rbd_register_cluster", show_ceph_params(cluster));
}

void save_ceph_clusters(json_t *calls)
{
    const char *name;
    json_t *cluster;

    json_object_foreach (clusters, name, cluster)
        save_ceph_cluster(name, calls);
}
