/* Gives volumes their parents from outside: a bdev to clone, or another parent for one that exists.
 */
#include <string.h>

#include "bdev/lvol/external.h"
#include "bdev/lvol/transit.h"

static bool is_same_image(const struct lvol *layer, const struct lvol_record *record)
{
    return layer->record.size == record->size &&
           layer->record.source.fingerprint == record->source.fingerprint;
}

/* Reads samples of the source, and so comes before the store is begun. */
static int describe_source(struct lvol_store *store, struct bdev *source,
                           struct lvol_record *record, struct error *error)
{
    *record = (struct lvol_record){
        .size = source->size,
        .flags = LVOL_EXTERNAL | LVOL_HIDDEN | LVOL_READ_ONLY | LVOL_SNAPSHOT,
        .block_shift = __builtin_ctz(source->block_size),
    };
    memcpy(record->name, bdev_title(source), strnlen(bdev_title(source), LVOL_NAME_BYTES - 1));
    if (record->size > LVOL_VOLUME_CLUSTERS_MAX << store->layout.shift)
        return fail(error, -EINVAL, "bdev '%s' is larger than a volume in store '%s' can be",
                    bdev_title(source), store->catalog.name);
    return lvol_check_as_source(store, source, error)
               ?: lvol_identify_source(source, &record->source, error);
}

/* All clones of one image share a layer. One that gets no child goes when the store is tidied. */
static int provide_layer(struct lvol_store *store, const struct lvol_record *record,
                         struct lvol **layer, struct error *error)
{
    lvol_foreach (store, other)
        if (other->own_external && is_same_image(other, record) &&
            memcmp(&other->record.source, &record->source, sizeof(record->source)) == 0 &&
            other->record.block_shift == record->block_shift) {
            *layer = other;
            return 0;
        }
    if (store->catalog.record_count == lvol_layers_max(store))
        return -EMLINK;
    if (!(*layer = lvol_add_layer(store, *record, NULL, error)))
        return error->code;
    /* Its source is opened when the store is ended. Until then requests wait, and do not fail. */
    (*layer)->own_external->state = LVOL_SOURCE_CHECKING;
    return lvol_commit_new(*layer, NULL);
}

/* After a failure that `error` describes, with the store not begun. */
static int drop_childless(struct lvol_store *store, int rc)
{
    struct error later;

    if (rc < 0 && lvol_begin(store, &later) == 0)
        lvol_end_and_merge(store, &later);
    return rc;
}

int lvol_clone_source(struct lvol_store *store, struct bdev *source,
                      const struct lvol_options *options, struct lvol **created,
                      struct error *error)
{
    struct lvol_record record;
    struct lvol *layer;
    int rc;

    if ((rc = lvol_check_free_name(store, options->name, error)) < 0 ||
        (rc = describe_source(store, source, &record, error)) < 0 ||
        (rc = lvol_begin(store, error)) < 0 ||
        (rc = lvol_end(store, provide_layer(store, &record, &layer, error), error)) < 0)
        return rc;
    return drop_childless(store, lvol_clone(layer, options, created, error));
}

/* A parent's id is lower than its child's. So the youngest goes first, to the highest new id. */
static int make_younger_than(struct lvol *lvol, const struct lvol *parent, struct error *error)
{
    struct lvol_store *store = lvol->store;
    uint32_t first = store->catalog.next_id, count = 0, needed = 0;
    int rc = 0;

    if (lvol->record.id > parent->record.id)
        return 0;
    lvol_mark_family(lvol);
    lvol_foreach (store, member) {
        count += member->marked;
        /* A crash would leave a thick volume with its hidden snapshot, and it must stay thick. */
        if (member->marked && lvol_record_keeps_space(&member->record))
            needed = MAX(needed, member->owned);
    }
    if (lvol_check_space(store, needed, error) < 0)
        return error->code;
    if (count >= LVOL_LEAKED - first)
        return -EMLINK;
    store->catalog.next_id += count;
    while (rc == 0 && lvol->record.id < first) {
        struct lvol *youngest = lvol;

        lvol_mark_family(lvol);
        lvol_foreach (store, member)
            if (member->marked && member->record.id < first)
                youngest = member;
        rc = lvol_renumber(youngest, first + --count, error);
    }
    return rc;
}

static void renew_leaf(struct lvol *member, uint32_t number, const uint32_t *parents_old)
{
    member->old_leaf = member->map.leaves[number];
    if (member->old_leaf == parents_old)
        store_release(&member->map.leaves[number], lvol_map_leaf(&member->parent->map, number));
    else
        for (uint32_t i = 0; i < LVOL_LEAF_ENTRIES; i++)
            lvol_inherit_again(member, number * LVOL_LEAF_ENTRIES + i);
}

/* A hole could mean either source, or zeros, until all entries are new. So its readers wait. */
static void show_new_parent(struct lvol *lvol, const struct lvol *old_parent)
{
    struct lvol_store *store = lvol->store;

    lvol_mark_family(lvol);
    lvol_foreach (store, member)
        if (member->marked)
            store_release(&member->external, &lvol_switching);
    lvol_barrier();
    for (uint32_t number = 0; number < lvol->map.leaf_count; number++)
        lvol_foreach (store, member)
            if (member == lvol)
                renew_leaf(member, number, lvol_map_leaf(lvol_map_of(old_parent), number));
            else if (member->marked)
                renew_leaf(member, number, member->parent->old_leaf);
    lvol_barrier();
    lvol_publish_layers(store);
    store->new_parents++;
}

static int check_family(struct lvol *lvol, const struct lvol *parent, struct error *error)
{
    if (lvol->parent && (lvol->parent->record.flags & (LVOL_HIDDEN | LVOL_EXTERNAL)) == LVOL_HIDDEN)
        return fail(error, -EINVAL,
                    "volume '%s' shares a deleted snapshot's data with other clones, and would "
                    "lose that; inflate or delete those first",
                    lvol->bdev.alias);
    lvol_mark_family(lvol);
    if (parent->marked)
        return fail(error, -EINVAL, "'%s' cannot be its own ancestor", lvol->bdev.alias);
    lvol_foreach (lvol->store, member) {
        const struct lvol *layer = lvol_external_layer(parent);
        int rc = 0;

        if ((member->marked || member == parent) && load_relaxed(&member->doubt_floor))
            return fail(error, -EUCLEAN, "volume '%s' is damaged", member->bdev.alias);
        if (member->marked && layer &&
            lvol_block_size(lvol->store, &layer->record) >
                lvol_block_size(lvol->store, &member->record))
            return fail(error, -EINVAL, "bdev '%s' has larger blocks than volume '%s'",
                        layer->record.name, member->bdev.alias);
        if (member->marked && member->registered && layer && layer->own_external->user.bdev)
            rc = lvol_check_source_fits(member, layer->own_external->user.bdev, error);
        if (member->marked && (rc = rc ?: lvol_check_still(member, error)) < 0)
            return rc;
    }
    return 0;
}

/* With the store begun, and no merge left to do. */
static int change_parent(struct lvol *lvol, struct lvol *parent, struct error *error)
{
    uint32_t parent_flags = parent->record.flags;
    int rc = lvol->parent == parent ? 0 : check_family(lvol, parent, error);

    if (rc < 0 || lvol->parent == parent)
        return rc;
    parent->children++; /* or a merge would drop an external layer that is new */
    rc = make_younger_than(lvol, parent, error);
    parent->children--;
    if (rc < 0)
        return rc;

    struct lvol *old_parent = lvol->parent;
    parent->record.flags |= LVOL_SNAPSHOT;
    lvol_set_parent(lvol, parent);
    if ((rc = lvol_commit(lvol->store)) == 0) {
        show_new_parent(lvol, old_parent);
        return 0;
    }
    parent->record.flags = parent_flags;
    lvol_set_parent(lvol, old_parent);
    return rc;
}

static int check_child(const struct lvol *lvol, uint64_t parent_size, const char *parent_name,
                       struct error *error)
{
    if (!lvol->parent && lvol->record.flags & LVOL_THICK)
        return fail(error, -EINVAL, "volume '%s' is neither thin nor a clone", lvol->bdev.alias);
    if (parent_size > lvol->record.size || parent_size % lvol->bdev.block_size)
        return fail(error, -EINVAL,
                    "'%s' has %lu bytes; a parent of volume '%s' has at most %lu, in whole blocks",
                    parent_name, parent_size, lvol->bdev.alias, lvol->record.size);
    return lvol_check_whole(lvol, error);
}

static int finish(struct lvol_store *store, int rc, struct error *error)
{
    return rc < 0 ? drop_childless(store, lvol_end(store, rc, error))
                  : lvol_end_and_merge(store, error);
}

int lvol_reparent(struct lvol *lvol, struct lvol *snapshot, struct error *error)
{
    struct lvol_store *store = lvol->store;
    int rc;

    if (snapshot->store != store || !(snapshot->record.flags & LVOL_READ_ONLY))
        return fail(error, -EINVAL, "'%s' is not a snapshot in store '%s'", snapshot->bdev.alias,
                    store->catalog.name);
    if (lvol_origin(lvol) == snapshot)
        return 0;
    if (uuid_compare(lvol->record.encryption.uuid, snapshot->record.encryption.uuid) != 0)
        return fail(error, -EINVAL, "'%s' and '%s' are not encrypted with one key",
                    lvol->bdev.alias, snapshot->bdev.alias);
    if ((rc = check_child(lvol, snapshot->record.size, snapshot->bdev.alias, error)) < 0 ||
        (rc = lvol_begin(store, error)) < 0)
        return rc;
    return finish(store, lvol_merge_all(store) ?: change_parent(lvol, snapshot, error), error);
}

static int check_same_image(const struct lvol *lvol, const struct lvol_record *record,
                            struct error *error)
{
    const struct lvol *layer = lvol_external_layer(lvol);

    if (!layer)
        return fail(error, -EINVAL, "volume '%s' has no source", lvol->bdev.alias);
    if (!is_same_image(layer, record))
        return fail_for(error, -ESTALE, "source_changed", "bdev", record->name,
                        "bdev '%s' is not the image that volume '%s' was cloned from", record->name,
                        lvol->bdev.alias);
    return 0;
}

int lvol_reparent_to_source(struct lvol *lvol, struct bdev *source, bool same_image,
                            struct error *error)
{
    struct lvol_store *store = lvol->store;
    struct lvol_record record;
    struct lvol *layer = NULL;
    int rc;

    if (lvol_is_encrypted(lvol))
        return fail(error, -EINVAL, "volume '%s' is encrypted, and so takes no source",
                    lvol->bdev.alias);
    if ((rc = describe_source(store, source, &record, error)) < 0 ||
        (same_image && (rc = check_same_image(lvol, &record, error)) < 0) ||
        (rc = check_child(lvol, source->size, bdev_title(source), error)) < 0)
        return rc;
    lvol_foreach (store, member)
        for (const struct lvol *up = member->registered ? member : NULL; up; up = up->parent)
            if (up == lvol && (rc = lvol_check_source_fits(member, source, error)) < 0)
                return rc;
    if ((rc = lvol_begin(store, error)) < 0)
        return rc;
    rc = lvol_merge_all(store) ?: provide_layer(store, &record, &layer, error);

    /* The same image in a new place also serves the deleted snapshots that clones still share. */
    const struct lvol *old = lvol_origin(lvol) && !same_image ? NULL : lvol_external_layer(lvol);
    while (old && is_same_image(old, &record) && lvol->parent != old)
        lvol = lvol->parent;
    return finish(store, rc ?: change_parent(lvol, layer, error), error);
}
