/*
 * Snapshots and rollbacks. In both a volume gets a new, empty layer. A snapshot takes over the old
 * one, entries and all, and a rollback drops it.
 */
#include <stdlib.h>
#include <string.h>

#include "bdev/lvol/internal.h"
#include "bdev/lvol/quota.h"
#include "bdev/lvol/transit.h"

#define SWAP(a, b)                                                                                 \
    do {                                                                                           \
        __typeof__(a) kept_ = (a);                                                                 \
        (a) = (b);                                                                                 \
        (b) = kept_;                                                                               \
    } while (0)

/* Neither is in the catalog at this moment. */
static void swap_layers(struct lvol *a, struct lvol *b)
{
    uint32_t differing = (a->record.flags ^ b->record.flags) & LVOL_DAMAGED, owned = a->owned;

    a->record.flags ^= differing;
    b->record.flags ^= differing;
    store_relaxed(&a->owned, b->owned);
    store_relaxed(&b->owned, owned);
    SWAP(a->record.id, b->record.id);
    SWAP(a->mark_slots, b->mark_slots);
    SWAP(a->mark_slot_room, b->mark_slot_room);
}

/* Exchanges the volume's layer for the one that `other` has, and gives the volume this parent. */
static void change_layer(struct lvol *lvol, struct lvol *other, struct lvol *parent)
{
    lvol_layer_remove(lvol);
    swap_layers(lvol, other);
    lvol_set_parent(lvol, parent);
    lvol_layer_insert(lvol);
    if (lvol->children)
        lvol_foreach (lvol->store, child)
            if (child->parent == lvol)
                child->record.parent = lvol->record.id;
}

struct member {
    struct lvol_snapshot *item;
    struct lvol_store *store;
    uint32_t flags; /* the volume's, as they were */
};

/* A store that lies on another's volume comes first: it needs that one's writer until it is paused.
 */
static int compare_members(const void *a, const void *b)
{
    const struct member *first = a, *second = b;
    int heights = (int)second->store->base->height - (int)first->store->base->height;

    return heights ?: strcmp(first->store->catalog.name, second->store->catalog.name)
                      ?: (first->item > second->item) - (first->item < second->item);
}

static void abandon(struct member *first, struct member *end)
{
    for (struct member *member = first; member < end; member++)
        if (member->item->created) {
            lvol_abandon_layer(member->item->created, member->item->lvol);
            member->item->created = NULL;
            lvol_thaw(member->item->lvol);
        }
}

static struct labels labels_of(const struct lvol_snapshot *item)
{
    return item->labels ? *item->labels : labels_inherited(&item->lvol->record.labels);
}

/* What a thick volume has written goes to the snapshot, and must be promised to it again. */
static uint32_t promised_again(const struct member *member)
{
    return member->flags & LVOL_THICK && !member->item->thins ? member->item->lvol->owned : 0;
}

static int check_quotas(struct member *first, struct member *end, struct error *error)
{
    const struct lvol_quota *quotas[LVOL_GROUP_MAX];
    int rc = 0;

    for (struct member *member = first; rc == 0 && member < end; member++) {
        struct labels labels = labels_of(member->item);
        const struct lvol_quota *quota = quotas[member - first] =
            lvol_quota_for(first->store, &labels);
        uint64_t needed = 0;

        for (struct member *other = first; quota && other <= member; other++)
            needed += quotas[other - first] == quota ? promised_again(other) : 0;
        rc = lvol_check_quota(first->store, &labels, needed, error);
    }
    return rc;
}

static int check_promises(struct member *first, struct member *end, struct error *error)
{
    const struct lvol_store *store = first->store;
    uint64_t needed = 0;

    for (struct member *member = first; member < end; member++)
        needed += promised_again(member);
    if (lvol_check_space(store, needed, error) == 0)
        return check_quotas(first, end, error);
    return fail_for(error, -ENOSPC, "store_full", "store", store->catalog.name,
                    "store '%s' has %u free clusters, and a thick volume needs %lu more to stay "
                    "thick through a snapshot; free some, or let it turn thin with thin_provision",
                    store->catalog.name, lvol_store_space(store).free, needed);
}

/* For the members in one store. On success the store stays begun. */
static int freeze_members(struct member *first, struct member *end, uint64_t now,
                          struct error *error)
{
    struct lvol_store *store = first->store;
    int rc = lvol_begin(store, error);

    if (rc < 0)
        return rc;
    rc = check_promises(first, end, error);
    if (rc == 0 && store->catalog.record_count + (end - first) > lvol_layers_max(store))
        rc = -EMLINK;
    for (struct member *member = first; rc == 0 && member < end; member++) {
        struct lvol *lvol = member->item->lvol;
        struct lvol_record record = {.size = lvol->record.size,
                                     .flags = LVOL_READ_ONLY | LVOL_SNAPSHOT,
                                     .clear = lvol->record.clear,
                                     .block_shift = lvol->record.block_shift,
                                     .created = now,
                                     .labels = labels_of(member->item)};

        /* A chosen UUID can come again, and a delta must not take this snapshot for that one. */
        if (!uuid_is_null(member->item->uuid))
            uuid_generate_random(record.image_id);
        uuid_copy(record.uuid, member->item->uuid);
        record.encryption = lvol->record.encryption;
        uuid_copy(record.taken_of, lvol->record.uuid);
        if (!(member->item->created = lvol_add_layer(store, record, member->item->name, error))) {
            rc = error->code;
            break;
        }
        lvol_freeze(lvol);
        lvol_map_borrow(&member->item->created->map, &lvol->map);
    }
    if (rc == 0 && (rc = lvol_await_frozen(store)) == 0)
        return 0;
    abandon(first, end);
    return lvol_end(store, rc, error);
}

static int commit_members(struct member *first, struct member *end)
{
    for (struct member *member = first; member < end; member++) {
        struct lvol *lvol = member->item->lvol, *snapshot = member->item->created;

        ASSERT(snapshot);
        lvol_set_parent(snapshot, lvol->parent);
        change_layer(lvol, snapshot, snapshot);
        lvol_layer_insert(snapshot);
        if (member->item->thins)
            lvol->record.flags &= ~LVOL_THICK;
    }

    int rc = lvol_commit(first->store);
    for (struct member *member = first; rc < 0 && member < end; member++) {
        struct lvol *lvol = member->item->lvol, *snapshot = member->item->created;
        struct lvol *parent = snapshot->parent;

        lvol_layer_remove(snapshot);
        change_layer(lvol, snapshot, parent);
        lvol->record.flags = member->flags;
    }
    return rc;
}

int lvol_renumber(struct lvol *lvol, uint32_t id, struct error *error)
{
    struct lvol_store *store = lvol->store;
    struct lvol_record record = {.size = lvol->record.size,
                                 .flags = LVOL_READ_ONLY | LVOL_SNAPSHOT | LVOL_HIDDEN,
                                 .clear = lvol->record.clear,
                                 .block_shift = lvol->record.block_shift};
    struct lvol_snapshot item = {lvol};
    struct member member = {&item, store, lvol->record.flags};

    if (store->catalog.record_count == lvol_layers_max(store))
        return -EMLINK;
    if (!(item.created = lvol_add_layer(store, record, NULL, error)))
        return error->code;
    item.created->record.id = id;
    lvol_freeze(lvol);
    lvol_map_borrow(&item.created->map, &lvol->map);

    int rc = lvol_await_frozen(store) ?: commit_members(&member, &member + 1);
    if (rc < 0)
        abandon(&member, &member + 1);
    return rc ?: lvol_merge_all(store);
}

static int check_wishes(const struct lvol_snapshot *items, unsigned count, struct error *error)
{
    int rc;

    for (const struct lvol_snapshot *item = items; item < items + count; item++) {
        if ((rc = lvol_check_writable(item->lvol, "it can be cloned as it is", error)) < 0 ||
            (rc = lvol_check_free_name(item->lvol->store, item->name, error)) < 0)
            return rc;
        for (const struct lvol_snapshot *other = items; other < item; other++)
            if (other->lvol == item->lvol)
                return fail(error, -EINVAL, "volume '%s' is listed twice", item->lvol->bdev.alias);
            else if (other->lvol->store == item->lvol->store && !strcmp(other->name, item->name))
                return fail(error, -EINVAL, "two snapshots in store '%s' would be called '%s'",
                            item->lvol->store->catalog.name, item->name);
    }
    return 0;
}

/*
 * No volume is let go before all are frozen. So a write that one snapshot lacks had not been
 * acknowledged when the last was frozen, and no snapshot has a write that a guest began after it.
 */
int lvol_snapshot_group(struct lvol_snapshot *items, unsigned count, struct error *error)
{
    struct member members[LVOL_GROUP_MAX], *frozen = members, *end = members + count;
    int rc = check_wishes(items, count, error);
    uint64_t now = lvol_now();
    struct error later;

    ASSERT(count <= LVOL_GROUP_MAX);
    for (unsigned i = 0; i < count; i++) {
        items[i].created = NULL;
        members[i] = (struct member){&items[i], items[i].lvol->store, items[i].lvol->record.flags};
    }
    qsort(members, count, sizeof(*members), compare_members);
    /* A drive that hangs must hold the call up here, and not once another store is paused. */
    bool has_several = count && members[0].store != end[-1].store;
    for (struct member *member = members; has_several && rc == 0 && member < end; member++)
        if ((member == members || member->store != member[-1].store) &&
            (rc = lvol_begin(member->store, error)) == 0)
            rc = lvol_end(member->store, lvol_flush(member->store, LVOL_FLUSH_FREEZE), error);
    for (struct member *next = frozen; rc == 0 && frozen < end;) {
        while (next < end && next->store == frozen->store)
            next++;
        if ((rc = freeze_members(frozen, next, now, error)) == 0)
            frozen = next;
    }
    for (struct member *first = frozen; frozen > members; frozen = first) {
        while (first > members && first[-1].store == frozen[-1].store)
            first--;

        int outcome = rc ?: commit_members(first, frozen);
        if (outcome < 0)
            abandon(first, frozen);
        outcome = lvol_end(first->store, rc ? 0 : outcome, error);
        rc = rc ?: outcome;
    }
    for (unsigned i = 0; rc < 0 && i < count; i++)
        if (items[i].created)
            lvol_delete(items[i].created, &later);
    return rc;
}

int lvol_snapshot(struct lvol *lvol, const char *name, struct lvol **created, struct error *error)
{
    struct lvol_snapshot item = {lvol, name};
    int rc = lvol_snapshot_group(&item, 1, error);

    *created = item.created;
    return rc;
}

/* With the store begun, which it ends. The volume grows to the snapshot's size, if that is more. */
static int start_over(struct lvol *lvol, struct lvol *snapshot, struct error *error)
{
    struct lvol_store *store = lvol->store;
    struct lvol *parent = lvol->parent, *old;
    uint64_t old_size = lvol->record.size, size = MAX(old_size, snapshot->record.size);
    int rc = lvol_make_room(lvol, size, error);

    if (rc < 0)
        return lvol_end(store, rc, error);
    if (!(old = lvol_add_layer(
              store, (struct lvol_record){.size = size, .clear = lvol->record.clear}, NULL, error)))
        return lvol_end(store, error->code, error);
    lvol_freeze(lvol);
    lvol_map_borrow(&old->map, &lvol->map);
    change_layer(lvol, old, snapshot);
    lvol->record.size = size;
    if ((rc = lvol_commit(store)) < 0) {
        change_layer(lvol, old, parent);
        lvol->record.size = old_size;
        lvol_abandon_layer(old, lvol);
        lvol_thaw(lvol);
        return lvol_end(store, rc, error);
    }
    lvol_map_borrow(&lvol->map, &snapshot->map);
    store->new_parents++;
    if ((rc = lvol_dispose(old, parent, NULL, 0)) < 0)
        return lvol_end(store, rc, error);
    return lvol_end_and_merge(store, error)
               ?: size > old_size ? bdev_grow(&lvol->bdev, size, error)
                                  : 0;
}

static bool descends_from(const struct lvol *lvol, const struct lvol *ancestor)
{
    while ((lvol = lvol->parent) && lvol != ancestor)
        ;
    return lvol;
}

int lvol_rollback(struct lvol *lvol, struct lvol *snapshot, struct error *error)
{
    int rc = lvol_check_writable(lvol, "it has nothing to roll back", error);

    if (rc < 0)
        return rc;
    if (snapshot->store != lvol->store || !(snapshot->record.flags & LVOL_READ_ONLY) ||
        (!descends_from(lvol, snapshot) &&
         uuid_compare(snapshot->record.taken_of, lvol->record.uuid)))
        return fail(error, -EINVAL,
                    "'%s' is neither a snapshot of volume '%s' nor one that it was cloned from",
                    snapshot->bdev.alias, lvol->bdev.alias);
    return lvol_begin(lvol->store, error) ?: start_over(lvol, snapshot, error);
}

static bool has_changes(const struct lvol *lvol)
{
    for (uint32_t i = 0; i < lvol->mark_slot_room; i++)
        if (lvol->mark_slots[i])
            return true;
    return lvol->owned;
}

int lvol_rebase(struct lvol *lvol, struct lvol *snapshot, struct error *error)
{
    int rc = lvol_check_still(lvol, error) ?: lvol_check_writable(lvol, "clone it", error) ?: lvol_begin(lvol->store, error);

    if (rc < 0)
        return rc;
    if (!has_changes(lvol) && lvol->record.size <= snapshot->record.size &&
        snapshot->record.size % lvol->bdev.block_size == 0)
        return start_over(lvol, snapshot, error);
    return lvol_end(lvol->store,
                    fail(error, -ESTALE, "volume '%s' has changed meanwhile", lvol->bdev.alias),
                    error);
}
