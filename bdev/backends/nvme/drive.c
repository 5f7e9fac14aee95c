/* The life cycle of the user-space driver's drives, and of their bdevs. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/control.h"
#include "base/log.h"
#include "bdev/backends/nvme/drive.h"

#define BUSY_RETRY_NS (100 * NS_PER_MS)

struct nvme_drive_list nvme_drives = TAILQ_HEAD_INITIALIZER(nvme_drives);
struct nvme_drive_observer nvme_drive_observer;
static bool follower_is_due;

void nvme_bdev_destroy(struct bdev *bdev)
{
    free(nvme_bdev_of(bdev));
}

static const struct nvme_bdev *if_nvme(const struct bdev *bdev)
{
    return bdev->ops == &bdev_nvme_ops || bdev->ops == &bdev_nvme_tcp_ops ? nvme_bdev_of(bdev)
                                                                          : NULL;
}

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
        if (if_nvme(bdev) && nvme_bdev_of(bdev)->ns == ns)
            break;
    return bdev;
}

struct nvme_drive *nvme_drive_find(const char *name, struct error *error)
{
    struct nvme_drive *drive;

    TAILQ_FOREACH (drive, &nvme_drives, link)
        if (strcmp(drive->name, name) == 0)
            return control_claim("drive", name, error) < 0 ? NULL : drive;
    error_format(error, -ENODEV,
                 "there is no NVMe controller '%.140s'; bdev_nvme_get_controllers lists them",
                 name);
    return NULL;
}

static int claim_bdevs(const struct nvme_drive *drive, struct error *error)
{
    const struct nvme_namespace *ns;
    struct bdev *bdev;

    nvme_namespaces_foreach (ns, drive->namespaces)
        if ((bdev = nvme_drive_bdev(drive, ns)) && bdev_claim(bdev, error) < 0)
            return error->code;
    return 0;
}

int nvme_drive_claim_all(const struct nvme_drive *drive, struct error *error)
{
    return claim_bdevs(drive, error) ?: drive->controller ? nvme_claim_bus(error) : 0;
}

/*
 * The disks that were saved for a namespace must not get another one. If we see that one go, they
 * lose their bdev, and its successor is served.
 */
static bool is_stranger(const struct nvme_drive *drive, const struct nvme_namespace *ns)
{
    const struct drive_identity *known = &drive->record.identity;
    const struct nvme_namespace *old;

    nvme_namespaces_foreach (old, drive->namespaces)
        if (old->geometry.nsid == ns->geometry.nsid &&
            !drive_identity_excludes(known, namespace_identity_of(&old->geometry)))
            return false;
    return true;
}

const char *nvme_drive_refusal(const struct nvme_drive *drive, const struct nvme_namespace *ns)
{
    if (ns->geometry.refusal[0])
        return ns->geometry.refusal;
    return is_stranger(drive, ns) ? "it is not the namespace that was saved; to accept it, detach "
                                    "the drive and attach it again"
                                  : NULL;
}

void nvme_drive_update_record(struct nvme_drive *drive)
{
    const struct nvme_controller *controller = drive->controller;
    struct nvme_drive_record *record = &drive->record;
    const struct nvme_namespace *ns;

    memcpy(record->identity.serial, drive->identity->serial, sizeof(record->identity.serial));
    nvme_namespaces_foreach (ns, drive->namespaces)
        if (nvme_drive_bdev(drive, ns))
            drive_identity_put(&record->identity, namespace_identity_of(&ns->geometry));
    if (!controller)
        return;
    record->has_cache = controller->identity.volatile_cache;
    record->cache = nvme_controller_cache(controller);
}

/* A drive with two ports would otherwise be served twice. */
static int check_single_path(const struct nvme_drive *drive, const struct nvme_geometry *geometry,
                             struct error *error)
{
    const struct nvme_identity *identity = drive->identity;
    const struct bdev *bdev;

    if (!(identity->has_siblings || drive->tcp) ||
        (uuid_is_null(geometry->uuid) && !geometry->eui64))
        return 0;
    bdev_foreach (bdev) {
        const struct nvme_bdev *other = if_nvme(bdev);

        if (other && other->disk.nsid == geometry->nsid &&
            strcmp(other->drive->identity->serial, identity->serial) == 0 &&
            uuid_compare(other->ns->geometry.uuid, geometry->uuid) == 0 &&
            other->ns->geometry.eui64 == geometry->eui64)
            return fail(error, -EEXIST, "namespace %u of drive %s is bdev '%s', by another port",
                        geometry->nsid, drive->title, bdev->name);
    }
    return 0;
}

static int add_bdev(struct nvme_drive *drive, const struct nvme_namespace *ns, struct error *error)
{
    const struct nvme_controller *controller = drive->controller;
    char name[NAME_BYTES + 16], uuid[UUID_STR_LEN];
    int rc = check_single_path(drive, &ns->geometry, error);

    if (rc < 0)
        return rc;

    struct nvme_bdev *nvme = must_alloc(sizeof(*nvme));
    *nvme = (struct nvme_bdev){.ns = ns, .drive = drive};
    drive->transport->init_bdev(nvme);

    snprintf(name, sizeof(name), "%sn%u", drive->name, ns->geometry.nsid);
    uuid_unparse(ns->geometry.uuid, uuid);
    bool shared =
        (controller && controller->quirks & NVME_QUIRK_SHARED_IDENTIFIERS) || bdev_find(uuid, NULL);
    if ((rc = bdev_register(&nvme->disk.bdev, name, shared ? NULL : ns->geometry.uuid, error)) < 0)
        free(nvme);
    return rc;
}

/* Its predecessor may have gone only after the walk had passed it. */
static int replace_bdev(struct nvme_drive *drive, const struct nvme_namespace *ns,
                        struct error *error)
{
    const struct nvme_namespace *old;
    struct bdev *bdev;

    nvme_namespaces_foreach (old, drive->namespaces)
        if (old->geometry.nsid == ns->geometry.nsid && load_acquire(&old->gone) &&
            (bdev = nvme_drive_bdev(drive, old)))
            bdev_remove(bdev);
    return add_bdev(drive, ns, error);
}

static void announce(struct nvme_drive *drive, const struct nvme_namespace *ns)
{
    if (nvme_drive_observer.replaced &&
        drive_identity_excludes(&drive->record.identity, namespace_identity_of(&ns->geometry)))
        nvme_drive_observer.replaced(nvme_drive_bdev(drive, ns));
    drive->appeared(nvme_drive_bdev(drive, ns));
}

/* Brings the bdevs into line with the namespaces. A namespace's successor is listed after it. */
static void follow_namespaces(struct nvme_drive *drive)
{
    const struct nvme_namespace *ns, *newest_seen = drive->newest_seen;
    bool is_new = !newest_seen;
    struct error error;

    nvme_namespaces_foreach (ns, drive->namespaces) {
        struct bdev *bdev = nvme_drive_bdev(drive, ns);
        bool gone = load_acquire(&ns->gone);
        int rc = 0;

        if (bdev && gone)
            bdev_remove(bdev);
        else if (bdev)
            rc = bdev_grow(bdev, load_relaxed(&ns->geometry.blocks) * bdev->block_size, &error);
        else if (is_new && !gone && !nvme_drive_refusal(drive, ns) &&
                 (rc = replace_bdev(drive, ns, &error)) == 0)
            announce(drive, ns);
        if (rc < 0)
            log_error("NVMe controller '%s': %s", drive->name, error.text);
        is_new |= ns == newest_seen;
        drive->newest_seen = ns;
    }
}

/* In a task. Fails only if something is claimed. */
static int follow_drive(const char *name, struct error *error)
{
    struct nvme_drive *drive = nvme_drive_find(name, error);

    if (!drive)
        return error->code == -ENODEV ? 0 : error->code;

    bool removed = drive->transport->is_removed(drive);
    int rc = removed ? nvme_drive_claim_all(drive, error) : claim_bdevs(drive, error);
    if (rc == 0 && removed) {
        nvme_drive_detach(drive);
    } else if (rc == 0) {
        follow_namespaces(drive);
        nvme_drive_update_record(drive);
    }
    return rc;
}

/* By name, since the list may change during each wait. Returns whether any was busy. */
static bool follow_each_drive(void)
{
    const struct nvme_drive *drive;
    struct control_task task;
    struct error error;
    unsigned count = 0;
    bool busy = false;

    TAILQ_FOREACH (drive, &nvme_drives, link)
        count++;

    char(*names)[NAME_BYTES] = must_alloc((count + 1) * sizeof(*names));
    count = 0;
    TAILQ_FOREACH (drive, &nvme_drives, link)
        memcpy(names[count++], drive->name, NAME_BYTES);
    for (unsigned i = 0; i < count && !control_is_claimed("daemon", ""); i++) {
        control_task_begin(&task, "a change of the drive");
        int rc = follow_drive(names[i], &error);
        if (nvme_drive_observer.changed)
            nvme_drive_observer.changed(rc == 0 ? names[i] : NULL);
        control_task_end();
        busy |= rc < 0;
    }
    free(names);
    return busy;
}

static void *follow_drives(void *unused)
{
    control_lock();
    store_relaxed(&follower_is_due, false);
    full_barrier(); /* pairs with nvme_drive_on_change(): a change that we miss starts another
                       thread */
    /* Of those that find a drive busy, one stays to try again. */
    while (follow_each_drive() && !__atomic_exchange_n(&follower_is_due, true, __ATOMIC_SEQ_CST)) {
        for (uint64_t due = clock_ns() + BUSY_RETRY_NS; clock_ns() < due;)
            control_wait_until(due);
        store_relaxed(&follower_is_due, false);
        full_barrier();
    }
    control_unlock();
    return NULL;
}

/*
 * A controller's thread must not wait for the control lock, so a short-lived one does. Nobody
 * waits for that one, and it holds on to no drive until it has the lock.
 */
void nvme_drive_on_change(void)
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

int nvme_drive_add_bdevs(struct nvme_drive *drive, struct error *error)
{
    const struct nvme_namespace *ns, *refused = NULL;
    unsigned served = 0;

    nvme_namespaces_foreach (ns, drive->namespaces) {
        drive->newest_seen = ns;
        if (load_acquire(&ns->gone))
            continue;
        if (ns->geometry.refusal[0])
            refused = ns;
        else if (is_stranger(drive, ns))
            log_error("drive %s: namespace %u is not served: %s", drive->title, ns->geometry.nsid,
                      nvme_drive_refusal(drive, ns));
        else if (add_bdev(drive, ns, error) < 0)
            return error->code;
        else
            served++;
    }
    if (refused && !served)
        return fail(error, -ENOTSUP,
                    "drive %s has nothing to serve: namespace %u is refused, as %s", drive->title,
                    refused->geometry.nsid, refused->geometry.refusal);
    nvme_drive_update_record(drive);
    return 0;
}

int nvme_drive_claim_name(const char *name, struct error *error)
{
    int rc = name_check("NVMe controller", name, error) ?: control_claim("drive", name, error);

    if (rc == 0 && nvme_drive_find(name, error))
        return fail(error, -EEXIST, "there is already an NVMe controller '%s'", name);
    return rc;
}

struct nvme_drive *nvme_drive_new(const char *name, const struct drive_identity *expected,
                                  void (*appeared)(struct bdev *bdev))
{
    struct nvme_drive *drive = must_alloc(sizeof(*drive));

    snprintf(drive->name, sizeof(drive->name), "%s", name);
    drive->appeared = appeared;
    for (unsigned i = 0; i < expected->count; i++)
        drive_identity_put(&drive->record.identity, expected->namespaces[i]);
    TAILQ_INSERT_TAIL(&nvme_drives, drive, link);
    return drive;
}

void nvme_drive_detach(struct nvme_drive *drive)
{
    const struct nvme_namespace *ns;
    struct bdev *bdev;

    if (drive->tcp)
        nvme_tcp_controller_fail_fast(drive->tcp);
    nvme_namespaces_foreach (ns, drive->namespaces)
        if ((bdev = nvme_drive_bdev(drive, ns)))
            bdev_remove(bdev);
    TAILQ_REMOVE(&nvme_drives, drive, link);
    drive->transport->close(drive);
    drive_identity_clear(&drive->record.identity);
    free(drive);
}

void nvme_drives_detach_all(void)
{
    for (struct nvme_drive *drive = TAILQ_FIRST(&nvme_drives), *next; drive; drive = next) {
        next = TAILQ_NEXT(drive, link);
        nvme_drive_detach(drive);
    }
    drive_searches_forget();
}

BDEV_MODULE(.stop = nvme_drives_detach_all)

int nvme_drive_reset(struct nvme_drive *drive, struct error *error)
{
    struct error busy;
    int rc = drive->transport->reset(drive, error);

    /* A reset may be just what a call that has one of the bdevs is waiting for. */
    if (claim_bdevs(drive, &busy) == 0)
        follow_namespaces(drive);
    else
        nvme_drive_on_change();
    nvme_drive_update_record(drive);
    if (nvme_drive_observer.changed)
        nvme_drive_observer.changed(drive->name);
    return rc;
}
