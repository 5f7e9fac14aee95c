/* Methods for the user-space NVMe driver. */
#include <string.h>
#include <strings.h>

#include "base/control.h"
#include "target/methods/bdev_nvme.h"
#include "target/methods/kinds.h"
#include "target/objects/sync.h"

/** @section NVMe drives (nvme.md) */

#define TIMEOUT_US_MIN 1000ULL
#define TIMEOUT_US_MAX 86400000000ULL
#define RETRIES_MAX 1000
#define KELVIN_AT_0_CELSIUS 273

static void announce(struct bdev *bdev)
{
    json_decref(announce_bdev(bdev));
}

static bool is_pcie(const char *type, struct error *error)
{
    if (strcasecmp(type, "pcie") == 0)
        return true;
    error_format(error, -EINVAL, "trtype '%.40s' is not supported: only PCIe is", type);
    return false;
}

/**
 * Take the drive at a PCI address, which is bound to vfio-pci.
 *
 * With `serial_number`, take only that drive, wherever it is. `pin_guest_memory` saves a copy, and
 * corrupts the data of a VM that gives memory back, as by a balloon.
 *
 * @param trtype: `PCIe`
 * @param quirks (list of strings)
 * @param record (object): For the saved state
 * @returns list[str]: the bdevs' names
 * @python name, traddr, *, trtype="PCIe"
 */
RPC_METHOD(bdev_nvme_attach_controller)
{
    struct nvme_attachment attachment = {.is_repeated = restoring_state, .appeared = announce};
    json_t *quirks = NULL, *record = NULL;
    const char *type, *serial = NULL;
    const struct nvme_namespace *ns;
    struct nvme_drive *drive;
    struct bdev *bdev;

    /* What is ignored concerns fabrics, second paths or pools, and SPDK saves it for PCIe too. */
    if (!rpc_parse(params, error, REQUIRED("name", &attachment.name), REQUIRED("trtype", &type),
                   REQUIRED("traddr", &attachment.address), OPTIONAL("serial_number", &serial),
                   OPTIONAL("pin_guest_memory", &attachment.options.pin_guest_memory),
                   OPTIONAL("quirks", &quirks), OPTIONAL("record", &record),
                   ONLY_OFF("prchk_reftag"), ONLY_OFF("prchk_guard"), ONLY_OFF("hdgst"),
                   ONLY_OFF("ddgst"), ONLY_OFF("allow_unrecognized_csi"), ONLY_OFF("psk"),
                   ONLY_OFF("dhchap_key"), ONLY_OFF("dhchap_ctrlr_key"), IGNORED("adrfam"),
                   IGNORED("trsvcid"), IGNORED("subnqn"), IGNORED("priority"), IGNORED("hostnqn"),
                   IGNORED("hostaddr"), IGNORED("hostsvcid"), IGNORED("multipath"),
                   IGNORED("multipath_opts"), IGNORED("num_io_queues"), IGNORED("max_bdevs"),
                   IGNORED("fabrics_connect_timeout_us"), IGNORED("ctrlr_loss_timeout_sec"),
                   IGNORED("reconnect_delay_sec"), IGNORED("fast_io_fail_timeout_sec")) ||
        !is_pcie(type, error) || !parse_quirks(quirks, &attachment.options.quirks, error))
        return NULL;

    bool attached = parse_drive_record(serial, record, &attachment.expected, error) &&
                    nvme_drive_attach_with(&attachment, &drive, error) == 0;
    drive_identity_clear(&attachment.expected.identity);
    if (!attached)
        return NULL;

    json_t *names = json_array();
    nvme_foreach_namespace (ns, drive->controller)
        if ((bdev = nvme_drive_bdev(drive, ns)))
            json_array_append_new(names, announce_bdev(bdev));
    /* Others may have been found to be its doubles. */
    TAILQ_FOREACH (drive, &nvme_drives, link)
        objects_touch(SUBJECT_DRIVE, drive->name);
    return names;
}

/**
 * Remove a drive's bdevs, and shut it down. With `force`, even under a connected VM.
 *
 * @returns None: true. Without `force`, it is refused while a VM is connected to any namespace
 */
RPC_METHOD(bdev_nvme_detach_controller)
{
    const char *name, *type = "PCIe", *address_text = NULL;
    char address[PCI_ADDRESS_BYTES];
    const struct nvme_namespace *ns;
    struct nvme_drive *drive;
    const struct bdev *bdev;
    bool force = false;

    if (!rpc_parse(params, error, REQUIRED("name", &name), OPTIONAL("trtype", &type),
                   OPTIONAL("traddr", &address_text), OPTIONAL("force", &force), ONLY_OFF("adrfam"),
                   ONLY_OFF("trsvcid"), ONLY_OFF("subnqn"), ONLY_OFF("hostaddr"),
                   ONLY_OFF("hostsvcid")) ||
        !is_pcie(type, error) || !(drive = nvme_drive_find(name, error)) ||
        nvme_drive_claim_all(drive, error) < 0 ||
        (address_text && pci_address_parse(address_text, address, error) < 0))
        return NULL;
    if (address_text && strcmp(address, drive->controller->device->address) != 0)
        return rpc_true_unless(fail(error, -ENODEV, "NVMe controller '%s' is drive %s, not %s",
                                    name, drive->controller->device->address, address));
    nvme_foreach_namespace (ns, drive->controller)
        if ((bdev = nvme_drive_bdev(drive, ns)) && bdev_check_no_vm(bdev, force, error) < 0)
            return NULL;
    objects_touch(SUBJECT_DRIVE, name);
    nvme_drive_detach(drive);
    return json_true();
}

/**
 * Reset a drive. Its requests wait, and are sent again.
 *
 * @returns None: true, once the drive is back
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_nvme_reset_controller)
{
    struct nvme_drive *drive;
    const char *name;
    int32_t id = -1;

    if (!rpc_parse(params, error, REQUIRED("name", &name), OPTIONAL("cntlid", &id)) ||
        !(drive = nvme_drive_find(name, error)))
        return NULL;
    if (id > 0 && id != drive->controller->identity.id)
        return rpc_true_unless(fail(error, -ENODEV, "NVMe controller '%s' has cntlid %u, not %d",
                                    name, drive->controller->identity.id, id));
    return rpc_true_unless(nvme_drive_reset(drive, error));
}

static json_t *describe_address(const struct nvme_controller *controller)
{
    return json_pack("{ss ss}", "trtype", "PCIe", "traddr", controller->device->address);
}

static json_t *describe_identity(const struct nvme_identity *identity)
{
    return json_pack("{ss ss ss}", "model_number", identity->model, "serial_number",
                     identity->serial, "firmware_revision", identity->firmware);
}

static json_t *describe_namespaces(const struct nvme_drive *drive)
{
    const struct nvme_namespace *ns;
    json_t *list = json_array();

    nvme_foreach_namespace (ns, drive->controller) {
        const struct bdev *bdev = nvme_drive_bdev(drive, ns);

        if (!load_acquire(&ns->gone))
            json_array_append_new(list,
                                  json_pack("{sI ss? ss?}", "nsid", (json_int_t)ns->geometry.nsid,
                                            "bdev", bdev ? bdev->name : NULL, "refused",
                                            nvme_drive_refusal(drive, ns)));
    }
    return list;
}

static void set_count(json_t *object, const char *key, unsigned __int128 count)
{
    json_object_set_new(object, key, json_integer(MIN(count, INT64_MAX)));
}

static json_t *describe_drive(const struct nvme_drive *drive)
{
    const struct nvme_controller *controller = drive->controller;
    const struct nvme_identity *identity = &controller->identity;
    enum nvme_state state = load_acquire(&controller->state);
    json_t *path = json_pack("{ss so si}", "state", nvme_state_name(state), "trid",
                             describe_address(controller), "cntlid", identity->id);
    json_t *result = json_pack("{ss s[o] so sb sb sb si ss?}", "name", drive->name, "ctrlrs", path,
                               "namespaces", describe_namespaces(drive), "sgl", identity->sgl,
                               "volatile_write_cache", identity->volatile_cache, "shadow_doorbells",
                               load_relaxed(&controller->queues[0]->sq.event) != NULL,
                               "queue_depth", controller->queues[0]->depth, "failure",
                               state == NVME_FAILED ? controller->failure.text : NULL);

    if (controller->device->numa_node >= 0)
        set_count(path, "numa_id", controller->device->numa_node);
    json_object_update_new(result, describe_identity(identity));
    json_object_set_new(result, "quirks", quirks_to_json(controller->quirks));
    json_object_set_new(result, "pin_guest_memory", json_boolean(drive->options.pin_guest_memory));
    set_count(result, "copies", nvme_drive_copies(drive));
    set_count(result, "max_transfer_bytes", nvme_max_transfer_bytes(controller));
    set_count(result, "timeouts", load_relaxed(&controller->timeouts));
    set_count(result, "aborts", load_relaxed(&controller->aborts));
    set_count(result, "resets", load_relaxed(&controller->resets));
    set_count(result, "namespace_changes", load_relaxed(&controller->namespace_changes));
    return result;
}

/**
 * Describe all attached drives, or one.
 *
 * @returns list[NvmeController]: a [list](nvme.md#methods)
 * @python name
 */
RPC_METHOD(bdev_nvme_get_controllers)
{
    const struct nvme_drive *drive, *only = NULL;
    const char *name = NULL;

    if (!rpc_parse(params, error, OPTIONAL("name", &name)) ||
        (name && !(only = nvme_drive_find(name, error))))
        return NULL;

    json_t *list = json_array();
    TAILQ_FOREACH (drive, &nvme_drives, link)
        if (!only || drive == only)
            json_array_append_new(list, describe_drive(drive));
    return list;
}

static int read_health(struct nvme_drive *drive, union nvme_health *health, struct error *error)
{
    CONTROL_AWAY("the drive");
    return nvme_controller_health(drive->controller, health, error);
}

/**
 * Read a drive's health log.
 *
 * @returns dict[str, Any]: the health log, under SPDK's names. Counts stop at 2^63 - 1
 */
RPC_METHOD_THAT(RPC_USES, bdev_nvme_get_controller_health_info)
{
    static const char *const counters[NVME_HEALTH_COUNTERS] = {
        "data_units_read",      "data_units_written", "host_read_commands", "host_write_commands",
        "controller_busy_time", "power_cycles",       "power_on_hours",     "unsafe_shutdowns",
        "media_errors",         "num_err_log_entries"};
    union nvme_health health;
    struct nvme_drive *drive;
    const char *name;

    if (!rpc_parse(params, error, REQUIRED("name", &name)) ||
        !(drive = nvme_drive_find(name, error)) || read_health(drive, &health, error) < 0)
        return NULL;

    json_t *sensors = json_array();
    for (unsigned i = 0; i < ARRAY_SIZE(health.sensors_kelvin); i++)
        if (health.sensors_kelvin[i])
            json_array_append_new(sensors,
                                  json_integer(health.sensors_kelvin[i] - KELVIN_AT_0_CELSIUS));
    json_t *result =
        json_pack("{ss si so}", "traddr", drive->controller->device->address, "temperature_celsius",
                  health.kelvin - KELVIN_AT_0_CELSIUS, "temperature_sensor_celsius", sensors);
    json_object_update_new(result, describe_identity(&drive->controller->identity));
    set_count(result, "critical_warning", health.critical_warning);
    set_count(result, "available_spare_percentage", health.spare_percent);
    set_count(result, "available_spare_threshold_percentage", health.spare_threshold_percent);
    set_count(result, "percentage_used", health.used_percent);
    for (unsigned i = 0; i < NVME_HEALTH_COUNTERS; i++)
        set_count(result, counters[i], health.counters[i]);
    set_count(result, "warning_temperature_time_minutes", health.warning_minutes);
    set_count(result, "critical_composite_temperature_time_minutes", health.critical_minutes);
    return result;
}

static bool check_timeout(const char *name, uint64_t us, struct error *error)
{
    if (us == 0 || (us >= TIMEOUT_US_MIN && us <= TIMEOUT_US_MAX))
        return true;
    error_format(error, -EINVAL, "'%s' must be 0, for the default, or from %llu to %llu", name,
                 TIMEOUT_US_MIN, TIMEOUT_US_MAX);
    return false;
}

/* They tune fabrics, second paths or SPDK's own pollers. Flushes are always sent. */
#define OPTIONS_WITHOUT_EFFECT                                                                     \
    IGNORED("keep_alive_timeout_ms"), IGNORED("arbitration_burst"),                                \
        IGNORED("low_priority_weight"), IGNORED("medium_priority_weight"),                         \
        IGNORED("high_priority_weight"), IGNORED("nvme_adminq_poll_period_us"),                    \
        IGNORED("nvme_ioq_poll_period_us"), IGNORED("io_queue_requests"),                          \
        IGNORED("delay_cmd_submit"), IGNORED("retry_count"), IGNORED("transport_retry_count"),     \
        IGNORED("transport_ack_timeout"), IGNORED("ctrlr_loss_timeout_sec"),                       \
        IGNORED("reconnect_delay_sec"), IGNORED("fast_io_fail_timeout_sec"),                       \
        IGNORED("disable_auto_failback"), IGNORED("generate_uuids"), IGNORED("transport_tos"),     \
        IGNORED("nvme_error_stat"), IGNORED("rdma_srq_size"), IGNORED("io_path_stat"),             \
        IGNORED("allow_accel_sequence"), IGNORED("rdma_max_cq_size"),                              \
        IGNORED("rdma_cm_event_timeout_ms"), IGNORED("dhchap_digests"),                            \
        IGNORED("dhchap_dhgroups"), IGNORED("rdma_umr_per_io"), IGNORED("tcp_connect_timeout_ms"), \
        IGNORED("enable_flush"), IGNORED("multipath_opts")

/**
 * Set [time-outs and retries](nvme.md#methods) for all drives. An option that is left out stays as
 * it is.
 */
RPC_METHOD(bdev_nvme_set_options)
{
    const char *action = nvme_timeouts.skip_abort ? "reset" : "abort";
    uint64_t io_us = nvme_timeouts.io_ms * 1000ULL, admin_us = nvme_timeouts.admin_ms * 1000ULL;
    int32_t retries = bdev_nvme_retries;

    if (!rpc_parse(params, error, OPTIONAL("action_on_timeout", &action),
                   OPTIONAL("timeout_us", &io_us), OPTIONAL("timeout_admin_us", &admin_us),
                   OPTIONAL("bdev_retry_count", &retries), OPTIONS_WITHOUT_EFFECT))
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
    return json_true();
}

void save_nvme_options(json_t *calls)
{
    const struct nvme_timeouts *timeouts = &nvme_timeouts;

    if (timeouts->io_ms != NVME_TIMEOUT_MS_DEFAULT || timeouts->skip_abort ||
        timeouts->admin_ms != NVME_ADMIN_TIMEOUT_MS_DEFAULT ||
        bdev_nvme_retries != NVME_RETRIES_DEFAULT)
        save_call(calls, "bdev_nvme_set_options",
                  json_pack("{ss sI sI si}", "action_on_timeout",
                            timeouts->skip_abort ? "reset" : "abort", "timeout_us",
                            timeouts->io_ms * 1000LL, "timeout_admin_us",
                            timeouts->admin_ms * 1000LL, "bdev_retry_count", bdev_nvme_retries));
}

void save_nvme_drive(const char *name, json_t *calls)
{
    const struct nvme_drive *drive;

    TAILQ_FOREACH (drive, &nvme_drives, link)
        if (strcmp(drive->name, name) == 0)
            save_call(calls, "bdev_nvme_attach_controller", drive_params(drive));
}

void save_nvme_drives(json_t *calls)
{
    const struct nvme_drive *drive;

    save_nvme_options(calls);
    TAILQ_FOREACH (drive, &nvme_drives, link)
        save_call(calls, "bdev_nvme_attach_controller", drive_params(drive));
}

/* A list, because SPDK has an entry for each path. */
static json_t *describe(const struct bdev *bdev)
{
    const struct nvme_drive *drive = bdev_nvme_drive(bdev);
    const struct nvme_controller *controller = drive->controller;

    return json_pack("[{ss ss so so s{sI}}]", "controller", drive->name, "pci_address",
                     controller->device->address, "trid", describe_address(controller),
                     "ctrlr_data", describe_identity(&controller->identity), "ns_data", "id",
                     (json_int_t)bdev_nvme_nsid(bdev));
}

__attribute__((constructor)) static void register_kind(void)
{
    static struct bdev_kind kind = {&bdev_nvme_ops, describe};

    bdev_kind_register(&kind);
}
