/* Methods that find, open and close stores. */
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "bdev/backends/memory.h"
#include "bdev/lvol/transit.h"
#include "target/methods/bdev_lvol.h"
#include "target/methods/examine.h"
#include "target/nbd/import.h"
#include "target/objects/kind.h"
#include "target/objects/store_record.h"
#include "target/rpc/reasons.h"

/** @section Volume stores (volumes.md) */

static bool auto_examine = true;
/* By the name of a bdev, the UUID of a store of this host's that is on it and is not open. */
static json_t *closed_stores;
/* By the name of a bdev, why the store that was found on it is not open. */
static json_t *unopened;

static void note_unopened(const struct bdev *bdev, const char *name, const char *uuid,
                          const struct error *error)
{
    json_t *entry = describe_reason(error);

    json_object_update_new(entry,
                           json_pack("{ss so? ss? so}", "base_bdev", bdev->name, "name",
                                     *name ? text_to_json(name) : NULL, "uuid", *uuid ? uuid : NULL,
                                     "error", text_to_json(error->text)));
    unopened = unopened ?: json_object();
    json_object_set_new(unopened, bdev->name, entry);
}

void forget_unopened(const struct bdev *bdev)
{
    json_object_del(closed_stores, bdev->name);
    json_object_del(unopened, bdev->name);
}

const char *unopened_store_name(void)
{
    const char *bdev;
    json_t *entry;

    json_object_foreach (unopened, bdev, entry)
        if (bdev_find(bdev, NULL) && strcmp(spec_text(entry, "reason"), "store_foreign") != 0)
            return json_string_value(json_object_get(entry, "name")) ?: bdev;
    return NULL;
}

/**
 * List the stores that were found on bdevs and are not open, each with the reason.
 *
 * @returns list[dict[str, Any]]: the stores that were closed, or that the probe found and did not
 *     open: base_bdev, name, uuid, error, [reason](rpc.md#errors), remedy
 */
RPC_METHOD(bdev_lvol_get_unopened)
{
    const char *name;
    json_t *entry;
    void *next;

    if (!rpc_parse(params, error))
        return NULL;

    json_t *list = json_array();
    json_object_foreach_safe (unopened, next, name, entry)
        if (bdev_find(name, NULL))
            json_array_append(list, entry);
        else
            json_object_del(unopened, name);
    return list;
}

static bool starts_empty(const struct bdev *bdev)
{
    while (bdev->base)
        bdev = bdev->base;
    return bdev->ops == &bdev_null_ops || bdev->ops == &bdev_malloc_ops;
}

static void announce_store(struct lvol_store *store)
{
    forget_unopened(store->base);
    log_info("store '%s' is open on bdev '%s'%s", store->catalog.name, store->base->name,
             store->read_only ? ", read-only" : "");
    lvol_foreach (store, lvol)
        if (lvol->registered)
            apply_pending_split(&lvol->bdev);
    lvol_resolve_transits();
}

static int open_store(struct bdev *bdev, enum lvol_open_mode mode, struct error *error)
{
    struct lvol_store *store;
    int rc = lvol_store_open(bdev, mode, &store, error);

    if (rc < 0)
        return rc;
    import_sweep(store);
    announce_store(store);
    return 0;
}

static void note_closed(const struct bdev *bdev, json_t *uuid)
{
    closed_stores = closed_stores ?: json_object();
    json_object_set_new(closed_stores, bdev->name, uuid);
}

static void close_store(struct lvol_store *store, const struct error *why)
{
    char uuid[UUID_STR_LEN];

    uuid_unparse_lower(store->super.uuid, uuid);
    note_closed(store->base, json_string(uuid));
    note_unopened(store->base, store->catalog.name, uuid, why);
    lvol_store_close(store);
}

static const struct error closed_on_request = {-ENODEV, "it has been closed", "store_closed"};

int keep_store_closed(json_t *spec, struct error *error)
{
    const struct bdev *bdev = bdev_find(spec_text(spec, "name"), error);

    if (!bdev)
        return error->code;
    if (lvol_store_on(bdev))
        return 0;
    note_closed(bdev, json_string(spec_text(spec, "uuid")));
    note_unopened(bdev, spec_text(spec, "lvs_name"), spec_text(spec, "uuid"), &closed_on_request);
    return 0;
}

/* One that is not listed is only being read, or is not yet open. */
static const struct lvol_store *open_store_on(const struct bdev *bdev)
{
    const struct lvol_store *store = lvol_store_on(bdev);

    return store && store->link.tqe_prev ? store : NULL;
}

static int refuse_closed_twin(const struct bdev *bdev, const struct lvol_label *label,
                              struct error *error)
{
    const char *other;
    json_t *value;
    void *next;

    json_object_foreach_safe (closed_stores, next, other, value) {
        const struct bdev *twin = bdev_find(other, NULL);

        if (twin == bdev)
            continue;
        if (!twin || open_store_on(twin))
            json_object_del(closed_stores, other);
        else if (strcmp(json_string_value(value), label->uuid) == 0)
            return fail_for(
                error, -EEXIST, "store_copy", "bdev", bdev->name,
                "bdevs '%s' and '%s' both hold store '%s', and one may be a stale copy, so "
                "neither is open; bdev_examine opens the one that you name",
                other, bdev->name, label->name);
    }
    return 0;
}

/*
 * Nothing on two copies of a store tells which has the later writes. So unless one has been asked
 * for, recorded or put to use, neither is opened, whichever was found first.
 */
static int refuse_twin(const struct bdev *bdev, const struct lvol_label *label, struct error *error)
{
    struct lvol_store *open;
    uuid_t uuid;

    uuid_parse(label->uuid, uuid);
    if ((open = lvol_store_with_uuid(uuid))) {
        if (!open->probed || lvol_store_was_used(open))
            return 0; /* opening says that this is a copy */
        if (claim_store(open, error) < 0)
            return error->code;
        close_store(open, &(struct error){-EEXIST, "a copy of it was found", "store_copy"});
    }
    return refuse_closed_twin(bdev, label, error);
}

static int probe(struct bdev *bdev, struct lvol_label *label, struct error *error)
{
    int rc = lvol_store_identify(bdev, label, error);
    struct lvol_store *store;

    if (rc < 0)
        return rc;
    /* What a guest may have written must not even close another store. */
    if (label->sealed) {
        note_closed(bdev, json_string(label->uuid));
        if ((rc = check_unrecorded_elsewhere(bdev, label, error)) < 0 ||
            (rc = refuse_twin(bdev, label, error)) < 0)
            return rc;
    }
    if ((rc = lvol_store_open(bdev, LVOL_OPEN_PROBE, &store, error)) < 0)
        return rc;
    /* A copy may have been found while this one was being read. */
    if ((rc = refuse_closed_twin(bdev, label, error)) < 0)
        lvol_store_close(store);
    else
        announce_store(store);
    return rc;
}

void examine_new_bdev(struct bdev *bdev)
{
    struct lvol_label label = {0};
    struct bdev_stats discarded;
    struct error error;

    forget_unopened(bdev);
    if (!auto_examine || bdev->shared || (bdev->remote && !bdev->leaves_no_orphans) ||
        bdev->on_volume || starts_empty(bdev) || is_spoken_for(bdev) ||
        bdev->height + 1 == BDEV_HEIGHTS)
        return;

    int rc = probe(bdev, &label, &error);
    if (rc < 0 && rc != -ENOENT) {
        note_unopened(bdev, label.name, label.uuid, &error);
        log_line(rc == -EPERM ? LOG_LEVEL_WARNING : LOG_LEVEL_ERROR, "no store was opened: %s",
                 error.text);
    }
    /* A new bdev's statistics start at zero. */
    bdev_stats_collect(bdev, &discarded, BDEV_STATS_ALL);
}

void save_examine_options(json_t *calls)
{
    if (!auto_examine)
        save_call(calls, "bdev_set_options", json_pack("{sb}", "bdev_auto_examine", 0));
}

void save_examine(const struct bdev *bdev, json_t *calls)
{
    const struct lvol_store *store = open_store_on(bdev);
    json_t *found = json_object_get(unopened, bdev->name);

    if (saving_state && strcmp(spec_text(found, "reason"), closed_on_request.reason) == 0)
        json_array_append_new(calls, json_pack("{ss s{ss ss ss}}", "kind", "closed_store", "params",
                                               "name", bdev->name, "uuid", spec_text(found, "uuid"),
                                               "lvs_name", spec_text(found, "name")));
    if (!store || starts_empty(bdev))
        return;

    json_t *params =
        json_pack("{ss so so*}", "name", bdev->name, "uuid", uuid_to_json(store->super.uuid),
                  "lvs_name", json_string(store->catalog.name));
    if (store->salvaged)
        json_object_set_new(params, "salvage", json_true());
    if (store->guessing)
        json_object_set_new(params, "guess", json_true());
    save_call(calls, "bdev_examine", params);
}

void examine_note_saved(void)
{
    struct lvol_store *store;

    TAILQ_FOREACH (store, &lvol_stores, link)
        store->probed = false;
}

/**
 * Choose whether stores are [found by themselves](volumes.md#finding-a-store).
 *
 * SPDK's other parameters size pools that Ringway does not have.
 */
RPC_METHOD(bdev_set_options)
{
    if (!rpc_parse(params, error, OPTIONAL("bdev_auto_examine", &auto_examine), OTHERS_IGNORED))
        return NULL;
    if (json_object_size(params) != (json_object_get(params, "bdev_auto_examine") ? 1 : 0))
        log_limited(LOG_LEVEL_INFO,
                    "bdev_set_options has no effect in Ringway, but for bdev_auto_examine");
    return json_true();
}

static int refuse_other_store(const struct bdev *bdev, const char *name, struct error *error)
{
    return fail_for(error, -EUCLEAN, "store_absent", "bdev", bdev->name,
                    "bdev '%s' holds store '%s', but not the one with the recorded UUID",
                    bdev->name, name);
}

static int confirm_open(struct lvol_store *store, const uuid_t expected, enum lvol_open_mode mode,
                        struct error *error)
{
    if (!uuid_is_null(expected) && uuid_compare(expected, store->super.uuid) != 0)
        return refuse_other_store(store->base, store->catalog.name, error);
    if ((mode >= LVOL_OPEN_SALVAGE) != store->salvaged ||
        (mode == LVOL_OPEN_GUESS) != store->guessing)
        return fail(error, -EBUSY,
                    "store '%s' is open in another way; bdev_lvol_close_lvstore closes it",
                    store->catalog.name);
    store->probed = false;
    return 0;
}

/* `expected` is the store's UUID, or null for any. */
static int open_on_request(struct bdev *bdev, const uuid_t expected, enum lvol_open_mode mode,
                           struct error *error)
{
    struct lvol_label label;
    int rc = lvol_store_identify(bdev, &label, error);
    uuid_t found;

    if (rc == -ENOENT && (!uuid_is_null(expected) || find_store_record(bdev, NULL)))
        return fail_for(error, -EUCLEAN, "store_absent", "bdev", bdev->name,
                        "a store is recorded here, but %s", error->text);
    /* As in SPDK, it is no failure to find nothing. */
    if (rc < 0)
        return rc == -ENOENT && mode == LVOL_OPEN_ADOPT ? 0 : rc;
    uuid_parse(label.uuid, found);
    if (!uuid_is_null(expected) && uuid_compare(expected, found) != 0)
        return refuse_other_store(bdev, label.name, error);
    return check_unrecorded_elsewhere(bdev, &label, error) ?: open_store(bdev, mode, error);
}

static int open_copy(struct bdev *bdev, const char *name, struct error *error)
{
    const json_t *record = find_store_record(bdev, NULL);
    struct lvol_store *store;
    int rc;

    if (record)
        return refuse_for_record(record, -EBUSY, "give that up with state_forget first", error);
    if (lvol_store_on(bdev))
        return fail(error, -EBUSY, "store '%s' is open; bdev_lvol_close_lvstore closes it",
                    lvol_store_on(bdev)->catalog.name);
    if ((rc = check_store_name_unrecorded(name, error)) == 0 &&
        (rc = lvol_store_open_copy(bdev, name, &store, error)) == 0)
        announce_store(store);
    return rc;
}

/**
 * Open the store on a bdev, whichever host made it. `salvage` opens it read-only.
 *
 * `copy_as` makes a copy a store of its own, with that name and with new UUIDs.
 *
 * @param uuid, lvs_name: For the [record](volumes.md#records-and-copies) of a store
 * @returns None: true, also when there is no store and none is
 *     [recorded](volumes.md#records-and-copies)
 */
RPC_METHOD(bdev_examine)
{
    const char *name, *uuid_text = NULL, *copy_name = NULL;
    const char *store_name; /* a record's, which only keeps that name for its store */
    bool salvage = false, guess = false;
    struct bdev *bdev;
    uuid_t uuid;

    if (!rpc_parse(params, error, REQUIRED("name", &name), OPTIONAL("salvage", &salvage),
                   OPTIONAL("guess", &guess), OPTIONAL("copy_as", &copy_name),
                   OPTIONAL("uuid", &uuid_text), OPTIONAL("lvs_name", &store_name)) ||
        !parse_uuid(uuid_text, uuid, error) || !(bdev = bdev_find(name, error)))
        return NULL;
    if (guess && !salvage)
        return rpc_true_unless(fail(error, -EINVAL, "'guess' needs 'salvage'"));
    if (copy_name && (salvage || uuid_text))
        return rpc_true_unless(fail(error, -EINVAL, "'copy_as' takes no 'salvage' or 'uuid'"));
    if (copy_name)
        return rpc_true_unless(open_copy(bdev, copy_name, error));

    enum lvol_open_mode mode = guess     ? LVOL_OPEN_GUESS
                               : salvage ? LVOL_OPEN_SALVAGE
                                         : LVOL_OPEN_ADOPT;
    struct lvol_store *store = lvol_store_on(bdev);
    return rpc_true_unless(store ? confirm_open(store, uuid, mode, error)
                                 : open_on_request(bdev, uuid, mode, error));
}

/**
 * Stop using a store, and leave it on its bdev.
 *
 * @param uuid, lvs_name: The store, by one of the two
 * @returns None: true. Without `force`, refused while a volume is in use. The saved state keeps it
 *     closed, and keeps its volumes' limits and splits for when it is opened
 * @python lvs_name
 */
RPC_METHOD(bdev_lvol_close_lvstore)
{
    struct lvol_store *store = parse_store_to_remove(params, error);

    if (!store)
        return NULL;
    close_store(store, &closed_on_request);
    return json_true();
}
