/* Methods that move volumes between stores, and that resolve a move which was cut short. */
#include <stdio.h>
#include <string.h>

#include "bdev/lvol/transit.h"
#include "target/methods/bdev_lvol_transit.h"
#include "target/methods/jobs.h"

/** @section Volumes in transit (moving.md) */

/**
 * Start to move a volume to another store, where it is `lvol_name` if that is given.
 *
 * @param uuid, lvs_name: The destination store, by one of the two
 * @returns Job: the job
 * @python name, lvs_name
 */
RPC_METHOD(bdev_lvol_move)
{
    const char *name, *uuid = NULL, *store_name = NULL, *new_name = NULL;
    struct lvol_store *to;
    uint64_t rate = 0;
    struct lvol *lvol;
    struct job *job;

    if (!rpc_parse(params, error, REQUIRED("name", &name), OPTIONAL("uuid", &uuid),
                   OPTIONAL("lvs_name", &store_name), OPTIONAL("lvol_name", &new_name),
                   OPTIONAL("bytes_per_sec", &rate)) ||
        check_job_rate(rate, error) < 0 || !(lvol = find_volume(name, error)) ||
        !(to = find_store(uuid, store_name, error)) ||
        lvol_move(lvol, to, new_name ?: lvol->record.name, rate, &job, error) < 0)
        return NULL;
    return job_to_json(job);
}

/**
 * Start to move all of a store's volumes and snapshots to another.
 *
 * @returns Job: the job
 */
RPC_METHOD(bdev_lvol_evacuate)
{
    const char *from_name, *to_name;
    struct lvol_store *from, *to;
    uint64_t rate = 0;
    struct job *job;

    if (!rpc_parse(params, error, REQUIRED("src_lvs_name", &from_name),
                   REQUIRED("dst_lvs_name", &to_name), OPTIONAL("bytes_per_sec", &rate)) ||
        check_job_rate(rate, error) < 0 || !(from = find_store(NULL, from_name, error)) ||
        !(to = find_store(NULL, to_name, error)) || lvol_evacuate(from, to, rate, &job, error) < 0)
        return NULL;
    return job_to_json(job);
}

/* NULL unless it is in transit. That of a volume which is only being sent has no state. */
static const struct lvol_transit *transit_of(const struct lvol *lvol)
{
    if (lvol->record.transit.hidden)
        return NULL;
    return lvol->record.transit.state ? &lvol->record.transit : lvol_sending(lvol, &(bool){0});
}

static json_t *describe(const struct lvol *lvol)
{
    const struct lvol_transit *transit = transit_of(lvol);
    const struct job *job = receiving_job(lvol) ?: lvol->mover ? lvol->mover->job : NULL;
    char alias[NAME_BYTES];
    bool in_step;

    lvol_sending(lvol, &in_step);
    snprintf(alias, sizeof(alias), "%s/%s", lvol->store->catalog.name, lvol->record.name);
    return json_pack("{ss so ss so so? so? so? sb sb}", "alias", alias, "uuid",
                     uuid_to_json(lvol->record.uuid), "state", lvol_transit_name(transit->state),
                     "id", uuid_to_json(transit->id), "peer_lvs_uuid",
                     transit->remote ? NULL : uuid_to_json(transit->peer), "vm",
                     transit->remote ? uuid_to_json(transit->peer) : NULL, "job",
                     job ? json_integer(job_id(job)) : NULL, "in_step", in_step, "is_active",
                     lvol->mover && !load_relaxed(&lvol->is_held));
}

/**
 * List the volumes that are arriving or leaving, also those that are no bdevs.
 *
 * @returns list[Transit]: a list: alias, uuid, state, id, peer_lvs_uuid or vm, job, in_step,
 *     is_active
 */
RPC_METHOD(bdev_lvol_get_transits)
{
    struct lvol_store *store;

    if (!rpc_parse(params, error))
        return NULL;

    json_t *list = json_array();
    TAILQ_FOREACH (store, &lvol_stores, link)
        lvol_foreach (store, lvol)
            if (transit_of(lvol))
                json_array_append_new(list, describe(lvol));
    return list;
}

struct lvol *find_transit(const char *alias, const char *id_text, struct error *error)
{
    const char *slash = strchr(alias, '/');
    struct lvol_store *store;
    char name[NAME_BYTES];
    uuid_t id;

    snprintf(name, sizeof(name), "%.*s", slash ? (int)(slash - alias) : 0, alias);
    if (!parse_uuid(id_text, id, error))
        return NULL;
    if (slash && (store = lvol_store_named(name))) {
        if (claim_store(store, error) < 0)
            return NULL;
        lvol_foreach (store, lvol)
            if (transit_of(lvol) && strcmp(lvol->record.name, slash + 1) == 0 &&
                uuid_compare(transit_of(lvol)->id, id) == 0)
                return lvol;
    }
    fail_for(error, -ENODEV, "not_found", "bdev", alias,
             "'%.140s' is not in a move with this id; bdev_lvol_get_transits lists them", alias);
    return NULL;
}

static int keep(struct lvol *lvol, const char *alias, struct error *error)
{
    const struct lvol_transit transit = lvol->record.transit;
    char uuid[UUID_STR_LEN];

    if (transit.state == LVOL_ARRIVING)
        return fail(error, -EINVAL, "'%s' is only a part of its volume, and cannot be kept", alias);
    lvol_foreach (lvol->store, each) {
        uuid_unparse_lower(each->record.uuid, uuid);
        if (lvol_is_of_move(each, transit.id) && !each->registered && bdev_find(uuid, NULL))
            return fail(error, -EEXIST, "'%s' cannot be kept: its volume is open as '%s'", alias,
                        bdev_find(uuid, NULL)->alias);
    }
    stop_receiving(lvol);
    return lvol_stay(lvol, error);
}

static int discard(struct lvol *lvol, const char *alias, bool force, struct error *error)
{
    const struct lvol_transit transit = lvol->record.transit;

    if (!transit.state)
        return fail(error, -EINVAL, "'%s' is the volume itself, and its copy is not whole", alias);
    if (lvol->registered && bdev_check_no_vm(&lvol->bdev, force, error) < 0)
        return error->code;
    stop_receiving(lvol);
    if (lvol->mover)
        lvol->mover->stop(lvol->mover);
    return lvol_discard(lvol->store, transit.id, error);
}

/**
 * Make this side of a move the volume, or delete it. The caller vouches for the other side.
 *
 * @param name: STORE/VOLUME
 * @returns None: true. It keeps or deletes all records of that move in that store. `force` deletes
 *     one under a VM
 * @python by hand
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_resolve_transit)
{
    bool keeps, force = false;
    const char *alias, *id;
    struct lvol *lvol;

    if (!rpc_parse(params, error, REQUIRED("name", &alias), REQUIRED("id", &id),
                   REQUIRED("keep", &keeps), OPTIONAL("force", &force)) ||
        !(lvol = find_transit(alias, id, error)))
        return NULL;
    if (lvol->mover && !transit_of(lvol)->remote)
        return rpc_true_unless(
            fail_for(error, -EBUSY, "in_transit", "bdev", alias,
                     "'%s' is being moved by job %lu; wait for that, or cancel it", alias,
                     job_id(lvol->mover->job)));

    int rc = keeps ? keep(lvol, alias, error) : discard(lvol, alias, force, error);
    if (rc == 0)
        lvol_resolve_transits();
    return rpc_true_unless(rc);
}
