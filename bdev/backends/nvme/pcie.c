/* Drives on PCIe. */
#include <string.h>

#include "base/control.h"
#include "base/dma.h"
#include "base/fd_deps.h"
#include "base/log.h"
#include "bdev/backends/nvme/channel.h"

const struct bdev_ops bdev_nvme_ops = {"nvme", "NVMe disk", nvme_channel_submit, nvme_bdev_destroy};

static void init_bdev(struct nvme_bdev *nvme)
{
    const struct nvme_controller *controller = nvme->drive->controller;

    namespace_bdev_init(&nvme->disk, &controller->identity, &nvme->ns->geometry,
                        nvme_max_transfer_bytes(controller), controller->device->numa_node);
    nvme->channels = nvme->drive->channels;
    nvme->disk.bdev.ops = &bdev_nvme_ops;
    nvme->disk.bdev.awaited_fd = FD_DEP_PROCESS;
}

static bool is_removed(const struct nvme_drive *drive)
{
    return load_acquire(&drive->controller->state) == NVME_REMOVED;
}

static int reset(struct nvme_drive *drive, struct error *error)
{
    CONTROL_UNLOCKED("the drive to reset");
    return nvme_controller_reset(drive->controller, error);
}

static void close_drive(struct nvme_drive *drive)
{
    if (drive->channels)
        nvme_channels_stop(drive->channels);
    if (drive->options.pin_guest_memory)
        dma_pinning_end();
    CONTROL_UNLOCKED("the drive to shut down");
    nvme_controller_close(drive->controller);
}

static const struct nvme_transport transport = {init_bdev, is_removed, reset, close_drive};

int nvme_claim_bus(struct error *error)
{
    return control_claim("bus", "PCIe", error);
}

uint64_t nvme_drive_copies(const struct nvme_drive *drive)
{
    uint64_t copies = 0;

    for (unsigned i = 0; i < reactor_count; i++)
        copies += load_relaxed(&drive->channels[i].copies);
    return copies;
}

int nvme_drive_check_unused(const char *address, struct error *error)
{
    const struct nvme_drive *other;

    TAILQ_FOREACH (other, &nvme_drives, link)
        if (other->controller && strcmp(other->title, address) == 0)
            return fail(error, -EEXIST, "drive %s is already attached, as '%s'", address,
                        other->name);
    return 0;
}

static void mark_doubles(struct nvme_drive *drive)
{
    struct nvme_drive *other;

    TAILQ_FOREACH (other, &nvme_drives, link)
        if (other != drive && other->controller &&
            drive_identity_matches(&other->record.identity, &drive->record.identity))
            other->record.has_double = drive->record.has_double = true;
}

static int start(struct nvme_drive *drive, const struct nvme_attachment *attachment,
                 struct error *error)
{
    const struct nvme_drive_record *expected = &attachment->expected;
    int rc;

    drive->record.has_double = expected->has_double;
    if (expected->has_cache)
        nvme_controller_take_over(drive->controller, expected->cache);
    if (attachment->options.pin_guest_memory && (rc = dma_pinning_begin(error)) < 0)
        return rc;
    drive->options = attachment->options;
    if (!(drive->channels =
              nvme_channels_start(drive->controller, drive->options.pin_guest_memory)))
        return fail(error, -ENOMEM, "no memory is left for NVMe controller '%s'", drive->name);
    if ((rc = nvme_drive_add_bdevs(drive, error)) < 0 || (rc = dma_map_all(error)) < 0)
        return rc;
    mark_doubles(drive);
    return 0;
}

int nvme_drive_attach_with(const struct nvme_attachment *attachment, struct nvme_drive **attached,
                           struct error *error)
{
    const struct nvme_drive_record *expected = &attachment->expected;
    const char *name = attachment->name;
    char address[PCI_ADDRESS_BYTES];
    struct drive_search search = {.address = address,
                                  .wanted = *expected->identity.serial ? &expected->identity : NULL,
                                  .only_there = expected->has_double,
                                  .is_repeated = attachment->is_repeated,
                                  .check_unused = nvme_drive_check_unused,
                                  .quirks = attachment->options.quirks,
                                  .changed = nvme_drive_on_change};
    struct nvme_controller *controller;
    int rc;

    if ((rc = pci_address_parse(attachment->address, address, error)) < 0 ||
        (rc = nvme_drive_claim_name(name, error)) < 0 || (rc = nvme_claim_bus(error)) < 0 ||
        (rc = drive_search(&search, &controller, error)) < 0)
        return rc;

    struct nvme_drive *drive = nvme_drive_new(name, &expected->identity, attachment->appeared);
    drive->transport = &transport;
    drive->controller = controller;
    drive->title = controller->device->address;
    drive->identity = &controller->identity;
    drive->namespaces = &controller->namespaces;
    memcpy(drive->given_address, address, sizeof(address));
    if ((rc = start(drive, attachment, error)) < 0) {
        nvme_drive_detach(drive);
        return rc;
    }
    if (strcmp(address, controller->device->address) != 0)
        log_warning("the drive of NVMe controller '%s' has moved from %s to %s", name, address,
                    controller->device->address);
    log_info("drive %s (%s, serial number %s) is attached as '%s'", controller->device->address,
             controller->identity.model, controller->identity.serial, name);
    *attached = drive;
    return 0;
}

int nvme_drive_attach(const char *name, const char *address, void (*appeared)(struct bdev *bdev),
                      struct nvme_drive **attached, struct error *error)
{
    return nvme_drive_attach_with(&(struct nvme_attachment){name, address, .appeared = appeared},
                                  attached, error);
}
