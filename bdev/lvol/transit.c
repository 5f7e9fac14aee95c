/* The records of volumes in transit. Each change of them is one commit of a catalog. */
#include "bdev/lvol/transit.h"

#include <stdlib.h>
#include <string.h>

#include "bdev/lvol/external.h"

const char *lvol_transit_name(enum lvol_transit_state state)
{
    static const char *const names[LVOL_TRANSIT_STATES] = {"sending", "arriving", "arrived",
                                                           "leaving", "handed_over"};

    return names[state];
}

int lvol_check_still(const struct lvol *lvol, struct error *error)
{
    const char *name = lvol->bdev.alias;

    if (lvol->mover && lvol->mover->job)
        return fail_for(error, -EBUSY, "in_transit", "bdev", name,
                        "volume '%s' is being moved by job %lu; wait for that, or cancel it", name,
                        job_id(lvol->mover->job));
    if (lvol->mover || lvol->record.transit.state)
        return fail_for(error, -EBUSY, "in_transit", "bdev", name,
                        "volume '%s' is in a move that has not been resolved; "
                        "bdev_lvol_get_transits shows it",
                        name);
    return 0;
}

int lvol_check_sendable(const struct lvol *lvol, struct error *error)
{
    const struct bdev_user *job = TAILQ_FIRST(&lvol->bdev.passive_users);
    const char *name = lvol->bdev.alias;

    if (job)
        return fail_for(error, -EBUSY, "in_use", "bdev", name,
                        "volume '%s' is in use by %s; wait for that, or end it", name, job->name);
    if (load_relaxed(&lvol->doubt_floor))
        return fail(error, -EUCLEAN,
                    "volume '%s' may have lost data; restore it, or accept the loss with `ringway "
                    "store check`",
                    name);
    if (lvol_external_layer(lvol))
        return fail(error, -EINVAL,
                    "volume '%s' still reads from bdev '%s'; inflate it first, or flatten it until "
                    "it has no parent",
                    name, lvol_external_layer(lvol)->record.name);
    if (load_relaxed(&lvol->held_writes))
        return fail_for(error, -ENOSPC, "store_full", "bdev", name,
                        "volume '%s' has writes that wait for space; first make room for those, as "
                        "by moving a volume that is idle or raising its quota",
                        name);
    return lvol_check_not_source(lvol, "leave", error) ?: lvol_check_whole(lvol, error);
}

struct lvol *lvol_find_in_transit(const uuid_t uuid)
{
    struct lvol_store *store;

    TAILQ_FOREACH (store, &lvol_stores, link)
        lvol_foreach (store, lvol)
            if (lvol->record.transit.state && uuid_compare(lvol->record.uuid, uuid) == 0)
                return lvol;
    return NULL;
}

bool lvol_is_of_move(const struct lvol *lvol, const uuid_t id)
{
    return lvol->record.transit.state && uuid_compare(lvol->record.transit.id, id) == 0;
}

int lvol_check_arrival(const struct lvol_store *store, const char *name, const uuid_t uuid,
                       struct error *error)
{
    lvol_foreach (store, lvol)
        if (!(lvol->record.flags & LVOL_HIDDEN) && uuid_compare(lvol->record.uuid, uuid) == 0)
            return fail_for(error, -EEXIST, "exists", "store", store->catalog.name,
                            "store '%s' already has this volume, or a copy of it, as '%s'",
                            store->catalog.name, lvol->record.name);
    return lvol_check_free_name(store, name, error);
}

/* Commits, and puts every record back as it was if that fails. */
static int commit_or_undo(struct lvol_store *store, struct lvol_record *before, struct error *error)
{
    int rc = lvol_commit(store);

    for (uint32_t i = 0; rc < 0 && i < store->catalog.record_count; i++)
        store->layers[i]->record = before[i];
    free(before);
    return lvol_end(store, rc, error);
}

static struct lvol_record *copy_records(const struct lvol_store *store)
{
    struct lvol_record *records = must_alloc((store->catalog.record_count + 1) * sizeof(*records));

    for (uint32_t i = 0; i < store->catalog.record_count; i++)
        records[i] = store->layers[i]->record;
    return records;
}

int lvol_record_transit(struct lvol_store *store, const struct lvol_mover *mover,
                        const struct lvol_transit *transit, struct error *error)
{
    int rc = lvol_begin(store, error);

    if (rc < 0)
        return rc;

    struct lvol_record *before = copy_records(store);
    lvol_foreach (store, lvol)
        if (lvol->mover == mover && !(lvol->record.flags & LVOL_HIDDEN))
            lvol->record.transit = *transit;
    return commit_or_undo(store, before, error);
}

int lvol_advance(struct lvol_store *store, const uuid_t id, enum lvol_transit_state state,
                 struct error *error)
{
    int rc = lvol_begin(store, error);

    if (rc < 0)
        return rc;

    struct lvol_record *before = copy_records(store);
    lvol_foreach (store, lvol)
        if (lvol_is_of_move(lvol, id))
            lvol->record.transit.state = state;
    return commit_or_undo(store, before, error);
}

static void hide(struct lvol *lvol)
{
    lvol->record.flags |= LVOL_HIDDEN;
    memset(lvol->record.name, 0, sizeof(lvol->record.name));
    lvol->record.transit = (struct lvol_transit){0};
    lvol->record.labels = (struct labels){0};
}

int lvol_keep(struct lvol_store *store, const uuid_t id, struct error *error)
{
    int rc = lvol_begin(store, error);

    if (rc < 0)
        return rc;

    struct lvol_record *before = copy_records(store);
    lvol_foreach (store, lvol)
        if (lvol_is_of_move(lvol, id) && lvol->record.transit.hidden)
            hide(lvol);
        else if (lvol_is_of_move(lvol, id))
            lvol->record.transit = (struct lvol_transit){0};
    if ((rc = commit_or_undo(store, before, error)) < 0)
        return rc;
    lvol_foreach (store, lvol)
        if (!lvol->registered && !lvol->record.transit.state && !(lvol->record.flags & LVOL_HIDDEN))
            rc = lvol_register(lvol, error) ?: rc;
    return rc;
}

int lvol_discard(struct lvol_store *store, const uuid_t id, struct error *error)
{
    int rc = lvol_check_changeable(store, error);

    if (rc < 0)
        return rc;
    /* The users are drained without the lock, as they need the worker. */
    lvol_foreach (store, lvol)
        if (lvol_is_of_move(lvol, id) && lvol->registered)
            bdev_remove(&lvol->bdev);
    if ((rc = lvol_begin(store, error)) < 0)
        return rc;
    lvol_foreach (store, lvol)
        if (lvol_is_of_move(lvol, id))
            hide(lvol);
    return lvol_end_and_merge(store, error);
}
