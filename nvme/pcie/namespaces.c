/* Keeps a controller's list of namespaces in step with the drive. */
#include "base/log.h"
#include "nvme/core/status.h"
#include "nvme/pcie/admin.h"

#define LIST_ENTRIES (NVME_PAGE / sizeof(uint32_t))

/* The first 1,024. The list ends at a zero. */
static int list_active(struct nvme_controller *controller, const struct nvme_identifier *source,
                       uint32_t ids[LIST_ENTRIES], struct error *error)
{
    /* Only since version 1.2 does Identify give the version. */
    if (nvme_read(controller, NVME_VS) >= NVME_VERSION(1, 1))
        return nvme_check(source->identify(source->context, NVME_ID_ACTIVE_LIST, 0, ids),
                          source->name, "listing the namespaces", error);
    for (uint32_t i = 0; i < LIST_ENTRIES; i++)
        ids[i] = i < controller->identity.namespace_count ? i + 1 : 0;
    return 0;
}

static void note_change(struct nvme_controller *controller, uint32_t nsid, const char *what)
{
    if (!controller->scanned)
        return;
    log_info("drive %s: namespace %u %s", controller->device->address, nsid, what);
    counter_add(&controller->namespace_changes, 1);
}

static void retire(struct nvme_controller *controller, struct nvme_namespace *ns)
{
    store_release(&ns->gone, true);
    note_change(controller, ns->geometry.nsid, "has gone, or is no longer what it was");
}

static void update(struct nvme_controller *controller, const struct nvme_geometry *now)
{
    struct nvme_namespace **link = &controller->namespaces, *ns;

    for (; (ns = *link); link = &ns->next) {
        if (ns->gone || ns->geometry.nsid != now->nsid)
            continue;
        if (!nvme_geometry_continues(&ns->geometry, now)) {
            retire(controller, ns);
            continue;
        }
        if (now->blocks > ns->geometry.blocks) {
            store_relaxed(&ns->geometry.blocks, now->blocks);
            note_change(controller, now->nsid, "has grown");
        }
        return;
    }
    if (!now->blocks)
        return;
    ns = must_alloc(sizeof(*ns));
    ns->geometry = *now;
    store_release(link, ns);
    note_change(controller, now->nsid, "has appeared");
    if (now->refusal[0])
        log_warning("drive %s: namespace %u cannot be served: %s", controller->device->address,
                    now->nsid, now->refusal);
}

int nvme_scan_namespaces(struct nvme_controller *controller, struct error *error)
{
    struct nvme_identifier source = nvme_admin_identifier(controller);
    uint64_t changes = controller->namespace_changes;
    uint32_t ids[LIST_ENTRIES];
    struct nvme_namespace *ns;
    int rc = list_active(controller, &source, ids, error);

    if (rc < 0)
        return rc;
    nvme_foreach_namespace (ns, controller) {
        unsigned i = 0;

        while (i < LIST_ENTRIES && ids[i] != ns->geometry.nsid)
            i++;
        if (i == LIST_ENTRIES && !ns->gone)
            retire(controller, ns);
    }
    for (unsigned i = 0; rc == 0 && i < LIST_ENTRIES && ids[i]; i++) {
        struct nvme_geometry now;

        if ((rc = nvme_identify_namespace(&source, &controller->identity, ids[i], &now, error)) ==
            0)
            update(controller, &now);
    }
    controller->scanned = true;
    if (controller->changed && controller->namespace_changes != changes)
        controller->changed();
    return rc;
}
