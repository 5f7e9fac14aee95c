/* The options of the user-space NVMe driver. */
#include <string.h>

#include "target/methods/bdev_nvme.h"
#include "target/methods/kinds.h"

/** @section NVMe drives (nvme.md) */

#define TIMEOUT_US_MIN 1000ULL
#define TIMEOUT_US_MAX 86400000000ULL
#define RETRIES_MAX 1000
#define KEEP_ALIVE_MS_MIN 100
#define KEEP_ALIVE_MS_MAX 120000

static bool check_timeout(const char *name, uint64_t us, struct error *error)
{
    if (us == 0 || (us >= TIMEOUT_US_MIN && us <= TIMEOUT_US_MAX))
        return true;
    error_format(error, -EINVAL, "'%s' must be 0, for the default, or from %llu to %llu", name,
                 TIMEOUT_US_MIN, TIMEOUT_US_MAX);
    return false;
}

/* They tune RDMA, the use of several paths at once, or SPDK's own pollers. Flushes are always sent.
 */
#define OPTIONS_WITHOUT_EFFECT                                                                     \
    IGNORED("arbitration_burst"), IGNORED("low_priority_weight"),                                  \
        IGNORED("medium_priority_weight"), IGNORED("high_priority_weight"),                        \
        IGNORED("nvme_adminq_poll_period_us"), IGNORED("nvme_ioq_poll_period_us"),                 \
        IGNORED("io_queue_requests"), IGNORED("delay_cmd_submit"), IGNORED("retry_count"),         \
        IGNORED("transport_retry_count"), IGNORED("transport_ack_timeout"),                        \
                                                                                                   \
        IGNORED("disable_auto_failback"), IGNORED("generate_uuids"), IGNORED("transport_tos"),     \
        IGNORED("nvme_error_stat"), IGNORED("rdma_srq_size"), IGNORED("io_path_stat"),             \
        IGNORED("allow_accel_sequence"), IGNORED("rdma_max_cq_size"),                              \
        IGNORED("rdma_cm_event_timeout_ms"), IGNORED("dhchap_digests"),                            \
        IGNORED("dhchap_dhgroups"), IGNORED("rdma_umr_per_io"), IGNORED("tcp_connect_timeout_ms"), \
        IGNORED("enable_flush"), IGNORED("multipath_opts")

/**
 * Set [time-outs and retries](nvme.md#methods) for all drives. An option that is left out stays as
 * it is. The last four are for [NVMe/TCP controllers](nvme-tcp.md#outages) that are attached later.
 */
RPC_METHOD(bdev_nvme_set_options)
{
    const char *action = nvme_timeouts.skip_abort ? "reset" : "abort";
    uint64_t io_us = nvme_timeouts.io_ms * 1000ULL, admin_us = nvme_timeouts.admin_ms * 1000ULL;
    int32_t retries = bdev_nvme_retries;
    struct tcp_defaults tcp = tcp_defaults;

    if (!rpc_parse(params, error, OPTIONAL("action_on_timeout", &action),
                   OPTIONAL("timeout_us", &io_us), OPTIONAL("timeout_admin_us", &admin_us),
                   OPTIONAL("bdev_retry_count", &retries),
                   OPTIONAL("keep_alive_timeout_ms", &tcp.keep_alive_ms),
                   TCP_TIMEOUT_PARAMS(tcp.timeouts), OPTIONS_WITHOUT_EFFECT))
        return NULL;
    /* In SPDK that time-out only causes a log line, so it may be far too short to act on. */
    if (strcmp(action, "none") == 0)
        io_us = admin_us = 0;
    else if (strcmp(action, "abort") != 0 && strcmp(action, "reset") != 0)
        return rpc_true_unless(
            fail(error, -EINVAL, "'action_on_timeout' must be abort, reset or none"));
    if (!check_timeout("timeout_us", io_us, error) ||
        !check_timeout("timeout_admin_us", admin_us, error))
        return NULL;
    if (retries < -1 || retries > RETRIES_MAX)
        return rpc_true_unless(
            fail(error, -EINVAL, "'bdev_retry_count' must be from -1 to %d", RETRIES_MAX));

    store_relaxed(&nvme_timeouts.io_ms, io_us / 1000 ?: NVME_TIMEOUT_MS_DEFAULT);
    store_relaxed(&nvme_timeouts.admin_ms, admin_us / 1000 ?: NVME_ADMIN_TIMEOUT_MS_DEFAULT);
    store_relaxed(&nvme_timeouts.skip_abort, strcmp(action, "reset") == 0);
    store_relaxed(&bdev_nvme_retries, retries < 0 ? RETRIES_MAX : retries);
    /* SPDK takes any, and 0 for none. Without one, a target could keep a lost write for ever. */
    tcp.keep_alive_ms = tcp.keep_alive_ms
                            ? MIN(MAX(tcp.keep_alive_ms, KEEP_ALIVE_MS_MIN), KEEP_ALIVE_MS_MAX)
                            : NVME_TCP_KEEP_ALIVE_MS_DEFAULT;
    tcp_defaults = tcp;
    return json_true();
}

static void set_unless(json_t *params, const char *key, json_int_t value, json_int_t usual)
{
    if (value != usual)
        json_object_set_new(params, key, json_integer(value));
}

void save_nvme_options(json_t *calls)
{
    const struct nvme_timeouts *timeouts = &nvme_timeouts;
    json_t *params =
        timeouts->io_ms != NVME_TIMEOUT_MS_DEFAULT || timeouts->skip_abort ||
                timeouts->admin_ms != NVME_ADMIN_TIMEOUT_MS_DEFAULT ||
                bdev_nvme_retries != NVME_RETRIES_DEFAULT
            ? json_pack("{ss sI sI si}", "action_on_timeout",
                        timeouts->skip_abort ? "reset" : "abort", "timeout_us",
                        timeouts->io_ms * 1000LL, "timeout_admin_us", timeouts->admin_ms * 1000LL,
                        "bdev_retry_count", bdev_nvme_retries)
            : json_object();

    set_unless(params, "keep_alive_timeout_ms", tcp_defaults.keep_alive_ms,
               NVME_TCP_KEEP_ALIVE_MS_DEFAULT);
    set_unless(params, "ctrlr_loss_timeout_sec", tcp_defaults.timeouts.loss_s, 0);
    set_unless(params, "reconnect_delay_sec", tcp_defaults.timeouts.delay_s, 0);
    set_unless(params, "fast_io_fail_timeout_sec", tcp_defaults.timeouts.fail_s, 0);
    if (json_object_size(params))
        save_call(calls, "bdev_nvme_set_options", json_incref(params));
    json_decref(params);
}
