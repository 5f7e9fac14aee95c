#include "target/spdk/logging.h"

#include <fnmatch.h>
#include <string.h>
#include <strings.h>

#include "base/log.h"
#include "target/rpc/method.h"

/** @section The log (daemon.md#the-log) */

/* Each one's index is how many of our levels it lets through. */
static const char *const levels[] = {"DISABLED", "ERROR", "WARNING", "NOTICE", "INFO", "DEBUG"};
static unsigned print_level = LOG_LEVEL_DETAIL + 1, syslog_level;

#define BDEV BIT(LOG_TOPIC_BDEV)
#define RPC BIT(LOG_TOPIC_RPC)
#define SCSI BIT(LOG_TOPIC_SCSI)
#define VHOST BIT(LOG_TOPIC_VHOST)

/* The flags of SPDK's vhost program. Those with no topic are taken, and add no lines. */
static struct flag {
    const char *name;
    unsigned topics;
    bool is_on;
} flags[] = {
    {"accel"},
    {"accel_ae4dma"},
    {"accel_dsa"},
    {"accel_iaa"},
    {"accel_ioat"},
    {"aio"},
    {"app_config"},
    {"app_rpc", RPC},
    {"bdev", BDEV},
    {"bdev_concat"},
    {"bdev_ftl"},
    {"bdev_malloc"},
    {"bdev_null"},
    {"bdev_nvme"},
    {"bdev_raid"},
    {"bdev_raid0"},
    {"bdev_raid1"},
    {"bdev_raid5f"},
    {"bdev_raid_sb"},
    {"bdev_rbd"},
    {"blob"},
    {"blob_esnap"},
    {"blob_rw"},
    {"fsdev"},
    {"fsdev_aio"},
    {"ftl_core"},
    {"ftl_init"},
    {"gpt_parse"},
    {"idxd"},
    {"ioat"},
    {"iscsi_init"},
    {"json_util"},
    {"keyring"},
    {"log_rpc"},
    {"lvol"},
    {"lvol_rpc"},
    {"nbd"},
    {"notify_rpc"},
    {"nvme"},
    {"nvme_auth"},
    {"nvme_cuse"},
    {"nvme_vfio"},
    {"opal"},
    {"reactor"},
    {"rpc", RPC},
    {"rpc_client"},
    {"scsi", SCSI},
    {"sock"},
    {"sock_posix"},
    {"thread"},
    {"trace"},
    {"uring"},
    {"vbdev_crypto"},
    {"vbdev_delay"},
    {"vbdev_gpt"},
    {"vbdev_lvol"},
    {"vbdev_opal"},
    {"vbdev_passthru"},
    {"vbdev_split"},
    {"vbdev_zone_block"},
    {"vhost", VHOST},
    {"vhost_blk", VHOST},
    {"vhost_blk_data"},
    {"vhost_ring"},
    {"vhost_rpc", RPC},
    {"vhost_scsi", VHOST | SCSI},
    {"vhost_scsi_data"},
    {"vhost_scsi_queue"},
    {"virtio"},
    {"virtio_blk"},
    {"virtio_dev"},
    {"virtio_pci"},
    {"virtio_user"},
    {"vmd"},
    {"xnvme"},
};

int spdk_log_switch(const char *pattern, bool on, struct error *error)
{
    unsigned matches = 0, matched_topics = 0, topics = 0;

    for (struct flag *flag = flags; flag < flags + ARRAY_SIZE(flags); flag++) {
        if (!strcasecmp(pattern, "all") || fnmatch(pattern, flag->name, FNM_CASEFOLD) == 0) {
            flag->is_on = on;
            matched_topics |= flag->topics;
            matches++;
        }
        topics |= flag->is_on ? flag->topics : 0;
    }
    if (!matches)
        return fail(error, -EINVAL,
                    "there is no log flag '%.60s'; bdev, rpc, scsi, vhost and all add lines",
                    pattern);
    if (on && !matched_topics)
        log_limited(LOG_LEVEL_INFO, "the log flag '%.60s' has no effect in Ringway", pattern);
    store_relaxed(&log_topics, topics);
    return 0;
}

static int parse_level(const char *name, struct error *error)
{
    for (size_t i = 0; i < ARRAY_SIZE(levels); i++)
        if (strcasecmp(name, levels[i]) == 0)
            return (int)i;
    return fail(error, -EINVAL, "'level' must be DISABLED, ERROR, WARNING, NOTICE, INFO or DEBUG");
}

int spdk_log_set_print_level(const char *name, struct error *error)
{
    int level = parse_level(name, error);

    if (level < 0)
        return level;
    print_level = level;
    log_set_printed_levels(print_level);
    return 0;
}

/**
 * Choose the least severe lines that go to standard error.
 *
 * @param level: `DISABLED`, `ERROR`, `WARNING`, `NOTICE`, `INFO` (at the start) or `DEBUG`
 */
RPC_METHOD_THAT(RPC_LOOKS, log_set_print_level)
{
    const char *level;

    if (!rpc_parse(params, error, REQUIRED("level", &level)))
        return NULL;
    return rpc_true_unless(spdk_log_set_print_level(level, error));
}

/**
 * Tell the level of standard error.
 *
 * @returns str: the level
 */
RPC_METHOD(log_get_print_level)
{
    if (!rpc_parse(params, error))
        return NULL;
    return json_string(levels[print_level]);
}

/**
 * Choose the least severe lines that are copied to the system log.
 *
 * @param level: `DISABLED` (at the start), `ERROR`, `WARNING`, `NOTICE`, `INFO` or `DEBUG`
 */
RPC_METHOD_THAT(RPC_LOOKS, log_set_level)
{
    const char *name;
    int level, rc;

    if (!rpc_parse(params, error, REQUIRED("level", &name)) ||
        (level = parse_level(name, error)) < 0)
        return NULL;
    if ((rc = log_set_syslog_levels(level)) < 0)
        return rpc_true_unless(fail(error, rc, "cannot make a socket for the system log"));
    syslog_level = level;
    return json_true();
}

/**
 * Tell the level of the system log.
 *
 * @returns str: the level
 */
RPC_METHOD(log_get_level)
{
    if (!rpc_parse(params, error))
        return NULL;
    return json_string(levels[syslog_level]);
}

/**
 * Log the details of a topic.
 *
 * @param flag: A name, a shell pattern or `all`
 */
RPC_METHOD_THAT(RPC_LOOKS, log_set_flag)
{
    const char *flag;

    if (!rpc_parse(params, error, REQUIRED("flag", &flag)))
        return NULL;
    return rpc_true_unless(spdk_log_switch(flag, true, error));
}

/**
 * Stop logging the details of a topic.
 *
 * @param flag: A name, a shell pattern or `all`
 */
RPC_METHOD_THAT(RPC_LOOKS, log_clear_flag)
{
    const char *flag;

    if (!rpc_parse(params, error, REQUIRED("flag", &flag)))
        return NULL;
    return rpc_true_unless(spdk_log_switch(flag, false, error));
}

/**
 * List the log's flags.
 *
 * @returns dict[str, bool]: whether each is set, by its name
 */
RPC_METHOD(log_get_flags)
{
    if (!rpc_parse(params, error))
        return NULL;

    json_t *states = json_object();
    for (const struct flag *flag = flags; flag < flags + ARRAY_SIZE(flags); flag++)
        json_object_set_new(states, flag->name, json_boolean(flag->is_on));
    return states;
}
