#include "bdev/backends/rbd/cluster.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* These outrank the caller's options, the configuration file and the monitors' database. */
static const char *const forced[][2] = {
    /* A cache acknowledges writes that a crash would lose, and goes stale in a migration. */
    {"rbd_cache", "false"},
    {"rbd_persistent_cache_mode", "disabled"},
    /* A write that has timed out can still land, and nothing would tell when. */
    {"rados_osd_op_timeout", "0"},
    {"rbd_blocklist_on_break_lock", "true"},
    /* With any other value, release 16 fails to break a dead client's lock, and then all writes. */
    {"rbd_blocklist_expire_seconds", "0"},
    /* A stuck pool would use up the connection's budget, and stall the rest. Slots are our bound.
     */
    {"objecter_inflight_ops", "1000000000"},
    {"objecter_inflight_op_bytes", "1000000000000000"},
    {"client_mount_timeout", "10"},
    /* Ceph quotes a key that it cannot decode. */
    {"log_to_stderr", "false"},
    {"err_to_stderr", "false"},
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t connected = PTHREAD_COND_INITIALIZER;
static LIST_HEAD(, cluster) clusters;

static int read_file(rados_t rados, const struct rbd_settings *settings, struct error *error)
{
    const char *path = settings->config_file[0] ? settings->config_file : NULL;
    int rc = path || settings->default_file != RBD_DEFAULT_FILE_UNUSED
                 ? ceph.rados_conf_read_file(rados, path)
                 : 0;

    if (rc < 0 && path)
        return fail(error, rc, "cannot read Ceph's configuration file '%.300s'", path);
    if (rc < 0 && settings->default_file == RBD_DEFAULT_FILE_NEEDED)
        return fail(error, rc,
                    "cannot read Ceph's default configuration file; give 'config_file', or "
                    "'config' with mon_host and keyring");
    return 0;
}

static int configure(rados_t rados, const struct rbd_settings *settings, struct error *error)
{
    int rc = read_file(rados, settings, error);

    if (rc < 0)
        return rc;
    for (const char *name = settings->options; *name;) {
        const char *value = name + strlen(name) + 1;

        /* No message quotes a value, which may be a key. */
        if ((rc = ceph.rados_conf_set(rados, name, value)) < 0)
            return fail(error, -EINVAL,
                        rc == -ENOENT ? "Ceph has no option '%.100s'"
                                      : "Ceph refuses the value of its option '%.100s'",
                        name);
        name = value + strlen(value) + 1;
    }
    /* What a release does not have cannot be on. */
    for (size_t i = 0; i < ARRAY_SIZE(forced); i++)
        if ((rc = ceph.rados_conf_set(rados, forced[i][0], forced[i][1])) < 0 && rc != -ENOENT)
            return fail(error, rc, "cannot set Ceph's option '%s'", forced[i][0]);
    return 0;
}

static const char *advice_for(int rc)
{
    switch (rc) {
    case -ETIMEDOUT:
        return "no monitor answers; check mon_host and the network";
    case -EPERM:
    case -EACCES:
        return "it refuses the user or the key";
    default:
        return "check mon_host, and that the keyring can be read and has a valid key for the user";
    }
}

static int connect_to(struct cluster *cluster, struct error *error)
{
    const struct rbd_settings *settings = &cluster->settings;
    char user[sizeof(settings->user) + 8];
    int rc = ceph_load(error);

    if (rc < 0)
        return rc;
    snprintf(user, sizeof(user), "client.%s", settings->user[0] ? settings->user : "admin");
    /* Until the cluster has a name, Ceph's log ignores its options, and goes to standard error. */
    if ((rc = ceph.rados_create2(&cluster->rados, "ceph", user, 0)) < 0)
        return fail(error, rc, "cannot set up a Ceph client");
    if ((rc = configure(cluster->rados, settings, error)) < 0)
        return rc;
    if ((rc = ceph.rados_connect(cluster->rados)) < 0)
        return fail(error, rc, "cannot connect to the Ceph cluster: %s", advice_for(rc));
    cluster->client_id = ceph.rados_get_instance_id(cluster->rados);
    return 0;
}

static struct cluster *find(const struct rbd_settings *settings)
{
    struct cluster *cluster;

    LIST_FOREACH (cluster, &clusters, link)
        if (!cluster->retired && memcmp(&cluster->settings, settings, sizeof(*settings)) == 0)
            return cluster;
    return NULL;
}

struct cluster *cluster_get(const struct rbd_settings *settings, struct error *error)
{
    pthread_mutex_lock(&lock);
    struct cluster *cluster = find(settings);
    if (cluster) {
        cluster->users++;
        while (cluster->connecting)
            pthread_cond_wait(&connected, &lock);
    } else {
        cluster = must_alloc(sizeof(*cluster));
        cluster->settings = *settings;
        cluster->users = 1;
        cluster->connecting = true;
        LIST_INSERT_HEAD(&clusters, cluster, link);
        pthread_mutex_unlock(&lock);

        int rc = connect_to(cluster, &cluster->failure);

        pthread_mutex_lock(&lock);
        cluster->retired = rc < 0;
        cluster->connecting = false;
        pthread_cond_broadcast(&connected);
    }
    pthread_mutex_unlock(&lock);

    if (!cluster->failure.code)
        return cluster;
    *error = cluster->failure;
    cluster_put(cluster);
    return NULL;
}

void cluster_put(struct cluster *cluster)
{
    pthread_mutex_lock(&lock);
    bool last = --cluster->users == 0;
    if (last)
        LIST_REMOVE(cluster, link);
    pthread_mutex_unlock(&lock);

    if (!last)
        return;
    if (cluster->rados)
        ceph.rados_shutdown(cluster->rados);
    free(cluster);
}

void cluster_retire(struct cluster *cluster)
{
    pthread_mutex_lock(&lock);
    cluster->retired = true;
    pthread_mutex_unlock(&lock);
}
