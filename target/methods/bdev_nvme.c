/* Methods for the user-space NVMe driver. */
#include <string.h>
#include <strings.h>

#include "base/control.h"
#include "target/methods/bdev_nvme.h"
#include "target/methods/kinds.h"
#include "target/objects/sync.h"

/** @section NVMe drives (nvme.md) */

#define KELVIN_AT_0_CELSIUS 273

void announce_namespace(struct bdev *bdev)
{
    json_decref(announce_bdev(bdev));
}

void append_bdev_names(const struct nvme_drive *drive, bool are_new, json_t *names)
{
    const struct nvme_namespace *ns;
    struct bdev *bdev;

    nvme_namespaces_foreach (ns, drive->namespaces)
        if ((bdev = nvme_drive_bdev(drive, ns)))
            json_array_append_new(names, are_new ? announce_bdev(bdev) : json_string(bdev->name));
}

static int attach(const char *type, const struct tcp_params *tcp,
                  struct nvme_attachment *attachment, struct nvme_drive **drive,
                  struct error *error)
{
    const struct nvme_drive_options *options = &attachment->options;

    if (strcasecmp(type, "tcp") == 0)
        return options->pin_guest_memory || options->quirks
                   ? fail(error, -EINVAL, "'pin_guest_memory' and 'quirks' are only for PCIe")
                   : attach_tcp(attachment->name, tcp, &attachment->expected.identity, drive,
                                error);
    if (strcasecmp(type, "pcie") != 0)
        return fail(error, -EINVAL, "trtype '%.40s' is not supported: only PCIe and TCP are", type);
    /* SPDK saves the other parameters of fabrics for PCIe too. */
    if (tcp->hdgst || tcp->ddgst || tcp->other_paths)
        return fail(error, -EINVAL, "'%s' is not supported on PCIe",
                    tcp->hdgst   ? "hdgst"
                    : tcp->ddgst ? "ddgst"
                                 : "other_paths");
    attachment->address = tcp->traddr;
    return nvme_drive_attach_with(attachment, drive, error);
}

/**
 * Take the drive at a PCI address, which is bound to vfio-pci, or connect to a subsystem
 * [over TCP](nvme-tcp.md). With the name of such a subsystem, add a path to it.
 *
 * With `serial_number`, take only that drive, wherever it is. `pin_guest_memory` saves a copy, and
 * corrupts the data of a VM that gives memory back, as by a balloon.
 *
 * @param trtype: `PCIe` or `TCP`
 * @param quirks (list of strings)
 * @param other_paths (list): Each has `traddr`, and may have `trsvcid`, `adrfam` and `hostaddr`
 * @param record (object): For the saved state
 * @returns list[str]: the bdevs' names
 * @python name, traddr, *, trtype="PCIe"
 */
RPC_METHOD(bdev_nvme_attach_controller)
{
    struct nvme_attachment attachment = {.is_repeated = restoring_state,
                                         .appeared = announce_namespace};
    struct tcp_params tcp = {.multipath = "failover", .timeouts = tcp_defaults.timeouts};
    json_t *quirks = NULL, *record = NULL;
    const char *type, *serial = NULL;
    struct nvme_drive *drive;

    if (!rpc_parse(params, error, REQUIRED("name", &attachment.name), REQUIRED("trtype", &type),
                   REQUIRED("traddr", &tcp.traddr), OPTIONAL("serial_number", &serial),
                   OPTIONAL("pin_guest_memory", &attachment.options.pin_guest_memory),
                   OPTIONAL("quirks", &quirks), OPTIONAL("record", &record), TCP_PATH_PARAMS(tcp),
                   OPTIONAL("subnqn", &tcp.subnqn), OPTIONAL("hostnqn", &tcp.hostnqn),
                   OPTIONAL("hdgst", &tcp.hdgst), OPTIONAL("ddgst", &tcp.ddgst),
                   TCP_TIMEOUT_PARAMS(tcp.timeouts), OPTIONAL("multipath", &tcp.multipath),
                   OPTIONAL("other_paths", &tcp.other_paths), OPTIONAL("hostsvcid", &tcp.hostsvcid),
                   ONLY_OFF("prchk_reftag"), ONLY_OFF("prchk_guard"),
                   ONLY_OFF("allow_unrecognized_csi"), ONLY_OFF("psk"), ONLY_OFF("dhchap_key"),
                   ONLY_OFF("dhchap_ctrlr_key"), IGNORED("priority"), IGNORED("multipath_opts"),
                   IGNORED("num_io_queues"), IGNORED("max_bdevs"),
                   IGNORED("fabrics_connect_timeout_us")) ||
        !parse_quirks(quirks, &attachment.options.quirks, error))
        return NULL;

    bool is_new = !nvme_drive_find(attachment.name, error);
    bool attached = parse_drive_record(serial, record, &attachment.expected, error) &&
                    attach(type, &tcp, &attachment, &drive, error) == 0;
    drive_identity_clear(&attachment.expected.identity);
    if (!attached)
        return NULL;

    json_t *names = json_array();
    append_bdev_names(drive, is_new, names);
    objects_touch(SUBJECT_DRIVE, drive->name);
    /* Others may have been found to be its doubles. */
    if (drive->controller)
        TAILQ_FOREACH (drive, &nvme_drives, link)
            objects_touch(SUBJECT_DRIVE, drive->name);
    return names;
}

static int check_address(const struct nvme_drive *drive, const char *text, struct error *error)
{
    char address[PCI_ADDRESS_BYTES];
    int rc = text ? pci_address_parse(text, address, error) : 0;

    if (rc == 0 && text && strcmp(address, drive->title) != 0)
        return fail(error, -ENODEV, "NVMe controller '%s' is drive %s, not %s", drive->name,
                    drive->title, address);
    return rc;
}

/**
 * Remove a drive's bdevs, and shut it down. With `force`, even under a connected VM. On TCP,
 * `traddr` removes only that path, unless it is the last.
 *
 * @returns None: true. Without `force`, it is refused while a VM is connected to any namespace
 */
RPC_METHOD(bdev_nvme_detach_controller)
{
    const char *name, *type = NULL;
    const struct nvme_namespace *ns;
    struct tcp_params tcp = {0};
    struct nvme_drive *drive;
    unsigned path_count = 1;
    const struct bdev *bdev;
    bool force = false;

    if (!rpc_parse(params, error, REQUIRED("name", &name), OPTIONAL("trtype", &type),
                   OPTIONAL("traddr", &tcp.traddr), OPTIONAL("force", &force), TCP_PATH_PARAMS(tcp),
                   OPTIONAL("subnqn", &tcp.subnqn), ONLY_OFF("hostsvcid")) ||
        !(drive = nvme_drive_find(name, error)))
        return NULL;
    if (type && strcasecmp(type, drive->tcp ? "TCP" : "PCIe") != 0)
        return rpc_true_unless(fail(error, -EINVAL, "NVMe controller '%s' is on %s, not '%.40s'",
                                    name, drive->tcp ? "TCP" : "PCIe", type));

    int path = drive->tcp ? find_tcp_path(drive, &tcp, &path_count, error)
                          : check_address(drive, tcp.traddr, error);
    if (path < 0)
        return NULL;
    if (path_count > 1) {
        objects_touch(SUBJECT_DRIVE, name);
        nvme_tcp_controller_drop_path(drive->tcp, path);
        return json_true();
    }
    if (nvme_drive_claim_all(drive, error) < 0)
        return NULL;
    nvme_namespaces_foreach (ns, drive->namespaces)
        if ((bdev = nvme_drive_bdev(drive, ns)) && bdev_check_no_vm(bdev, force, error) < 0)
            return NULL;
    objects_touch(SUBJECT_DRIVE, name);
    nvme_drive_detach(drive);
    return json_true();
}

/**
 * Reset a drive, or connect anew. Its requests wait, and are sent again.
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
    if (id > 0 && drive->controller && id != drive->controller->identity.id)
        return rpc_true_unless(fail(error, -ENODEV, "NVMe controller '%s' has cntlid %u, not %d",
                                    name, drive->controller->identity.id, id));
    return rpc_true_unless(nvme_drive_reset(drive, error));
}

static json_t *describe_address(const struct nvme_drive *drive)
{
    return drive->tcp ? describe_tcp_address(drive)
                      : json_pack("{ss ss}", "trtype", "PCIe", "traddr", drive->title);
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

    nvme_namespaces_foreach (ns, drive->namespaces) {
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

static json_t *describe_pcie_drive(const struct nvme_drive *drive)
{
    const struct nvme_controller *controller = drive->controller;
    const struct nvme_identity *identity = &controller->identity;
    enum nvme_state state = load_acquire(&controller->state);
    json_t *path = json_pack("{ss so si}", "state", nvme_state_name(state), "trid",
                             describe_address(drive), "cntlid", identity->id);
    json_t *result =
        json_pack("{s[o] sb sb si ss?}", "ctrlrs", path, "sgl", identity->sgl, "shadow_doorbells",
                  load_relaxed(&controller->queues[0]->sq.event) != NULL, "queue_depth",
                  controller->queues[0]->depth, "failure",
                  state == NVME_FAILED ? controller->failure.text : NULL);

    if (controller->device->numa_node >= 0)
        set_count(path, "numa_id", controller->device->numa_node);
    json_object_set_new(result, "quirks", quirks_to_json(controller->quirks));
    json_object_set_new(result, "pin_guest_memory", json_boolean(drive->options.pin_guest_memory));
    set_count(result, "copies", nvme_drive_copies(drive));
    set_count(result, "max_transfer_bytes", nvme_max_transfer_bytes(controller));
    set_count(result, "timeouts", load_relaxed(&controller->timeouts));
    set_count(result, "aborts", load_relaxed(&controller->aborts));
    set_count(result, "resets", load_relaxed(&controller->resets));
    return result;
}

static json_t *describe_drive(const struct nvme_drive *drive)
{
    json_t *result =
        json_pack("{ss so sb}", "name", drive->name, "namespaces", describe_namespaces(drive),
                  "volatile_write_cache", drive->identity->volatile_cache);

    json_object_update_new(result, describe_identity(drive->identity));
    json_object_update_new(result,
                           drive->tcp ? describe_tcp_drive(drive) : describe_pcie_drive(drive));
    set_count(result, "namespace_changes", load_relaxed(&drive->namespaces->changes));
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
    CONTROL_UNLOCKED("the drive");
    return drive->tcp ? nvme_tcp_controller_health(drive->tcp, health, error)
                      : nvme_controller_health(drive->controller, health, error);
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

    json_t *sensors = json_array(), *address = describe_address(drive);
    for (unsigned i = 0; i < ARRAY_SIZE(health.sensors_kelvin); i++)
        if (health.sensors_kelvin[i])
            json_array_append_new(sensors,
                                  json_integer(health.sensors_kelvin[i] - KELVIN_AT_0_CELSIUS));
    json_t *result =
        json_pack("{sO si so}", "traddr", json_object_get(address, "traddr"), "temperature_celsius",
                  health.kelvin - KELVIN_AT_0_CELSIUS, "temperature_sensor_celsius", sensors);
    json_decref(address);
    json_object_update_new(result, describe_identity(drive->identity));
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

    return json_pack("[{ss ss* so so s{sI}}]", "controller", drive->name, "pci_address",
                     drive->controller ? drive->title : NULL, "trid", describe_address(drive),
                     "ctrlr_data", describe_identity(drive->identity), "ns_data", "id",
                     (json_int_t)bdev_nvme_nsid(bdev));
}

__attribute__((constructor)) static void register_kind(void)
{
    static struct bdev_kind pcie = {&bdev_nvme_ops, describe}, tcp = {&bdev_nvme_tcp_ops, describe};

    bdev_kind_register(&pcie);
    bdev_kind_register(&tcp);
}
