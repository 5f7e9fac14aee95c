#include "nvme/core/namespaces.h"

#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "nvme/core/status.h"

#define LIST_ENTRIES (NVME_PAGE / sizeof(uint32_t))

struct nvme_geometry nvme_namespace_geometry(const struct nvme_namespace *ns)
{
    struct nvme_geometry copy = {.blocks = load_relaxed(&ns->geometry.blocks)};

    memcpy(&copy, &ns->geometry, offsetof(struct nvme_geometry, blocks));
    return copy;
}

int nvme_survey_namespaces(const struct nvme_identifier *source,
                           const struct nvme_identity *identity, bool has_list,
                           struct nvme_survey *survey, struct error *error)
{
    uint32_t ids[LIST_ENTRIES] = {0}; /* the list ends at a zero */
    unsigned listed = 0;
    int rc = 0;

    if (has_list)
        rc = nvme_check(source->identify(source->context, NVME_ID_ACTIVE_LIST, 0, ids),
                        source->name, "listing the namespaces", error);
    for (uint32_t i = 0; !has_list && i < MIN(LIST_ENTRIES, identity->namespace_count); i++)
        ids[i] = i + 1;
    while (listed < LIST_ENTRIES && ids[listed])
        listed++;
    *survey = (struct nvme_survey){0, must_alloc((listed + 1) * sizeof(*survey->geometries))};
    for (unsigned i = 0; rc == 0 && i < listed; i++) {
        struct nvme_geometry *next = &survey->geometries[survey->count];

        rc = nvme_identify_namespace(source, identity, ids[i], next, error);
        survey->count += rc == 0 && next->blocks;
    }
    return rc;
}

const struct nvme_geometry *nvme_survey_find(const struct nvme_survey *survey, uint32_t nsid)
{
    for (unsigned i = 0; i < survey->count; i++)
        if (survey->geometries[i].nsid == nsid)
            return &survey->geometries[i];
    return NULL;
}

static void note_change(struct nvme_namespaces *list, const char *name, uint32_t nsid,
                        const char *what)
{
    if (!list->scanned)
        return;
    log_info("drive %s: namespace %u %s", name, nsid, what);
    counter_add(&list->changes, 1);
}

static void add_unless_known(struct nvme_namespaces *list, const char *name,
                             const struct nvme_geometry *now)
{
    struct nvme_namespace **link = &list->first, *ns;

    for (; (ns = *link); link = &ns->next)
        if (!ns->gone && ns->geometry.nsid == now->nsid)
            return;
    ns = must_alloc(sizeof(*ns));
    ns->geometry = *now;
    store_release(link, ns);
    note_change(list, name, now->nsid, "has appeared");
    if (now->refusal[0])
        log_warning("drive %s: namespace %u cannot be served: %s", name, now->nsid, now->refusal);
}

bool nvme_namespaces_update(struct nvme_namespaces *list, const struct nvme_survey *survey,
                            const char *name)
{
    uint64_t before = list->changes;
    struct nvme_namespace *ns;

    nvme_namespaces_foreach (ns, list) {
        if (ns->gone)
            continue;

        const struct nvme_geometry *now = nvme_survey_find(survey, ns->geometry.nsid);
        if (!now || !nvme_geometry_continues(&ns->geometry, now)) {
            store_release(&ns->gone, true);
            note_change(list, name, ns->geometry.nsid, "has gone, or is no longer what it was");
        } else if (now->blocks > ns->geometry.blocks) {
            store_relaxed(&ns->geometry.blocks, now->blocks);
            note_change(list, name, now->nsid, "has grown");
        }
    }
    for (unsigned i = 0; i < survey->count; i++)
        add_unless_known(list, name, &survey->geometries[i]);
    list->scanned = true;
    return list->changes != before;
}

void nvme_namespaces_free(struct nvme_namespaces *list)
{
    for (struct nvme_namespace *ns = list->first, *next; ns; ns = next) {
        next = ns->next;
        free(ns);
    }
}
