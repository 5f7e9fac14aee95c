/* A controller's list of namespaces. Any thread may walk it; one at a time may change it. */
#pragma once

#include "nvme/core/identify.h"

/* Lives as long as its controller. A namespace that changes its format becomes a new one. */
struct nvme_namespace {
    struct nvme_geometry geometry; /* fixed, but for `blocks`, which can grow */
    bool gone;                     /* no command may be sent to it any more */
    struct nvme_namespace *next;
};

/* It starts as all zeros. */
struct nvme_namespaces {
    struct nvme_namespace *first; /* only ever added to */
    uint64_t changes;             /* any thread may load it */
    bool scanned;                 /* once, so what a scan finds from now on is a change */
};

#define nvme_namespaces_foreach(ns, list)                                                          \
    for ((ns) = load_acquire(&(list)->first); (ns); (ns) = load_acquire(&(ns)->next))
#define nvme_foreach_namespace(ns, controller)                                                     \
    nvme_namespaces_foreach (ns, &(controller)->namespaces)

/* Any thread may call it. */
struct nvme_geometry nvme_namespace_geometry(const struct nvme_namespace *ns);

/* The active namespaces at one time, up to 1,024. */
struct nvme_survey {
    unsigned count;
    struct nvme_geometry *geometries; /* to be freed, also after a failure */
};

/*
 * Asks the controller for its namespaces, and blocks. Before version 1.1 a controller has no list
 * of them, and each is asked for.
 */
int nvme_survey_namespaces(const struct nvme_identifier *source,
                           const struct nvme_identity *identity, bool has_list,
                           struct nvme_survey *survey, struct error *error);
/* Returns the namespace of that number, or NULL when the survey has none. */
const struct nvme_geometry *nvme_survey_find(const struct nvme_survey *survey, uint32_t nsid);

/*
 * Brings the list into line with a survey, and returns whether anything has changed since an
 * earlier one. `name` is for the log.
 */
bool nvme_namespaces_update(struct nvme_namespaces *list, const struct nvme_survey *survey,
                            const char *name);
void nvme_namespaces_free(struct nvme_namespaces *list);
