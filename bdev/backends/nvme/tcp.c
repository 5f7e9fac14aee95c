/* Drives that are subsystems on NVMe/TCP. */
#include <stdlib.h>
#include <string.h>

#include "base/control.h"
#include "base/log.h"
#include "bdev/backends/nvme/tcp_channel.h"
#include "nvme/tcp/fence.h"

static void probe(struct bdev *bdev, struct bdev_finding *finding)
{
    struct nvme_tcp_controller *controller = nvme_bdev_of(bdev)->drive->tcp;
    enum nvme_tcp_state state = load_acquire(&controller->state);
    struct nvme_tcp_status status;

    nvme_tcp_controller_status(controller, &status);
    if (state == NVME_TCP_FENCED)
        bdev_finding_raise(finding, BDEV_SLOW, "target_settling",
                           "its requests wait until its NVMe/TCP target can no longer carry out "
                           "writes from before a crash");
    else if (state != NVME_TCP_LIVE && status.failure.code)
        bdev_finding_raise(finding, state == NVME_TCP_RECONNECTING ? BDEV_HUNG : BDEV_FAILED,
                           "target_away", "%.250s", status.failure.text);
}

const struct bdev_ops bdev_nvme_tcp_ops = {"nvme", "NVMe disk", nvme_tcp_channel_submit,
                                           nvme_bdev_destroy, probe};

static void init_bdev(struct nvme_bdev *nvme)
{
    const struct nvme_identity *identity = nvme->drive->identity;
    struct nvme_geometry geometry = nvme_namespace_geometry(nvme->ns);
    struct bdev *bdev = &nvme->disk.bdev;

    namespace_bdev_init(&nvme->disk, identity, &geometry,
                        MIN(identity->max_transfer_bytes, NVME_TCP_TRANSFER_BYTES_MAX), -1);
    /* The next controller may have a cache, even if this one has none. */
    nvme->disk.needless_ops &= ~BIT(BDEV_FLUSH);
    /* On a remote bdev, it is the back end that counts the zeros which are written. */
    if (bdev->limits.zeroes_by_writing) {
        bdev->limits.zeroes_by_writing = false;
        bdev->limits.max_zeroes_bytes = bdev->limits.max_transfer_bytes;
        nvme->disk.zeroes_refused = true;
    }
    nvme->tcp_channels = nvme->drive->tcp_channels;
    bdev->ops = &bdev_nvme_tcp_ops;
    bdev->remote = bdev->on_fabric = bdev->leaves_no_orphans = true;
}

static bool is_removed(const struct nvme_drive *drive)
{
    return load_acquire(&drive->tcp->state) == NVME_TCP_REMOVED;
}

static int reset(struct nvme_drive *drive, struct error *error)
{
    CONTROL_UNLOCKED("its NVMe/TCP target");
    return nvme_tcp_controller_reset(drive->tcp, error);
}

static void close_drive(struct nvme_drive *drive)
{
    nvme_tcp_channels_stop(drive->tcp_channels);
    CONTROL_UNLOCKED("its NVMe/TCP target");
    nvme_tcp_controller_close(drive->tcp);
}

static const struct nvme_transport transport = {init_bdev, is_removed, reset, close_drive};

/* Linux's target makes up a serial number whenever it is set up, so identifiers count for more. */
static int check_expected(void *context, const struct nvme_identity *identity,
                          const struct nvme_survey *survey, struct error *error)
{
    const struct nvme_tcp_attachment *attachment = context;
    const struct drive_identity *expected = attachment->expected;
    const char *nqn = attachment->settings.terms.subsystem_nqn;
    bool any_named = false, any_kept = false, any_unnamed = !expected->count;

    for (unsigned i = 0; i < expected->count; i++) {
        const struct namespace_identity *known = &expected->namespaces[i];
        const struct nvme_geometry *now = nvme_survey_find(survey, known->nsid);
        bool is_named = known->eui64 || !uuid_is_null(known->uuid);

        any_named |= is_named;
        any_unnamed |= !is_named;
        any_kept |=
            is_named && now && !drive_identity_excludes(expected, namespace_identity_of(now));
    }
    if (any_named && !any_kept)
        return fail(error, -ENODEV, "subsystem %s has none of the namespaces that were saved", nqn);
    if (any_unnamed && *expected->serial && strcmp(expected->serial, identity->serial) != 0)
        return fail(error, -ENODEV, "subsystem %s has the serial number '%s', not '%s'", nqn,
                    identity->serial, expected->serial);
    return 0;
}

static bool gives_up(void *context)
{
    const struct nvme_tcp_attachment *attachment = context;

    return attachment->gives_up && attachment->gives_up();
}

static int open_controller(struct nvme_tcp_attachment *attachment,
                           struct nvme_tcp_controller **opened, struct error *error)
{
    CONTROL_UNLOCKED("its NVMe/TCP target");
    return nvme_tcp_controller_open(
        &(struct nvme_tcp_opening){attachment->settings, attachment->paths, attachment->path_count,
                                   nvme_tcp_channel_done, nvme_drive_on_change, check_expected,
                                   .waiter = {gives_up, attachment}},
        opened, error);
}

int nvme_tcp_drive_attach(struct nvme_tcp_attachment *attachment, struct nvme_drive **attached,
                          struct error *error)
{
    struct nvme_tcp_controller *controller;
    int rc;

    if ((rc = nvme_drive_claim_name(attachment->name, error)) < 0 ||
        (rc = open_controller(attachment, &controller, error)) < 0)
        return rc;

    struct nvme_drive *drive =
        nvme_drive_new(attachment->name, attachment->expected, attachment->appeared);
    drive->transport = &transport;
    drive->tcp = controller;
    drive->title = controller->settings.terms.subsystem_nqn;
    drive->identity = &controller->identity;
    drive->namespaces = &controller->namespaces;
    drive->tcp_channels = nvme_tcp_channels_start(controller);
    if ((rc = nvme_drive_add_bdevs(drive, error)) < 0) {
        nvme_drive_detach(drive);
        return rc;
    }
    log_info("subsystem %s (%s, serial number %s) is attached as '%s'%s", drive->title,
             controller->identity.model, controller->identity.serial, drive->name,
             load_acquire(&controller->state) == NVME_TCP_FENCED
                 ? ". Its requests wait until no write from before a crash can land"
                 : "");
    *attached = drive;
    return 0;
}

/* A store that is being closed would otherwise wait for its target. */
static void fail_fast(void)
{
    const struct nvme_drive *drive;

    TAILQ_FOREACH (drive, &nvme_drives, link)
        if (drive->tcp)
            nvme_tcp_controller_fail_fast(drive->tcp);
}

BDEV_MODULE(.before_stop = fail_fast, .stop = nvme_tcp_fence_stop)
