/* The life cycle of the user-space driver's drives, and of their bdevs. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/control.h"
#include "base/dma.h"
#include "base/log.h"
#include "bdev/nvme/channel.h"

struct nvme_drive_list nvme_drives = TAILQ_HEAD_INITIALIZER(nvme_drives);
static bool follower_is_due;

static void destroy(struct bdev *bdev)
{
    free(nvme_bdev_of(bdev));
}

const struct bdev_ops bdev_nvme_ops = {"nvme", "NVMe disk", nvme_channel_submit, destroy};

const struct nvme_drive *bdev_nvme_drive(const struct bdev *bdev)
{
    return nvme_bdev_of(bdev)->drive;
}

uint32_t bdev_nvme_nsid(const struct bdev *bdev)
{
    return nvme_bdev_of(bdev)->disk.nsid;
}

struct bdev *nvme_drive_bdev(const struct nvme_drive *drive, const struct nvme_namespace *ns)
{
    struct bdev *bdev;

    bdev_foreach (bdev)
        if (bdev->ops == &bdev_nvme_ops && nvme_bdev_of(bdev)->ns == ns)
            break;
    return bdev;
}

struct nvme_drive *nvme_drive_find(const char *name, struct error *error)
{
    struct nvme_drive *drive;

    TAILQ_FOREACH (drive, &nvme_drives, link)
        if (strcmp(drive->name, name) == 0)
            return drive;
    error_format(error, -ENODEV,
                 "there is no NVMe controller '%.140s'; bdev_nvme_get_controllers lists them",
                 name);
    return NULL;
}

static int add_bdev(struct nvme_drive *drive, const struct nvme_namespace *ns, struct error *error)
{
    const struct nvme_controller *controller = drive->controller;
    struct nvme_bdev *nvme = must_alloc(sizeof(*nvme));
    struct bdev *bdev = &nvme->disk.bdev;
    char name[NAME_BYTES + 16], uuid[UUID_STR_LEN];

    *nvme = (struct nvme_bdev){.channels = drive->channels, .ns = ns, .drive = drive};
    namespace_bdev_init(&nvme->disk, &controller->identity, &ns->geometry,
                        nvme_max_transfer_bytes(controller), controller->device->numa_node);
    bdev->ops = &bdev_nvme_ops;
    bdev->limits.needs_dma = true;
    if (controller->identity.sgl)
        bdev->limits.max_segments = NVME_SEGMENTS_MAX;
    else
        bdev->limits.joint_alignment = NVME_PAGE;

    snprintf(name, sizeof(name), "%sn%u", drive->name, ns->geometry.nsid);
    /* Cheap drives all have the same identifier, but so do two ports of one drive. */
    uuid_unparse(ns->geometry.uuid, uuid);
    const struct bdev *twin = bdev_find(uuid, NULL);
    bool distinct = twin && twin->ops == &bdev_nvme_ops &&
                    strcmp(bdev_nvme_drive(twin)->controller->identity.serial,
                           controller->identity.serial) != 0;
    int rc = bdev_register(bdev, name, distinct ? NULL : ns->geometry.uuid, error);
    if (rc < 0)
        free(nvme);
    return rc;
}

/* Its predecessor may have gone only after the walk had passed it. */
static int replace_bdev(struct nvme_drive *drive, const struct nvme_namespace *ns,
                        struct error *error)
{
    const struct nvme_namespace *old;
    struct bdev *bdev;

    nvme_foreach_namespace (old, drive->controller)
        if (old->geometry.nsid == ns->geometry.nsid && load_acquire(&old->gone) &&
            (bdev = nvme_drive_bdev(drive, old)))
            bdev_remove(bdev);
    return add_bdev(drive, ns, error);
}

/* Brings the bdevs into line with the namespaces. A namespace's successor is listed after it. */
static void follow_namespaces(struct nvme_drive *drive)
{
    const struct nvme_namespace *ns, *newest_seen = drive->newest_seen;
    bool is_new = !newest_seen;
    struct error error;

    nvme_foreach_namespace (ns, drive->controller) {
        struct bdev *bdev = nvme_drive_bdev(drive, ns);
        bool gone = load_acquire(&ns->gone);
        int rc = 0;

        if (bdev && gone)
            bdev_remove(bdev);
        else if (bdev)
            rc = bdev_grow(bdev, load_relaxed(&ns->geometry.blocks) * bdev->block_size, &error);
        else if (is_new && !gone && !ns->geometry.refusal[0] &&
                 (rc = replace_bdev(drive, ns, &error)) == 0)
            drive->appeared(nvme_drive_bdev(drive, ns));
        if (rc < 0)
            log_error("NVMe controller '%s': %s", drive->name, error.text);
        is_new |= ns == newest_seen;
        drive->newest_seen = ns;
    }
}

static void *follow_drives(void *unused)
{
    control_lock();
    store_relaxed(&follower_is_due, false);
    full_barrier(); /* pairs with on_change(): a change that we miss starts another thread */
    for (struct nvme_drive *drive = TAILQ_FIRST(&nvme_drives), *next; drive; drive = next) {
        next = TAILQ_NEXT(drive, link);
        if (load_acquire(&drive->controller->state) == NVME_REMOVED)
            nvme_drive_detach(drive);
        else
            follow_namespaces(drive);
    }
    control_unlock();
    return NULL;
}

/*
 * A controller's thread must not wait for the control lock, so a short-lived one does. Nobody
 * waits for that one, and it holds on to no drive until it has the lock.
 */
static void on_change(void)
{
    pthread_t thread;

    if (__atomic_exchange_n(&follower_is_due, true, __ATOMIC_SEQ_CST))
        return;
    if (pthread_create(&thread, NULL, follow_drives, NULL) == 0) {
        pthread_detach(thread);
        return;
    }
    store_release(&follower_is_due, false);
    log_error("cannot start a thread to follow a change of an NVMe drive; reset or detach it");
}

static int add_first_bdevs(struct nvme_drive *drive, struct error *error)
{
    const struct nvme_namespace *ns, *refused = NULL;
    unsigned served = 0;

    nvme_foreach_namespace (ns, drive->controller) {
        drive->newest_seen = ns;
        if (load_acquire(&ns->gone))
            continue;
        if (ns->geometry.refusal[0])
            refused = ns;
        else if (add_bdev(drive, ns, error) < 0)
            return error->code;
        else
            served++;
    }
    if (refused && !served)
        return fail(
            error, -ENOTSUP, "drive %s has nothing to serve: namespace %u is refused, as %s",
            drive->controller->device->address, refused->geometry.nsid, refused->geometry.refusal);
    /* Last, so that guests cannot use up the locked memory that the bounce buffers need. */
    return dma_map_all(error);
}

static int check_unused(const char *name, const char *address, struct error *error)
{
    const struct nvme_drive *other;

    TAILQ_FOREACH (other, &nvme_drives, link) {
        if (strcmp(other->name, name) == 0)
            return fail(error, -EEXIST, "there is already an NVMe controller '%s'", name);
        if (strcmp(other->controller->device->address, address) == 0)
            return fail(error, -EEXIST, "drive %s is already attached, as '%s'", address,
                        other->name);
    }
    return 0;
}

int nvme_drive_attach(const char *name, const char *address_text,
                      void (*appeared)(struct bdev *bdev), struct nvme_drive **attached,
                      struct error *error)
{
    char address[PCI_ADDRESS_BYTES];
    struct nvme_controller *controller;
    struct nvme_device *device;
    int rc;

    if ((rc = name_check("NVMe controller", name, error)) < 0 ||
        (rc = pci_address_parse(address_text, address, error)) < 0 ||
        (rc = check_unused(name, address, error)) < 0 ||
        (rc = nvme_vfio_open(address, &device, error)) < 0 ||
        (rc = nvme_controller_open(device, on_change, &controller, error)) < 0)
        return rc;

    struct nvme_drive *drive = must_alloc(sizeof(*drive));
    snprintf(drive->name, sizeof(drive->name), "%s", name);
    drive->controller = controller;
    drive->channels = nvme_channels_start(controller);
    drive->appeared = appeared;
    TAILQ_INSERT_TAIL(&nvme_drives, drive, link);
    if ((rc = add_first_bdevs(drive, error)) < 0) {
        nvme_drive_detach(drive);
        return rc;
    }
    log_info("drive %s (%s, serial number %s) is attached as '%s'", address,
             controller->identity.model, controller->identity.serial, name);
    *attached = drive;
    return 0;
}

void nvme_drive_detach(struct nvme_drive *drive)
{
    const struct nvme_namespace *ns;
    struct bdev *bdev;

    nvme_foreach_namespace (ns, drive->controller)
        if ((bdev = nvme_drive_bdev(drive, ns)))
            bdev_remove(bdev);
    nvme_channels_stop(drive->channels);
    nvme_controller_close(drive->controller);
    TAILQ_REMOVE(&nvme_drives, drive, link);
    free(drive);
}

void nvme_drives_detach_all(void)
{
    for (struct nvme_drive *drive = TAILQ_FIRST(&nvme_drives), *next; drive; drive = next) {
        next = TAILQ_NEXT(drive, link);
        nvme_drive_detach(drive);
    }
}

int nvme_drive_reset(struct nvme_drive *drive, struct error *error)
{
    int rc = nvme_controller_reset(drive->controller, error);

    follow_namespaces(drive);
    return rc;
}
