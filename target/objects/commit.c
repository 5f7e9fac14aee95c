#include "target/objects/commit.h"

#include "bdev/lvol.h"
#include "target/objects/restore.h"
#include "target/objects/save.h"
#include "target/objects/sync.h"
#include "target/rpc/method.h"

/* The call that turns `after`, which may be NULL, into `before`, which may be too. */
static const char *plan_undo(const struct record_kind *kind, json_t *before, json_t *after,
                             json_t *params)
{
    const char *const keys[] = {kind->subject_key, kind->keys[0], kind->keys[1]};

    if (!before && (kind->role == ROLE_STORE || kind->role == ROLE_SALVAGE)) {
        json_object_set(params, "uuid", json_object_get(after, "uuid"));
        return "bdev_lvol_close_lvstore";
    }
    for (size_t i = 0; i < ARRAY_SIZE(keys); i++)
        if (keys[i] && json_object_get(after, keys[i]))
            json_object_set(params, keys[i], json_object_get(after, keys[i]));
    if (!before && kind->role == ROLE_LUN)
        json_object_update_missing_new(params, json_pack("{si}", "lun", 0));
    if (!before && kind->close)
        return kind->close;
    json_object_update_new(params, json_loads(kind->defaults ?: "{}", 0, NULL));
    json_object_update(params, before);
    return before || kind->defaults ? kind->open : NULL;
}

static bool undo_change(json_t *change)
{
    const struct record_kind *kind = kind_named(spec_text(change, "kind"));
    json_t *before = json_object_get(change, "before"), *after = json_object_get(change, "after");
    json_t *params = json_object();
    const char *method = plan_undo(kind, before, after, params);
    struct error error;

    if (method && (kind->subject != SUBJECT_CONTROLLER ||
                   objects_claim_controller(spec_text(params, "ctrlr"), &error) == 0))
        json_decref(rpc_call(method, params, &error));
    json_decref(params);
    objects_sync(false);

    const struct record *record = record_find(kind, before ?: after);
    return before ? record && json_equal(record->spec, before) : !record;
}

static bool undo(void)
{
    json_t *done = json_copy(objects_changes()), *change;
    bool undone = true;
    size_t index;

    /* What was on a bdev that has been deleted may be lost, and is not replaced by a blank. */
    json_array_foreach (done, index, change)
        undone &= json_object_get(change, "after") ||
                  kind_named(spec_text(change, "kind"))->role != ROLE_PROVIDER;
    for (index = json_array_size(done); undone && index-- > 0;)
        undone = undo_change(json_array_get(done, index));
    json_decref(done);
    return undone;
}

int objects_commit(struct error *error)
{
    objects_sync(false);
    lvol_retry_sources();
    restore_after_change();

    uint64_t mark = state_mark();
    int rc = objects_changes() ? state_save(error) : 0;
    struct error again;

    if (rc < 0 && !undo())
        fail_for(error, rc, "unsaved", "file", state_folder(),
                 "%s; the change is in effect, and will be saved as soon as that is possible",
                 error->text);
    /* Another task's write may have taken the change along meanwhile. */
    else if (rc < 0 && state_save(&again) < 0 && state_has_reached(mark))
        fail_for(error, rc, "unsaved", "file", state_folder(),
                 "%s; the change is undone, but a restart brings it back until that is saved too",
                 error->text);
    else if (rc < 0)
        fail_for(error, rc, "state_unwritable", "file", state_folder(),
                 "%s; the change has been taken back", error->text);
    objects_keep_changes();
    return rc;
}

void objects_commit_found(bool vanished)
{
    struct error error;

    objects_sync(vanished);
    lvol_retry_sources();
    objects_keep_changes();
    restore_soon();
    state_save(&error);
}
