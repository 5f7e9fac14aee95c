#include "target/rpc/monitor.h"

#include <pthread.h>
#include <string.h>

#include "base/clock.h"
#include "target/rpc/wait.h"

/* Time for a thread that waits for the control lock to wake, since a mutex is not fair. */
#define REST_MIN_NS (100 * NS_PER_US)
#define REST_MAX_NS NS_PER_S /* after a call that was held up, as by a stop of the process */

__thread bool serving_monitor;

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static uint64_t began_ns, rested_ns;

/*
 * A query is listed only if it shows no secret, and a parameter only if it changes nothing, waits
 * for nothing and adds no work. That rules out `reset_mode`, `timeout` and `usage`.
 */
static const struct query {
    const char *method, *params[2];
} queries[] = {
    {"bdev_get_bdevs", {"name"}},
    {"bdev_get_health", {"name"}},
    {"bdev_get_histogram", {"name"}},
    {"bdev_get_iostat", {"name"}},
    {"bdev_get_qos_groups", {"name"}},
    {"bdev_lvol_get_lvols", {"lvs_name", "lvs_uuid"}},
    {"bdev_lvol_get_lvstores", {"lvs_name", "uuid"}},
    {"bdev_lvol_get_quotas", {"lvs_name"}},
    {"bdev_lvol_get_transits"},
    {"bdev_lvol_get_unopened"},
    {"bdev_nvme_get_controllers", {"name"}},
    {"bdev_raid_get_bdevs", {"category"}},
    {"framework_get_config", {"name"}},
    {"framework_get_reactors"},
    {"job_get_jobs", {"id"}},
    {"rpc_get_methods"},
    {"spdk_get_version"},
    {"state_get_calls"},
    {"state_get_missing"},
    {"state_get_status"},
    {"vhost_get_controllers", {"name"}},
    {"vhost_get_usage"},
};

void monitor_begin_turn(void)
{
    pthread_mutex_lock(&turn);

    struct timespec until = timespec_from_ns(rested_ns);
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL) == EINTR)
        ;
}

void monitor_end_turn(void)
{
    uint64_t now = clock_ns();

    rested_ns = now + MIN(MAX(now - began_ns, REST_MIN_NS), REST_MAX_NS);
    pthread_mutex_unlock(&turn);
}

static const struct query *find_query(const char *method)
{
    for (const struct query *query = queries; query < queries + ARRAY_SIZE(queries); query++)
        if (strcmp(query->method, method) == 0)
            return query;
    return NULL;
}

static bool takes(const struct query *query, const char *key)
{
    for (size_t i = 0; i < ARRAY_SIZE(query->params); i++)
        if (query->params[i] && strcmp(query->params[i], key) == 0)
            return true;
    return false;
}

static int check(const char *method, json_t *params, struct error *error)
{
    const struct query *query = find_query(method);
    const char *key;
    json_t *value;

    if (rpc_waits_have_ended())
        return fail(error, -ECANCELED, "the daemon is stopping");
    if (!query && rpc_find(method))
        return fail_for(error, -EPERM, "read_only_socket", NULL, "",
                        "this is the read-only socket, which does not serve %s", method);
    json_object_foreach (params, key, value)
        if (query && !takes(query, key))
            return fail_for(error, -EPERM, "read_only_socket", NULL, "",
                            "this is the read-only socket, where %s does not take '%.100s'", method,
                            key);
    return 0;
}

json_t *monitor_call(const char *method, json_t *params, struct error *error)
{
    began_ns = clock_ns();
    if (check(method, params, error) < 0)
        return NULL;
    if (strcmp(method, "rpc_get_methods") != 0)
        return rpc_call(method, params, error);

    json_t *names = json_array();
    for (const struct query *query = queries; query < queries + ARRAY_SIZE(queries); query++)
        if (rpc_find(query->method))
            json_array_append_new(names, json_string(query->method));
    return names;
}
