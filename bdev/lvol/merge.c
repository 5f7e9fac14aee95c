/*
 * What becomes of deleted layers. One with no children leaves the catalog. One with a single child
 * first hands its clusters down, by relabelling entries: no data moves, and no space is needed. The
 * child shows the same data whichever of those entries have reached the drive.
 */
#include <stdlib.h>

#include "bdev/lvol/internal.h"

static bool owns(const struct lvol *lvol, uint32_t cluster)
{
    return lvol->store->owners[cluster].layer == lvol->record.id;
}

/* NULL unless the layer is hidden and has exactly one child. */
static struct lvol *heir_of(const struct lvol *hidden)
{
    if (!(hidden->record.flags & LVOL_HIDDEN) || hidden->children != 1)
        return NULL;
    lvol_foreach (hidden->store, lvol)
        if (lvol->parent == hidden)
            return lvol;
    return NULL;
}

static int hand_down(struct lvol *hidden, struct lvol *heir)
{
    struct lvol_store *store = hidden->store;
    uint32_t *indexes = must_alloc(hidden->owned * sizeof(*indexes)), count = 0;

    lvol_map_foreach (&hidden->map, index, cluster) {
        if (!owns(hidden, cluster))
            continue;
        ASSERT(count < hidden->owned);
        indexes[count++] = index;
        if (lvol_map_cluster(&heir->map, index) == cluster)
            lvol_table_set(store, cluster, heir->record.id, index);
        else
            lvol_table_set(store, cluster, 0, 0);
    }

    int rc = lvol_table_commit(store);
    if (rc == 0)
        lvol_quiesce(store);
    for (uint32_t i = 0; rc == 0 && i < count; i++) {
        uint32_t index = indexes[i], cluster = lvol_map_cluster(&hidden->map, index);

        if (owns(heir, cluster)) {
            lvol_map_set(&heir->map, index, lvol_own_entry(heir, cluster));
            counter_add(&heir->owned, 1);
        } else {
            lvol_release_cluster(store, cluster, lvol_clear_of(hidden));
        }
        lvol_map_set(&hidden->map, index,
                     hidden->parent ? lvol_map_cluster(&hidden->parent->map, index) : 0);
        counter_add(&hidden->owned, -1);
    }
    free(indexes);
    return rc;
}

/* Parents first, so that clusters pass down a whole chain of hidden layers. */
int lvol_hand_down(struct lvol_store *store)
{
    lvol_foreach (store, hidden) {
        struct lvol *heir = heir_of(hidden);
        int rc = heir && hidden->owned ? hand_down(hidden, heir) : 0;

        if (rc < 0)
            return rc;
    }
    return 0;
}

static void release_all(struct lvol *lvol)
{
    lvol_map_foreach (&lvol->map, index, cluster)
        if (owns(lvol, cluster))
            lvol_release_cluster(lvol->store, cluster, lvol_clear_of(lvol));
}

static int commit_without_leaves(struct lvol_store *store)
{
    struct lvol *gone = NULL;

    for (uint32_t place = store->catalog.record_count; place-- > 0;) {
        struct lvol *lvol = store->layers[place];

        if (lvol->record.flags & LVOL_HIDDEN && !lvol->children) {
            lvol_layer_remove(lvol);
            lvol->parent = gone;
            gone = lvol;
        }
    }

    int rc = lvol_commit(store);
    if (gone)
        lvol_quiesce(store);
    for (struct lvol *next; gone; gone = next) {
        next = gone->parent;
        if (rc == 0)
            release_all(gone);
        lvol_layer_free(gone);
    }
    return rc;
}

int lvol_commit_and_tidy(struct lvol_store *store)
{
    bool merged = false;
    int rc;

    if ((rc = commit_without_leaves(store)) < 0 || (rc = lvol_hand_down(store)) < 0)
        return rc;
    lvol_foreach (store, hidden) {
        struct lvol *heir = heir_of(hidden);

        if (heir) {
            lvol_set_parent(heir, hidden->parent);
            lvol_set_parent(hidden, NULL);
            merged = true;
        }
    }
    return merged ? commit_without_leaves(store) : 0;
}
