/* The methods with which `ringway migrate` takes two daemons through a volume's migration. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/backends/nbd.h"
#include "bdev/lvol/transit.h"
#include "target/luks/volume.h"
#include "target/methods/bdev_lvol_transit.h"
#include "target/methods/jobs.h"
#include "target/nbd/export.h"
#include "vhost/blk/blk.h"

/** @section Volumes in transit (migration.md) */

/* The export that a volume arrives through. It serves one client, and ends with it. */
struct receiver {
    struct lvol_mover mover;
    struct lvol *lvol;
    struct bdev *window;
    struct nbd_export *export;
    struct job *job; /* held, since the export's threads outlive it */
    bool is_whole;
    LIST_ENTRY(receiver) link;
};

static LIST_HEAD(, receiver) receivers;

static void stop(struct lvol_mover *mover)
{
    mover->abandoned = false;
    nbd_export_delete(container_of(mover, struct receiver, mover)->export);
}

static struct receiver *receiver_of(const struct lvol *lvol)
{
    struct receiver *receiver;

    LIST_FOREACH (receiver, &receivers, link)
        if (receiver->lvol == lvol)
            break;
    return receiver;
}

struct job *receiving_job(const struct lvol *lvol)
{
    return receiver_of(lvol) ? receiver_of(lvol)->mover.job : NULL;
}

void stop_receiving(struct lvol *lvol)
{
    if (receiver_of(lvol))
        stop(&receiver_of(lvol)->mover);
}

/* The sender never connects again, so a copy that is not whole by now will not become so. */
static void conclude(struct receiver *receiver)
{
    struct error failure = {-ECONNRESET, "the sender has gone before the copy was whole"};

    job_set_outcome(receiver->job, load_relaxed(&receiver->is_whole) ? NULL : &failure);
}

static void on_client_left(struct nbd_export *export)
{
    nbd_export_revoke(export);
    conclude(export->options.owner);
}

static int carry(struct nbd_export *export, struct nbd_piece *piece)
{
    const struct receiver *receiver = export->options.owner;

    job_advance(receiver->job, piece->length);
    return nbd_piece_advance(piece, piece->length);
}

static void release(struct receiver *receiver)
{
    receiver->export = NULL;
    conclude(receiver);
    job_stop(receiver->job, "its export was deleted");
    job_put(receiver->job);
    lvol_window_close(receiver->window);
    lvol_mover_remove(&receiver->mover);
    LIST_REMOVE(receiver, link);
    free(receiver);
}

static void on_ended(struct nbd_export *export)
{
    release(export->options.owner);
}

static void finish(struct job *job, void *context, int rc)
{
    struct receiver *receiver = context;

    receiver->mover.job = NULL;
    store_relaxed(&receiver->lvol->is_held, receiver->lvol->registered);
    if (!receiver->export)
        return;
    nbd_export_revoke(receiver->export);
    receiver->mover.abandoned = true;
    lvol_resolve_transits_soon();
}

static struct job *receive(struct lvol *lvol, const char *socket, struct error *error)
{
    static const struct job_ops ops = {"receive", job_await_outcome, finish};
    struct receiver *receiver = must_alloc(sizeof(*receiver));

    *receiver = (struct receiver){{{lvol->store}, stop}, lvol, lvol_window_open(lvol, error)};
    if (!receiver->window || !(receiver->job = job_create(&ops, receiver, error))) {
        lvol_window_close(receiver->window);
        free(receiver);
        return NULL;
    }
    job_name_object(receiver->job, receiver->window->name);
    if (job_start(receiver->job, error) < 0) {
        lvol_window_close(receiver->window);
        free(receiver);
        return NULL;
    }
    job_hold(receiver->mover.job = receiver->job);
    lvol_mover_add(&receiver->mover);
    lvol->mover = &receiver->mover;
    LIST_INSERT_HEAD(&receivers, receiver, link);

    struct nbd_export_options options = {.bdev = receiver->window,
                                         .socket = socket,
                                         .writable = true,
                                         .internal = true,
                                         .borrowed = true,
                                         .owner = receiver,
                                         .ended = on_ended,
                                         .carry = carry,
                                         .first_left = on_client_left};
    if (nbd_export_create(&options, &receiver->export, error) == 0)
        return receiver->job;
    job_set_outcome(receiver->job, error);
    release(receiver);
    return NULL;
}

static bool parse_transit(const char *id, const char *vm, struct lvol_transit *transit,
                          struct error *error)
{
    struct lvol_store *store;

    *transit = (struct lvol_transit){.remote = true};
    if (!parse_uuid(id, transit->id, error) || !parse_uuid(vm, transit->peer, error))
        return false;

    bool is_taken = uuid_is_null(transit->id);
    TAILQ_FOREACH (store, &lvol_stores, link)
        lvol_foreach (store, lvol) {
            const struct lvol_transit *other = lvol_sending(lvol, &(bool){0});

            is_taken |= uuid_compare((other ?: &lvol->record.transit)->id, transit->id) == 0;
        }
    if (is_taken)
        error_format(error, -EINVAL, "'id' is a new random UUID for each volume that is sent");
    return !is_taken;
}

/**
 * Make the copy of a volume that is to migrate here, and start a job that serves it to one NBD
 * client.
 *
 * @param id: A new UUID for each volume
 * @param vm: One UUID for all of a VM's volumes
 * @param encryption (object): As bdev_lvol_get_lvols gives it. `size` leaves its header out
 * @param labels (object of strings): The volume's
 * @returns Job: the job
 */
RPC_METHOD(bdev_lvol_receive)
{
    const char *store_name, *uuid, *id, *vm, *socket, *clear = NULL;
    struct lvol_options options = {0};
    struct lvol_store *store;
    json_t *labels = NULL, *encryption = NULL;
    bool thin = true;
    struct lvol *lvol;

    if (!rpc_parse(params, error, REQUIRED("lvs_name", &store_name),
                   REQUIRED("lvol_name", &options.name), REQUIRED("lvol_uuid", &uuid),
                   REQUIRED("size", &options.size), REQUIRED("block_size", &options.block_size),
                   OPTIONAL("thin_provision", &thin), OPTIONAL("created", &options.created),
                   REQUIRED("id", &id), REQUIRED("vm", &vm), REQUIRED("socket", &socket),
                   OPTIONAL("clear_method", &clear), OPTIONAL("labels", &labels),
                   OPTIONAL("encryption", &encryption)) ||
        !parse_encryption(encryption, &options.encryption, error) ||
        !parse_labels(labels, &options.labels, error) ||
        !parse_clear_method(clear, &options.clear, error) ||
        !parse_uuid(uuid, options.uuid, error) || !parse_transit(id, vm, &options.transit, error) ||
        !(store = find_store(NULL, store_name, error)))
        return NULL;
    if (bdev_find(uuid, NULL) || lvol_find_in_transit(options.uuid))
        return rpc_true_unless(fail_for(error, -EEXIST, "exists", "bdev", uuid,
                                        "this host already has a volume with the UUID %s", uuid));
    options.flags = thin ? 0 : LVOL_THICK;
    options.size += options.size ? options.encryption.header_bytes : 0;
    options.transit.state = LVOL_ARRIVING;
    if (lvol_create(store, &options, &lvol, error) < 0)
        return NULL;

    struct job *job = receive(lvol, socket, error);
    if (job)
        return job_to_json(job);
    lvol_discard(store, options.transit.id, &(struct error){0});
    return NULL;
}

/**
 * Start a job that copies a volume to another host, and then stays `in_step`.
 *
 * @param uri: The [URI](nbd-disks.md#uris) of the copy
 * @returns Job: the job
 */
RPC_METHOD(bdev_lvol_send)
{
    struct nbd_options destination = {0};
    const char *name, *uri, *id, *vm;
    struct lvol_transit transit;
    uint64_t rate = 0;
    struct lvol *lvol;
    struct job *job;

    if (!rpc_parse(params, error, REQUIRED("name", &name), REQUIRED("uri", &uri),
                   REQUIRED("id", &id), REQUIRED("vm", &vm), OPTIONAL("bytes_per_sec", &rate)) ||
        check_job_rate(rate, error) < 0 || bdev_nbd_set_uri(&destination, uri, error) < 0 ||
        !parse_transit(id, vm, &transit, error) || !(lvol = find_volume(name, error)) ||
        lvol_send(lvol, &transit, &destination, rate, &job, error) < 0)
        return NULL;
    return job_to_json(job);
}

/* It becomes a bdev, so that it can have its disk before the VM comes. The export goes on. */
static int conclude_arrival(struct lvol *lvol, struct error *error)
{
    const struct lvol_transit transit = lvol->record.transit;

    if (receiver_of(lvol))
        store_relaxed(&receiver_of(lvol)->is_whole, true);
    if (lvol_advance(lvol->store, transit.id, LVOL_ARRIVED, error) < 0 ||
        lvol_publish_in_transit(lvol, error) < 0)
        return error->code;
    /* While the sender is there, that is no trouble. */
    store_relaxed(&lvol->is_held, !receiving_job(lvol));
    return 0;
}

/**
 * Record the next state of a volume's migration.
 *
 * @param state: `arrived`, `leaving` or `handed_over`
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_advance)
{
    static const struct {
        enum lvol_transit_state from, to;
        int (*take)(struct lvol *lvol, struct error *error);
    } steps[] = {
        {LVOL_ARRIVING, LVOL_ARRIVED, conclude_arrival},
        {LVOL_NOT_IN_TRANSIT, LVOL_LEAVING, lvol_leave},
        {LVOL_LEAVING, LVOL_HANDED_OVER, lvol_give_away},
    };
    const char *alias, *id, *state;
    struct lvol *lvol;

    if (!rpc_parse(params, error, REQUIRED("name", &alias), REQUIRED("id", &id),
                   REQUIRED("state", &state)) ||
        !(lvol = find_transit(alias, id, error)))
        return NULL;

    const struct lvol_transit *transit = &lvol->record.transit;
    for (size_t i = 0; i < ARRAY_SIZE(steps); i++)
        if (transit->state == steps[i].from && (transit->remote || !transit->state) &&
            strcmp(state, lvol_transit_name(steps[i].to)) == 0)
            return rpc_true_unless(steps[i].take(lvol, error));
    return rpc_true_unless(fail(error, -EINVAL, "'%s' is %s, and cannot be made '%.40s'", alias,
                                lvol_transit_name(transit->state), state));
}

/**
 * Let QEMU migrate the disk of a volume that is being sent, until that is withdrawn or the daemon
 * restarts.
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, vhost_controller_offer_migration)
{
    struct vhost_controller *controller;
    const char *name;
    bool offered;

    if (!rpc_parse(params, error, REQUIRED("ctrlr", &name), REQUIRED("offered", &offered)) ||
        !(controller = vhost_controller_find(name, error)))
        return NULL;

    const struct bdev *bdev = controller->ops == &vhost_blk_ops ? blk_of(controller)->bdev : NULL;
    bdev = bdev ? bdev_shown(bdev) : NULL;
    if (offered && !(bdev && bdev->ops == &lvol_ops && lvol_sending(lvol_of(bdev), &(bool){0})))
        return rpc_true_unless(fail(error, -EINVAL,
                                    "controller '%s' is not the blk disk of a volume that is being "
                                    "sent to another host",
                                    controller->name));
    return rpc_true_unless(vhost_controller_offer_migration(controller, offered, error));
}
