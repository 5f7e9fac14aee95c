#include "target/objects/sync.h"

#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/control.h"
#include "base/events.h"
#include "base/log.h"
#include "bdev/layers/luks.h"
#include "bdev/lvol.h"
#include "target/methods/kinds.h"
#include "target/objects/failure.h"
#include "target/objects/save.h"
#include "target/spdk/queue_depth.h"
#include "vhost/blk/blk.h"
#include "vhost/scsi/virtio/controller.h"

/* A removal that takes longer waits for sick storage, and nobody should wait for it in turn. */
#define REMOVAL_STALL_NS (2 * NS_PER_S)

bool saving_state;

/*
 * By a subject's type, as one digit, and name: true, or for a SCSI controller that is not claimed,
 * the set of bdevs whose LUNs may have gone. Other tasks may be in the middle of its other LUNs.
 */
static __thread json_t *touched;
static __thread json_t *changes;
static uint64_t sync_count;

static void touch(enum subject_type type, const char *name, const char *only_bdev)
{
    char key[NAME_BYTES + 1];

    if (!control_task)
        return;
    snprintf(key, sizeof(key), "%c%s", '0' + type, name);
    touched = touched ?: json_object();
    if (!only_bdev || !json_object_get(touched, key))
        json_object_set_new_nocheck(touched, key, only_bdev ? json_object() : json_true());
    if (only_bdev) /* this does nothing to `true` */
        json_object_set_new_nocheck(json_object_get(touched, key), only_bdev, json_true());
}

void objects_touch(enum subject_type type, const char *name)
{
    touch(type, name, NULL);
}

static int claim_disks(const struct vhost_controller *controller, struct error *error)
{
    if (controller->ops == &vhost_blk_ops)
        return blk_of(controller)->bdev ? bdev_claim(blk_of(controller)->bdev, error) : 0;
    for (unsigned i = 0; i < SCSI_TARGETS; i++) {
        const struct scsi_target *target = scsi_of(controller)->port.targets[i];

        for (const struct scsi_lun *lun = scsi_next_lun(target, 0); lun;
             lun = scsi_next_lun(target, lun->number + 1))
            if (bdev_claim(lun->bdev, error) < 0)
                return error->code;
    }
    return 0;
}

int objects_claim_controller(const char *name, struct error *error)
{
    const struct vhost_controller *controller = vhost_controller_find(name, error);
    int rc;

    name = controller ? controller->name : name;
    if ((rc = control_claim("controller", name, error)) == 0 &&
        (!controller || (rc = claim_disks(controller, error)) == 0))
        objects_touch(SUBJECT_CONTROLLER, name);
    return rc;
}

/* While it waits for a VM's I/O, a controller no longer shows which stack it belongs to. */
static void keep_controllers(const struct bdev *bdev)
{
    const struct bdev_user *user;

    bdev = luks_cover_of(bdev) ?: bdev;
    TAILQ_FOREACH (user, &bdev->users, link) {
        if (!user->vms)
            continue;

        const struct vhost_controller *controller =
            container_of(user->vms, struct vhost_controller, vms);
        control_keep("controller", controller->name);
        touch(SUBJECT_CONTROLLER, controller->name,
              controller->ops == &vhost_blk_ops ? NULL : bdev_shown(bdev)->name);
    }
}

static void note_removal(void)
{
    objects_epoch++;
    if (control_task && !control_task->removing_since_ns)
        control_task->removing_since_ns = clock_ns();
}

bool objects_are_going(void)
{
    const struct control_task *task;

    LIST_FOREACH (task, &control_tasks, link)
        if (task->removing_since_ns && clock_ns() - task->removing_since_ns < REMOVAL_STALL_NS)
            return true;
    return false;
}

static void on_bdev_changed(struct bdev *bdev, enum bdev_change change)
{
    objects_touch(SUBJECT_BDEV, bdev->name);
    if (bdev->base)
        objects_touch(SUBJECT_BDEV, bdev->base->name);
    /* A layer that has gone no longer shows which stack it belonged to. */
    if (change == BDEV_REMOVED && subject_find(SUBJECT_BDEV, bdev->name))
        control_keep("bdev", bdev->name);
    if (change == BDEV_REMOVED)
        queue_depth_forget(bdev);
    if (change == BDEV_ADDED)
        lvol_offer_source(bdev);
    if (change == BDEV_EVICTING)
        note_removal();
    if (change == BDEV_EVICTING || change == BDEV_HANDED_OVER)
        keep_controllers(bdev);
    else if (change != BDEV_CLAIMED && !bdev->is_cover)
        events_post(change == BDEV_ADDED     ? "created"
                    : change == BDEV_REMOVED ? "deleted"
                                             : "resized",
                    "bdev", bdev->name, "%s", bdev->alias[0] ? bdev->alias : bdev->ops->kind);
}

__attribute__((constructor)) static void observe_bdevs(void)
{
    bdev_observer.changed = on_bdev_changed;
}

static void note_change(const struct record *record, json_t *before, json_t *after)
{
    const struct record_kind *kind = record->kind;
    bool is_controller = kind->role == ROLE_BLK || kind->role == ROLE_SCSI;
    bool is_store = kind->role == ROLE_STORE || kind->role == ROLE_SALVAGE;

    changes = changes ?: json_array();
    json_array_append_new(
        changes, json_pack("{ss sO* sO*}", "kind", kind->name, "before", before, "after", after));
    /* A bdev tells of itself. */
    if (kind->subject != SUBJECT_BDEV || kind->role != ROLE_PROVIDER)
        events_post(!before  ? "created"
                    : !after ? "deleted"
                             : "changed",
                    is_controller ? "controller" : kind->name,
                    is_store ? spec_text(record->spec, "lvs_name") : record_name(record), "%s",
                    record_bdev(record));
}

void objects_drop(struct record *record)
{
    note_change(record, record->spec, NULL);
    state_note(record, true);
    record_free(record);
}

static void find_store_under(const char *bdev_name, char uuid[UUID_STR_LEN])
{
    const struct bdev *bdev = bdev_find(bdev_name, NULL);

    if (bdev)
        uuid[0] = '\0';
    while (bdev && bdev->ops != &lvol_ops)
        bdev = bdev->base;
    if (bdev)
        uuid_unparse_lower(lvol_of(bdev)->store->super.uuid, uuid);
}

static void put(const struct record_kind *kind, json_t *spec)
{
    struct record *record = record_find(kind, spec);
    bool is_new = !record;
    char store[UUID_STR_LEN];

    record = record ?: record_add(kind, spec, RECORD_OPEN);
    record->seen_in_sync = sync_count;
    memcpy(store, record->store, sizeof(store));
    find_store_under(record_bdev(record), record->store);

    bool differs = is_new || !json_equal(spec, record->spec);
    if (differs) {
        note_change(record, is_new ? NULL : record->spec, spec);
        record_set_spec(record, spec);
    }
    if (differs || strcmp(store, record->store) != 0)
        state_note(record, false);
    if (!record->opening)
        record_set_status(record, RECORD_OPEN);
}

static json_t *describe(enum subject_type type, const char *name)
{
    json_t *calls = json_array();

    saving_state = true;
    if (type == SUBJECT_DAEMON)
        save_settings(calls);
    else if (type == SUBJECT_CLUSTER)
        save_ceph_cluster(name, calls);
    else if (type == SUBJECT_GROUP)
        save_group(name, calls);
    else if (type == SUBJECT_DRIVE)
        save_nvme_drive(name, calls);
    else if (type == SUBJECT_BDEV)
        save_bdev_named(name, calls);
    else
        save_controller_named(name, calls);
    saving_state = false;
    return calls;
}

static bool is_in_scope(const json_t *scope, const struct record_kind *kind, const json_t *spec)
{
    return json_is_true(scope) || json_object_get(scope, spec_text(spec, kind->bdev_key));
}

/* What waited for a closed store to be opened, which it now never will be. */
static void drop_dormant(const char *store)
{
    uuid_t uuid;

    if (record_of_store(store) || uuid_parse(store, uuid) < 0 || lvol_store_with_uuid(uuid))
        return;
    for (enum role role = ROLE_SPLIT; role <= ROLE_LIMIT; role++)
        for (struct record *record = TAILQ_FIRST(&awaited[role]), *next; record; record = next) {
            next = TAILQ_NEXT(record, awaited_link);
            if ((role == ROLE_SPLIT || role == ROLE_LIMIT) && !record->opening &&
                strcmp(record->store, store) == 0)
                objects_drop(record);
        }
}

static void lose(struct record *record, bool vanished)
{
    const struct record *store = record_of_store(record->store);
    enum role role = record->kind->role;

    if (vanished) {
        record_set_status(record, RECORD_MISSING);
        record_note_failure(
            record, &(struct error){-ENODEV, "its drive has been removed", "device_absent"});
    } else if (store && (role == ROLE_LIMIT || role == ROLE_SPLIT) &&
               store->kind->role == ROLE_CLOSED) {
        record_set_status(record, RECORD_MISSING);
    } else {
        json_t *spec = json_incref(record->spec);

        objects_drop(record);
        if (role == ROLE_CLOSED)
            drop_dormant(spec_text(spec, "uuid"));
        json_decref(spec);
    }
}

static void put_described(enum subject_type type, const char *name, const json_t *scope)
{
    json_t *calls = describe(type, name), *call;
    size_t index;

    json_array_foreach (calls, index, call) {
        json_t *spec = json_object_get(call, "params");
        const struct record_kind *kind =
            kind_named(spec_text(call, "kind")) ?: kind_opened_by(spec_text(call, "method"), spec);

        ASSERT(kind);
        if (is_in_scope(scope, kind, spec))
            put(kind, spec);
    }
    json_decref(calls);
}

static bool is_store(const struct record *record)
{
    return record->kind->role >= ROLE_STORE && record->kind->role <= ROLE_CLOSED;
}

static void lose_unseen(struct subject *subject, const json_t *scope, bool stores, bool vanished)
{
    for (struct record *record = subject ? TAILQ_FIRST(&subject->records) : NULL, *next; record;
         record = next) {
        next = TAILQ_NEXT(record, subject_link);
        if (record->status == RECORD_OPEN && record->seen_in_sync != sync_count &&
            is_store(record) == stores && is_in_scope(scope, record->kind, record->spec))
            lose(record, vanished);
    }
}

void objects_sync(bool vanished)
{
    const char *key;
    json_t *scope;

    luks_close_idle_covers();
    sync_count++;
    objects_touch(SUBJECT_DAEMON, "");
    json_object_foreach (touched, key, scope)
        put_described(key[0] - '0', key + 1, scope);
    /* Stores first, since what was on their volumes is kept if they have only been closed. */
    for (int stores = 1; stores >= 0; stores--)
        json_object_foreach (touched, key, scope)
            lose_unseen(subject_find(key[0] - '0', key + 1), scope, stores, vanished);
    json_decref(touched);
    touched = NULL;
    if (control_task)
        control_task->removing_since_ns = 0;
}

json_t *objects_changes(void)
{
    return changes;
}

void objects_keep_changes(void)
{
    json_decref(changes);
    changes = NULL;
}
