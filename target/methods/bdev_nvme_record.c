/* A drive's options and its record, as they are saved. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/host_id.h"
#include "base/log.h"
#include "target/methods/bdev_nvme.h"
#include "target/methods/kinds.h"
#include "target/objects/commit.h"
#include "target/objects/guard.h"
#include "target/objects/sync.h"

#define NAMESPACES_MAX 65536

bool parse_quirks(json_t *names, unsigned *quirks, struct error *error)
{
    bool valid = !names || json_is_array(names);
    char all[NVME_QUIRKS * 32] = "";
    json_t *name;
    size_t index;

    *quirks = 0;
    json_array_foreach (names, index, name) {
        unsigned bit = 0;

        while (bit < NVME_QUIRKS &&
               strcmp(json_string_value(name) ?: "", nvme_quirk_names[bit]) != 0)
            bit++;
        valid &= bit < NVME_QUIRKS;
        *quirks |= BIT(bit);
    }
    if (valid)
        return true;
    for (unsigned bit = 0; bit < NVME_QUIRKS; bit++)
        snprintf(all + strlen(all), sizeof(all) - strlen(all), " %s", nvme_quirk_names[bit]);
    error_format(error, -EINVAL, "'quirks' must be a list of these:%s", all);
    return false;
}

json_t *quirks_to_json(unsigned quirks)
{
    json_t *names = json_array();

    for (unsigned bit = 0; bit < NVME_QUIRKS; bit++)
        if (quirks & BIT(bit))
            json_array_append_new(names, json_string(nvme_quirk_names[bit]));
    return names;
}

static bool parse_namespace(json_t *saved, struct drive_identity *identity, struct error *error)
{
    struct namespace_identity ns;
    const char *uuid, *eui64;

    if (!rpc_parse(saved, error, REQUIRED("nsid", &ns.nsid), REQUIRED("uuid", &uuid),
                   REQUIRED("eui64", &eui64)) ||
        !parse_uuid(uuid, ns.uuid, error))
        return false;
    ns.eui64 = __builtin_bswap64(strtoull(eui64, NULL, 16));
    drive_identity_put(identity, ns);
    return true;
}

bool parse_drive_record(const char *serial, json_t *saved, struct nvme_drive_record *record,
                        struct error *error)
{
    json_t *namespaces = NULL, *ns;
    const char *boot = NULL;
    size_t index;

    *record = (struct nvme_drive_record){0};
    if (serial && strlen(serial) >= sizeof(record->identity.serial)) {
        error_format(error, -EINVAL, "'serial_number' has at most 20 characters");
        return false;
    }
    snprintf(record->identity.serial, sizeof(record->identity.serial), "%s", serial ?: "");
    if (!rpc_parse(saved, error, OPTIONAL("namespaces", &namespaces),
                   OPTIONAL("has_double", &record->has_double), OPTIONAL("boot_id", &boot),
                   OPTIONAL("power_cycles", &record->cache.power_cycles),
                   OPTIONAL("unsafe_shutdowns", &record->cache.unsafe_shutdowns),
                   OPTIONAL("cache_in_doubt", &record->cache.in_doubt)))
        return false;
    if ((saved && !json_is_object(saved)) || (namespaces && !json_is_array(namespaces)) ||
        json_array_size(namespaces) > NAMESPACES_MAX) {
        error_format(error, -EINVAL, "'record' is not as the saved state has it");
        return false;
    }
    /* Guests outlive the daemon, but not the host. A boot id that is unknown may be this one. */
    record->has_cache = boot && (!*boot || !*boot_id() || strcmp(boot, boot_id()) == 0);
    json_array_foreach (namespaces, index, ns)
        if (!parse_namespace(ns, &record->identity, error))
            return false;
    return true;
}

static json_t *record_to_json(const struct nvme_drive_record *record)
{
    json_t *namespaces = json_array();

    for (unsigned i = 0; i < record->identity.count; i++) {
        const struct namespace_identity *ns = &record->identity.namespaces[i];

        json_array_append_new(namespaces,
                              json_pack("{sI so so}", "nsid", (json_int_t)ns->nsid, "uuid",
                                        uuid_to_json(ns->uuid), "eui64",
                                        json_sprintf("%016" PRIx64, __builtin_bswap64(ns->eui64))));
    }

    json_t *saved =
        json_pack("{so sb}", "namespaces", namespaces, "has_double", record->has_double);
    if (record->has_cache)
        json_object_update_new(saved,
                               json_pack("{ss sI sI sb}", "boot_id", boot_id(), "power_cycles",
                                         (json_int_t)record->cache.power_cycles, "unsafe_shutdowns",
                                         (json_int_t)record->cache.unsafe_shutdowns,
                                         "cache_in_doubt", record->cache.in_doubt));
    return saved;
}

/* The address stays as it was given, so that a file which declares it still agrees. */
json_t *drive_params(const struct nvme_drive *drive)
{
    json_t *params = drive->tcp ? tcp_drive_params(drive)
                                : json_pack("{ss ss ss}", "name", drive->name, "trtype", "PCIe",
                                            "traddr", drive->given_address);

    if (drive->options.pin_guest_memory)
        json_object_set_new(params, "pin_guest_memory", json_true());
    if (drive->options.quirks)
        json_object_set_new(params, "quirks", quirks_to_json(drive->options.quirks));
    if (saving_state || (drive->controller && strcmp(drive->given_address, drive->title) != 0))
        json_object_set_new(params, "serial_number", json_string(drive->record.identity.serial));
    if (saving_state)
        json_object_set_new(params, "record", record_to_json(&drive->record));
    return params;
}

/* A drive that has failed must still be so after a restart, though no call has come in between. */
static void on_changed(const char *name)
{
    if (name)
        objects_touch(SUBJECT_DRIVE, name);
    objects_commit_found(true);
}

/* The disks that were on a namespace must not get its successor. */
static void on_replaced(const struct bdev *bdev)
{
    struct error error;

    objects_sync(true);
    if (forget_bdev(bdev->name, &error) < 0)
        log_error("%s", error.text);
}

__attribute__((constructor)) static void watch_drives(void)
{
    nvme_drive_observer = (struct nvme_drive_observer){on_changed, on_replaced};
}
