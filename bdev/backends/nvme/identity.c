#include "bdev/backends/nvme/identity.h"
#include "base/control.h"
#include "nvme/pcie/fence.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* What a search has found in a slot, and has not taken. */
struct sighting {
    struct nvme_slot slot;
    struct drive_identity identity; /* empty for a drive that does not start */
    SLIST_ENTRY(sighting) link;
};

static SLIST_HEAD(, sighting) sightings;

static struct namespace_identity *find_namespace(const struct drive_identity *identity,
                                                 uint32_t nsid)
{
    for (unsigned i = 0; i < identity->count; i++)
        if (identity->namespaces[i].nsid == nsid)
            return &identity->namespaces[i];
    return NULL;
}

void drive_identity_put(struct drive_identity *identity, struct namespace_identity ns)
{
    struct namespace_identity *place = find_namespace(identity, ns.nsid);

    if (!place) {
        identity->namespaces = reallocarray(identity->namespaces, identity->count + 1, sizeof(ns));
        ASSERT(identity->namespaces);
        place = &identity->namespaces[identity->count++];
    }
    *place = ns;
}

void drive_identity_clear(struct drive_identity *identity)
{
    free(identity->namespaces);
    *identity = (struct drive_identity){0};
}

struct namespace_identity namespace_identity_of(const struct nvme_geometry *geometry)
{
    struct namespace_identity ns = {geometry->nsid, .eui64 = geometry->eui64};

    uuid_copy(ns.uuid, geometry->uuid);
    return ns;
}

/* New firmware may give a namespace an identifier that it lacked. */
bool drive_identity_excludes(const struct drive_identity *identity, struct namespace_identity ns)
{
    const struct namespace_identity *known = find_namespace(identity, ns.nsid);

    return known && ((known->eui64 && known->eui64 != ns.eui64) ||
                     (!uuid_is_null(known->uuid) && uuid_compare(known->uuid, ns.uuid) != 0));
}

bool drive_identity_matches(const struct drive_identity *wanted, const struct drive_identity *found)
{
    bool any_replaced = false, any_kept = false;

    for (unsigned i = 0; i < found->count; i++) {
        struct namespace_identity ns = found->namespaces[i];

        if (drive_identity_excludes(wanted, ns))
            any_replaced = true;
        else if (find_namespace(wanted, ns.nsid) && (ns.eui64 || !uuid_is_null(ns.uuid)))
            any_kept = true;
    }
    return strcmp(wanted->serial, found->serial) == 0 && (any_kept || !any_replaced);
}

void drive_searches_forget(void)
{
    struct sighting *sighting;

    while ((sighting = SLIST_FIRST(&sightings))) {
        SLIST_REMOVE_HEAD(&sightings, link);
        drive_identity_clear(&sighting->identity);
        free(sighting);
    }
}

/* The latest of this binding, or NULL. */
static const struct sighting *last_seen(const struct nvme_slot *slot)
{
    const struct sighting *sighting;

    for (sighting = SLIST_FIRST(&sightings); sighting; sighting = SLIST_NEXT(sighting, link))
        if (strcmp(sighting->slot.address, slot->address) == 0 &&
            sighting->slot.binding == slot->binding)
            break;
    return sighting;
}

/* `controller` is NULL if the drive does not start. */
static const struct sighting *note(const struct nvme_slot *slot,
                                   const struct nvme_controller *controller)
{
    struct sighting *sighting = (struct sighting *)last_seen(slot);
    const struct nvme_namespace *ns;

    if (!sighting) {
        sighting = must_alloc(sizeof(*sighting));
        sighting->slot = *slot;
        SLIST_INSERT_HEAD(&sightings, sighting, link);
    }
    drive_identity_clear(&sighting->identity);
    if (!controller)
        return sighting;

    struct drive_identity found = {0};
    nvme_foreach_namespace (ns, controller)
        drive_identity_put(&found, namespace_identity_of(&ns->geometry));
    memcpy(found.serial, controller->identity.serial, sizeof(found.serial));
    sighting->identity = found;
    return sighting;
}

static int check_sighting(const struct drive_search *search, const struct sighting *sighting,
                          struct error *error)
{
    const struct drive_identity *found = &sighting->identity;

    if (drive_identity_matches(search->wanted, found))
        return 0;
    if (strcmp(found->serial, search->wanted->serial) == 0)
        return fail(error, -ENODEV,
                    "%s is another drive: it has the serial number '%s', but other namespaces",
                    sighting->slot.address, found->serial);
    return fail(error, -ENODEV, "%s is another drive: its serial number is '%s', not '%s'",
                sighting->slot.address, found->serial, search->wanted->serial);
}

static int start_controller(struct nvme_device *device, unsigned quirks, void (*changed)(void),
                            struct nvme_controller **opened, struct error *error)
{
    CONTROL_UNLOCKED("the drive to start");
    return nvme_controller_open(device, quirks, changed, opened, error);
}

static void close_controller(struct nvme_controller *controller)
{
    CONTROL_UNLOCKED("the drive to shut down");
    nvme_controller_close(controller);
}

static int open_if_wanted(const struct drive_search *search, const struct nvme_slot *slot,
                          struct nvme_controller **opened, struct error *error)
{
    const struct sighting *seen = search->wanted ? last_seen(slot) : NULL;
    struct nvme_device *device;
    int rc = pci_fence_check(slot->address, error) ?: search->check_unused(slot->address, error);

    if (rc < 0 ||
        (seen && *seen->identity.serial && (rc = check_sighting(search, seen, error)) < 0) ||
        (rc = nvme_bus.open(slot->address, &device, error)) < 0 ||
        (rc = start_controller(device, search->quirks, search->changed, opened, error)) < 0)
        return rc;
    if (search->wanted && (rc = check_sighting(search, note(slot, *opened), error)) < 0)
        close_controller(*opened);
    return rc;
}

/* A drive that another process has, or that we may not open, is left alone. */
static bool holds_wanted(const struct drive_search *search, const struct nvme_slot *slot)
{
    const struct sighting *seen = last_seen(slot);
    struct nvme_controller *controller = NULL;
    struct nvme_device *device;
    struct error ignored;

    if (pci_fence_check(slot->address, &ignored) < 0 ||
        search->check_unused(slot->address, &ignored) < 0)
        return false;
    if (!seen) {
        if (nvme_bus.open(slot->address, &device, &ignored) < 0)
            return false;
        int rc = start_controller(device, search->quirks, NULL, &controller, &ignored);

        seen = note(slot, controller);
        if (rc == 0)
            close_controller(controller);
    }
    return *seen->identity.serial && drive_identity_matches(search->wanted, &seen->identity);
}

/* `error` says why it is not at its own address. */
static int search_elsewhere(const struct drive_search *search, const struct nvme_slot *slots,
                            unsigned count, struct nvme_controller **opened, struct error *error)
{
    const struct nvme_slot *found = NULL;

    for (const struct nvme_slot *slot = slots; count--; slot++) {
        if (strcmp(slot->address, search->address) == 0 || !holds_wanted(search, slot))
            continue;
        if (found)
            return fail(error, -ENODEV,
                        "the drive with the serial number '%s' is not at %s, and both %s and %s "
                        "pass for it; attach the right one",
                        search->wanted->serial, search->address, found->address, slot->address);
        found = slot;
    }
    return found ? open_if_wanted(search, found, opened, error) : error->code;
}

int drive_search(const struct drive_search *search, struct nvme_controller **opened,
                 struct error *error)
{
    struct nvme_slot *slots, own = {0};
    unsigned count = nvme_bus.list(&slots);

    if (!search->is_repeated)
        drive_searches_forget();
    snprintf(own.address, sizeof(own.address), "%s", search->address);
    for (unsigned i = 0; i < count; i++)
        if (strcmp(slots[i].address, own.address) == 0)
            own = slots[i];

    int rc = open_if_wanted(search, &own, opened, error);
    if (rc < 0 && search->wanted && !search->only_there)
        rc = search_elsewhere(search, slots, count, opened, error);
    free(slots);
    return rc;
}
