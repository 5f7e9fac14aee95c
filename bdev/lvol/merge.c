/*
 * What becomes of deleted layers. One with no children leaves the catalog. One with a single child
 * first hands its clusters down, which needs no space. At each index:
 *
 *   The child has nothing           the cluster is relabelled as the child's.
 *   It has a whole cluster, or a    the cluster is freed.
 *   zero mark
 *   It has a partial cluster        its parts are copied into the hidden layer's cluster, where
 *                                   nobody sees them. Its own is freed, and the other relabelled.
 *
 * The child shows the same data after each commit, and whichever of a commit's sectors are written.
 */
#include <stdlib.h>

#include "bdev/lvol/internal.h"

/* These bound how long first writes wait for one step, and how many steps a deletion waits for. */
#define STEP_CLUSTERS 16384
#define STEP_PARTS 2048
#define STEPS_IN_CALL 64

struct merge {
    struct lvol *hidden, *heir;
    uint32_t count, parts;
    uint32_t indexes[STEP_CLUSTERS];
    struct handover {
        uint32_t entry;  /* the hidden layer's */
        uint32_t joined; /* the heir's partial one, or 0 */
        bool is_covered, became_whole;
    } items[STEP_CLUSTERS];
    struct lvol_copier copier;
};

/* A damaged layer is never merged: it would no longer be known which clusters are certain. */
static struct lvol *heir_of(const struct lvol *hidden)
{
    if ((hidden->record.flags & (LVOL_HIDDEN | LVOL_DAMAGED | LVOL_EXTERNAL)) != LVOL_HIDDEN ||
        hidden->children != 1)
        return NULL;
    lvol_foreach (hidden->store, lvol)
        if (lvol->parent == hidden)
            return lvol->record.flags & LVOL_DAMAGED ? NULL : lvol;
    return NULL;
}

/* Parents first, so that clusters pass down a whole chain of hidden layers. */
static struct lvol *next_to_merge(const struct lvol_store *store)
{
    lvol_foreach (store, hidden)
        if (hidden->record.flags & LVOL_HIDDEN && hidden->owned && heir_of(hidden))
            return hidden;
    return NULL;
}

bool lvol_has_merges(const struct lvol_store *store)
{
    return next_to_merge(store);
}

static int plan_index(struct merge *merge, uint32_t index, uint32_t entry)
{
    struct lvol *heir = merge->heir;
    struct handover *item = &merge->items[merge->count];
    uint32_t heirs = lvol_own_cluster(heir, index) ? lvol_map_get(&heir->map, index) : 0;

    if (lvol_own_leaf(heir, index) < 0)
        return -ENOMEM;
    *item = (struct handover){entry};
    item->is_covered = lvol_has_mark(heir, index) || (heirs && !(heirs & LVOL_PARTIAL));
    if (heirs && !item->is_covered) {
        item->joined = heirs;
        merge->parts += lvol_parts_count(&lvol_slot_of(heir->store, heirs)->bits);
    }
    merge->indexes[merge->count++] = index;
    return 0;
}

static int plan(struct merge *merge)
{
    struct lvol *hidden = merge->hidden;
    int rc = 0;

    for (uint32_t entry; rc == 0 && merge->count < STEP_CLUSTERS && merge->parts < STEP_PARTS;
         hidden->merge_index++) {
        if (!(entry = lvol_map_next_own(&hidden->map, lvol_map_of(hidden->parent),
                                        &hidden->merge_index))) {
            hidden->merge_index = 0;
            break;
        }
        if (lvol_own_cluster(hidden, hidden->merge_index))
            rc = plan_index(merge, hidden->merge_index, entry);
    }
    return rc;
}

static void let_heir_write(struct merge *merge, bool allowed)
{
    for (uint32_t i = 0; i < merge->count; i++) {
        uint32_t entry = merge->items[i].joined;

        if (entry)
            lvol_map_set(&merge->heir->map, merge->indexes[i],
                         allowed ? lvol_own_entry(merge->heir, entry) : entry);
    }
}

static int copy_joined(struct merge *merge)
{
    struct lvol_store *store = merge->copier.store = merge->heir->store;

    let_heir_write(merge, false);
    lvol_quiesce(store);
    for (struct handover *item = merge->items; item < merge->items + merge->count; item++)
        if (item->joined)
            lvol_copy_parts(&merge->copier, item->joined, lvol_cluster_of(store, item->entry),
                            &lvol_slot_of(store, item->joined)->bits, NULL);

    int rc = lvol_copier_finish(&merge->copier) ?: lvol_flush(store, LVOL_FLUSH_MERGE);
    if (rc < 0)
        let_heir_write(merge, true);
    return rc;
}

static void clear_entry(struct lvol_store *store, uint32_t entry)
{
    lvol_set_owner(store, lvol_cluster_of(store, entry), 0, 0);
    if (entry & LVOL_PARTIAL)
        lvol_store_slot(store, entry & LVOL_NUMBER_MASK, LVOL_SLOT_EMPTY);
}

static void release_entry(const struct lvol *lvol, uint32_t entry)
{
    lvol_release_cluster(lvol->store, lvol_cluster_of(lvol->store, entry), lvol_clear_of(lvol));
    if (entry & LVOL_PARTIAL)
        lvol_release_slot(lvol->store, entry & LVOL_NUMBER_MASK);
}

static int join(struct merge *merge)
{
    struct lvol_store *store = merge->heir->store;
    int rc = copy_joined(merge);

    for (uint32_t i = 0; rc == 0 && i < merge->count; i++) {
        struct handover *item = &merge->items[i];

        if (item->joined && item->entry & LVOL_PARTIAL)
            item->became_whole =
                lvol_store_parts(merge->hidden, merge->indexes[i], item->entry & LVOL_NUMBER_MASK,
                                 &lvol_slot_of(store, item->joined)->bits);
    }
    if (rc < 0 || (rc = lvol_table_commit(store, LVOL_FLUSH_TABLE)) < 0)
        return rc;
    for (struct handover *item = merge->items; item < merge->items + merge->count; item++)
        if (item->joined)
            clear_entry(store, item->joined);
    return lvol_table_commit(store, LVOL_FLUSH_TABLE);
}

static int relabel(struct merge *merge)
{
    struct lvol_store *store = merge->heir->store;

    for (struct handover *item = merge->items; item < merge->items + merge->count; item++) {
        uint32_t cluster = lvol_cluster_of(store, item->entry);

        if (item->is_covered)
            clear_entry(store, item->entry);
        else
            lvol_set_owner(store, cluster, merge->heir->record.id, store->owners[cluster].index);
        if (item->became_whole)
            lvol_store_slot(store, item->entry & LVOL_NUMBER_MASK, LVOL_SLOT_EMPTY);
    }
    return lvol_table_commit(store, LVOL_FLUSH_TABLE);
}

static void show(struct merge *merge)
{
    struct lvol *hidden = merge->hidden, *heir = merge->heir;
    struct lvol_store *store = heir->store;

    for (uint32_t i = 0; i < merge->count; i++) {
        const struct handover *item = &merge->items[i];
        uint32_t index = merge->indexes[i];
        uint32_t entry = item->became_whole ? lvol_cluster_of(store, item->entry) : item->entry;

        if (!item->is_covered)
            lvol_map_set(&heir->map, index, lvol_own_entry(heir, entry));
        lvol_map_set(&hidden->map, index, lvol_inherited(hidden, index));
        counter_add(&heir->owned, !item->is_covered && !item->joined);
        counter_add(&hidden->owned, -1);
    }
    lvol_update_descendants(heir, merge->indexes, merge->count);
    lvol_quiesce(store);
    for (struct handover *item = merge->items; item < merge->items + merge->count; item++) {
        if (item->is_covered || item->joined)
            release_entry(hidden, item->joined ?: item->entry);
        if (item->became_whole)
            lvol_release_slot(store, item->entry & LVOL_NUMBER_MASK);
    }
}

int lvol_merge_some(struct lvol_store *store)
{
    struct lvol *hidden = next_to_merge(store);
    struct merge *merge = hidden ? calloc(1, sizeof(*merge)) : NULL;
    bool joins = false;

    if (!merge)
        return hidden ? -ENOMEM : 0;
    merge->hidden = hidden;
    merge->heir = heir_of(hidden);

    int rc = plan(merge);
    for (uint32_t i = 0; i < merge->count; i++)
        joins |= merge->items[i].joined != 0;
    if (rc == 0 && (rc = joins ? join(merge) : 0) == 0 && (rc = relabel(merge)) == 0)
        show(merge);
    free(merge);
    return rc ?: 1;
}

/* The heir shows zeros wherever it has no whole cluster over one of these, with them or without. */
static int hand_marks_down(struct lvol *hidden, struct lvol *heir)
{
    struct lvol_store *store = heir->store;

    if (hidden->mark_slots && lvol_marks_grow(heir, heir->record.size) < 0)
        return -ENOMEM;
    for (uint32_t key = 0; hidden->mark_slots && key < hidden->mark_slot_room; key++) {
        uint32_t from = hidden->mark_slots[key] - 1, to = heir->mark_slots[key] - 1;

        if (from == LVOL_NO_SLOT)
            continue;
        if (to == LVOL_NO_SLOT) {
            heir->mark_slots[key] = (to = from) + 1;
            hidden->mark_slots[key] = 0;
            store->slots[to].layer = heir->record.id;
        }
        lvol_parts_add(&store->slots[to].bits, &store->slots[from].bits);
        lvol_store_slot(store, to, LVOL_SLOT_MARKS);
    }
    return lvol_table_commit(store, LVOL_FLUSH_MARKS);
}

/* A slot must be durably clear before its cluster can be another's. */
static int release_layer(struct lvol *lvol, const struct lvol *parent)
{
    struct lvol_store *store = lvol->store;

    lvol_marks_release(lvol);
    lvol_map_foreach_own (&lvol->map, lvol_map_of(parent), index, entry)
        if (entry & LVOL_PARTIAL && lvol_own_cluster(lvol, index))
            lvol_store_slot(store, entry & LVOL_NUMBER_MASK, LVOL_SLOT_EMPTY);

    int rc = lvol_table_commit(store, LVOL_FLUSH_TABLE);
    lvol_map_foreach_own (&lvol->map, lvol_map_of(parent), index, entry)
        if (rc == 0 && lvol_own_cluster(lvol, index))
            release_entry(lvol, entry);
    return rc;
}

int lvol_dispose(struct lvol *gone, const struct lvol *parent, const struct lvol *heir, int rc)
{
    lvol_publish_layers(gone->store);
    lvol_quiesce(gone->store);
    rc = rc ?: release_layer(gone, parent);
    lvol_layer_free(gone, parent, heir);
    return rc;
}

static int commit_without(struct lvol *gone, struct lvol *heir)
{
    struct lvol *parent = gone->parent;

    if (heir)
        lvol_set_parent(heir, parent);
    lvol_layer_remove(gone);
    return lvol_dispose(gone, parent, heir, lvol_commit(gone->store));
}

/* Children first, since the loss of one may leave its parent with none. */
static int drop_unneeded(struct lvol_store *store)
{
    int rc = 0;

    for (uint32_t place = store->catalog.record_count; rc == 0 && place-- > 0;) {
        struct lvol *lvol = store->layers[place], *heir;

        if (lvol->record.flags & LVOL_HIDDEN && !lvol->children)
            rc = commit_without(lvol, NULL);
        else if (!lvol->owned && (heir = heir_of(lvol)))
            rc = hand_marks_down(lvol, heir) ?: commit_without(lvol, heir);
    }
    return rc;
}

int lvol_merge_all(struct lvol_store *store)
{
    int rc = drop_unneeded(store);

    while (rc == 0 && (rc = lvol_merge_some(store)) > 0)
        rc = 0;
    return rc ?: drop_unneeded(store);
}

int lvol_end_and_merge(struct lvol_store *store, struct error *error)
{
    int rc = drop_unneeded(store);

    /* The rest of a long merge is the worker's, and so is the report of a failure. */
    store->merge_failed = false;
    for (unsigned i = 0; rc == 0 && i < STEPS_IN_CALL && lvol_merge_some(store) > 0; i++) {
        lvol_resume(store);
        rc = lvol_pause(store);
    }
    return lvol_end(store, rc ?: drop_unneeded(store), error);
}
