#include "bdev/lvol/quota.h"

#include <stdlib.h>
#include <string.h>

#include "bdev/lvol/internal.h"

static int compare(const void *one, const void *other)
{
    return strcmp(((const struct lvol_quota *)one)->label.value,
                  ((const struct lvol_quota *)other)->label.value);
}

/* The label has the key of the store's quotas. */
static struct lvol_quota *find(const struct lvol_store *store, const struct label *label)
{
    return store->quotas ? bsearch(&(struct lvol_quota){*label}, store->quotas, store->quota_count,
                                   sizeof(*store->quotas), compare)
                         : NULL;
}

static bool takes_key(const struct lvol_store *store, const struct label *label)
{
    return !store->quota_count || strcmp(store->quotas->label.key, label->key) == 0;
}

struct lvol_quota *lvol_quota_for(const struct lvol_store *store, const struct labels *labels)
{
    struct label label;

    return store->quota_count && labels_find(labels, store->quotas->label.key, &label)
               ? find(store, &label)
               : NULL;
}

static bool is_hidden(const struct lvol *lvol)
{
    return lvol->record.flags & LVOL_HIDDEN;
}

/* Children come first, since they decide for a deleted snapshot. */
static void assign(struct lvol_store *store)
{
    static struct lvol_quota undecided;

    lvol_foreach (store, lvol)
        lvol->quota = is_hidden(lvol) ? &undecided : lvol_quota_for(store, &lvol->record.labels);
    for (uint32_t place = store->catalog.record_count; place-- > 0;) {
        struct lvol *lvol = store->layers[place], *parent = lvol->parent;

        if (lvol->quota == &undecided)
            lvol->quota = NULL;
        if (parent && is_hidden(parent) && parent->quota != lvol->quota)
            parent->quota = parent->quota == &undecided ? lvol->quota : NULL;
    }
    store->quotas_generation = store->catalog.generation;
}

static void count(struct lvol_store *store)
{
    lvol_foreach (store, lvol)
        if (lvol->quota)
            lvol->quota->counted += lvol_allocated_clusters(lvol);
    for (uint32_t i = 0; i < store->quota_count; i++) {
        store_relaxed(&store->quotas[i].used, store->quotas[i].counted);
        store->quotas[i].counted = 0;
    }
    lvol_foreach (store, lvol)
        store_relaxed(&lvol->is_at_quota, !lvol_quota_has_room(lvol));
}

void lvol_count_quotas(struct lvol_store *store)
{
    if (!store->quota_count)
        return;
    /* Labels and parents change only with the catalog. */
    if (store->quotas_generation != store->catalog.generation)
        assign(store);
    count(store);
}

int lvol_check_quota(const struct lvol_store *store, const struct labels *labels, uint64_t clusters,
                     struct error *error)
{
    const struct lvol_quota *quota = clusters ? lvol_quota_for(store, labels) : NULL;
    uint64_t used = quota ? load_relaxed(&quota->used) : 0;

    if (!quota || used + clusters <= howmany(quota->bytes, store->super.cluster_bytes))
        return 0;
    return fail_for(error, -EDQUOT, "quota_full", "store", store->catalog.name,
                    "%s=%s uses %llu of its quota of %llu MiB in store '%s', and this needs %llu "
                    "MiB more; delete some of its volumes or snapshots, or raise the quota",
                    quota->label.key, quota->label.value, (used << store->layout.shift) / MIB,
                    quota->bytes / MIB, store->catalog.name,
                    howmany(clusters << store->layout.shift, MIB));
}

int lvol_quota_load(struct lvol_store *store, const char *label, uint64_t bytes)
{
    struct lvol_quota quota = {.bytes = bytes}, *quotas;
    uint32_t place = store->quota_count;
    struct error ignored;

    if (label_parse(label, &quota.label, &ignored) < 0 || !bytes || bytes > BDEV_SIZE_MAX ||
        place == LVOL_QUOTAS_MAX || !takes_key(store, &quota.label) ||
        (place && compare(&store->quotas[place - 1], &quota) >= 0))
        return -EINVAL;
    if (!(quotas = reallocarray(store->quotas, place + 1, sizeof(*quotas))))
        return -ENOMEM;
    store->quotas = quotas;
    quotas[store->quota_count++] = quota;
    store->quotas_generation = store->catalog.generation - 1;
    return 0;
}

static void put_in_force(struct lvol_store *store, struct lvol_quota *quotas, uint32_t quota_count)
{
    store->quotas = quotas;
    store->quota_count = quota_count;
    assign(store);
    count(store);
}

/* With the store begun. Commits the present quotas but `dropped`, and these. Either may be NULL. */
static int commit_quotas(struct lvol_store *store, const struct lvol_quota *dropped,
                         const struct lvol_quota *added, uint32_t added_count, struct error *error)
{
    struct lvol_quota *old = store->quotas;
    uint32_t old_count = store->quota_count, total = 0;
    struct lvol_quota *quotas = must_alloc((old_count + added_count + 1) * sizeof(*quotas));

    for (uint32_t i = 0; i < old_count; i++)
        if (&old[i] != dropped)
            quotas[total++] = old[i];
    for (uint32_t i = 0; i < added_count; i++)
        if (find(store, &added[i].label) == dropped)
            quotas[total++] = (struct lvol_quota){added[i].label, added[i].bytes};
    qsort(quotas, total, sizeof(*quotas), compare);
    put_in_force(store, quotas, total);

    int rc = total > LVOL_QUOTAS_MAX ? -EMLINK : lvol_commit(store);
    if (rc < 0)
        put_in_force(store, old, old_count);
    free(rc < 0 ? quotas : old);
    if (rc == -EMLINK)
        return fail_for(error, -ENOSPC, "limit", "store", store->catalog.name,
                        "store '%s' has no room for more quotas: it holds at most %d, and fewer "
                        "beside many volumes and labels",
                        store->catalog.name, LVOL_QUOTAS_MAX);
    return rc;
}

static int check_key(const struct lvol_store *store, const struct label *label, struct error *error)
{
    if (!takes_key(store, label))
        return fail(error, -EINVAL,
                    "the quotas of store '%s' go by the label '%s', so none can go by '%s'",
                    store->catalog.name, store->quotas->label.key, label->key);
    return 0;
}

int lvol_set_quota(struct lvol_store *store, const struct label *label, uint64_t bytes,
                   struct error *error)
{
    const struct lvol_quota *old = takes_key(store, label) ? find(store, label) : NULL;
    struct lvol_quota quota = {*label, bytes};
    int rc;

    if (bytes == (old ? old->bytes : 0))
        return 0;
    if ((rc = check_key(store, label, error)) < 0 || (rc = lvol_begin(store, error)) < 0)
        return rc;
    return lvol_end(store, commit_quotas(store, old, &quota, bytes != 0, error), error);
}

int lvol_copy_quotas(struct lvol_store *to, const struct lvol_store *from, struct error *error)
{
    int rc;

    if (!from->quota_count)
        return 0;
    if ((rc = check_key(to, &from->quotas->label, error)) < 0 || (rc = lvol_begin(to, error)) < 0)
        return rc;
    return lvol_end(to, commit_quotas(to, NULL, from->quotas, from->quota_count, error), error);
}

uint64_t lvol_provisioned_clusters(const struct lvol_store *store)
{
    uint64_t clusters = 0;

    lvol_foreach (store, lvol)
        if (!(lvol->record.flags & (LVOL_READ_ONLY | LVOL_HIDDEN)))
            clusters += lvol_clusters_for(store, lvol->record.size);
    return clusters;
}

int lvol_check_overcommit(const struct lvol_store *store, uint64_t clusters, struct error *error)
{
    uint64_t percent = store->catalog.max_overcommit, total = load_relaxed(&store->total_clusters);
    uint64_t wanted = percent && clusters ? lvol_provisioned_clusters(store) + clusters : 0;

    if (wanted * 100 <= total * percent)
        return 0;
    return fail_for(error, -ENOSPC, "overcommit", "store", store->catalog.name,
                    "this would overcommit store '%s' %.2f times, and its cap is %.2f; delete "
                    "volumes, grow the store, or raise the cap",
                    store->catalog.name, (double)wanted / (double)MAX(total, 1),
                    (double)percent / 100);
}

int lvol_set_max_overcommit(struct lvol_store *store, uint32_t percent, struct error *error)
{
    uint32_t old = store->catalog.max_overcommit;
    int rc;

    if (percent > LVOL_OVERCOMMIT_PERCENT_MAX)
        return fail(error, -EINVAL, "a cap on overcommit is at most %d percent",
                    LVOL_OVERCOMMIT_PERCENT_MAX);
    if (percent == old)
        return 0;
    if ((rc = lvol_begin(store, error)) < 0)
        return rc;
    store->catalog.max_overcommit = percent;
    if ((rc = lvol_commit(store)) < 0)
        store->catalog.max_overcommit = old;
    return lvol_end(store, rc, error);
}
