/*
 * Bounds on what volumes may take of a store: quotas, and the cap on its overcommit.
 *
 * A quota is for the volumes and snapshots that have one label. All of a store's quotas have the
 * same key, so a layer is charged to at most one. It is charged the clusters that it owns or has
 * reserved. A deleted snapshot is charged to its children's quota, if they all have the same.
 *
 * Use is never stored. It is counted after each pause, and between pauses the writer adds what it
 * takes. A quota may be below its use, which then only cannot grow.
 *
 * Unless noted, these functions need the control lock.
 */
#pragma once

#include "bdev/lvol.h"

#define LVOL_QUOTAS_MAX 4096
#define LVOL_OVERCOMMIT_PERCENT_MAX 100000000

struct lvol_quota {
    struct label label;
    uint64_t bytes;
    uint32_t used;    /* clusters. The writer's; others may load it atomically */
    uint32_t counted; /* with the store's lock, during a count */
};

/* Returns the quota of what has these labels, or NULL. The control lock or the store's will do. */
struct lvol_quota *lvol_quota_for(const struct lvol_store *store, const struct labels *labels);
/* Checks that what has these labels can take, or be promised, this many clusters more. */
int lvol_check_quota(const struct lvol_store *store, const struct labels *labels, uint64_t clusters,
                     struct error *error);
/* Sets a quota, or with 0 bytes removes it. It needs a claim on the store. */
int lvol_set_quota(struct lvol_store *store, const struct label *label, uint64_t bytes,
                   struct error *error);
/* Gives `to` each quota of `from` whose label has none there. It needs a claim on both. */
int lvol_copy_quotas(struct lvol_store *to, const struct lvol_store *from, struct error *error);

/* Returns the sum of the sizes of all writable volumes. */
uint64_t lvol_provisioned_clusters(const struct lvol_store *store);
/* Checks that the cap lets that sum grow by this many clusters. */
int lvol_check_overcommit(const struct lvol_store *store, uint64_t clusters, struct error *error);
/* Sets the cap, or with 0 removes it. It needs a claim on the store. */
int lvol_set_max_overcommit(struct lvol_store *store, uint32_t percent, struct error *error);

/* The rest is for bdev/lvol/. */

/* While a store is opened: adds its next quota. Returns 0, -ENOMEM or -EINVAL. */
int lvol_quota_load(struct lvol_store *store, const char *label, uint64_t bytes);
/* Counts the use of each quota again. It needs the store's lock, and the writer must be paused. */
void lvol_count_quotas(struct lvol_store *store);

/*
 * The rest is for the writer, or for whoever has paused it. A thick volume always has room, since
 * it was charged for all its clusters already.
 */
static inline bool lvol_quota_has_room(const struct lvol *lvol)
{
    return !lvol->quota || lvol->keeps_space ||
           (uint64_t)lvol->quota->used << lvol->store->layout.shift < lvol->quota->bytes;
}

/* Returns whether the layer may take a cluster, and lets other threads know if not. */
static inline bool lvol_quota_admits(struct lvol *lvol)
{
    bool has_room = lvol_quota_has_room(lvol);

    if (!has_room)
        store_relaxed(&lvol->is_at_quota, true);
    return has_room;
}

/* Charges a cluster that the layer has taken. */
static inline void lvol_quota_charge(struct lvol *lvol)
{
    if (lvol->quota && !lvol->keeps_space)
        counter_add(&lvol->quota->used, 1);
}
