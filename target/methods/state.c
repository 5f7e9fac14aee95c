/* Methods about the records, the saved state and the calls that are under way. */
#include "base/clock.h"
#include "base/control.h"
#include "target/methods/kinds.h"
#include "target/objects/guard.h"
#include "target/objects/save.h"
#include "target/objects/sync.h"
#include "target/rpc/reasons.h"

/** @section Saved state (survival.md) */

static json_t *identify(const struct record *record)
{
    return record ? json_pack("{ss ss}", "kind", record->kind->name, "name", record_name(record))
                  : json_null();
}

static struct error failure_of(const struct record *record)
{
    if (record->failure.code)
        return record->failure;
    return (struct error){-EINPROGRESS, "it is being opened, and its storage has not answered yet"};
}

static json_t *describe_missing(const struct record *record)
{
    const struct record *cause = record_cause(record);
    struct error own = failure_of(record), root = failure_of(cause ?: record);
    json_t *entry = identify(record), *params = json_deep_copy(record->spec);
    char text[sizeof(own.text) + 64];

    drop_ceph_secrets(params);
    json_object_update_new(
        entry, json_pack("{ss ss so si so so}", "subsystem", kind_subsystem(record->kind), "method",
                         record->kind->open, "params", params, "code", rpc_error_code(&own),
                         "error", text_to_json(rpc_error_text(&own, text, sizeof(text))), "cause",
                         identify(cause)));
    json_object_update_new(entry, describe_reason(&root));
    return entry;
}

/**
 * List the saved calls that still fail, each with its error.
 *
 * @returns list[MissingCall]: the missing records: kind, name, subsystem, method, params, code and
 *     error. `cause` is the lowest missing record that one depends on, or null.
 *     [`reason`](rpc.md#errors) and `remedy` are that cause's, or else its own
 */
RPC_METHOD(state_get_missing)
{
    const struct record *record;

    if (!rpc_parse(params, error))
        return NULL;

    json_t *list = json_array();
    for (int role = 0; role < ROLES; role++)
        TAILQ_FOREACH (record, &records[role], role_link)
            if (record->status == RECORD_MISSING && !record_is_dormant(record))
                json_array_append_new(list, describe_missing(record));
    return list;
}

static json_t *describe_record(const struct record *record)
{
    const struct record_kind *kind = record->kind;
    const struct record *needs[] = {
        record_below(record),
        record_with_role(kind->shared, spec_text(record->spec, kind->shared_key), ROLE_SETTING),
        kind->role > ROLE_SCSI ? TAILQ_FIRST(&record->subject->records) : NULL};
    json_t *entry = identify(record), *depends_on = json_array();

    for (size_t i = 0; i < ARRAY_SIZE(needs); i++)
        if (needs[i] && needs[i]->kind->subject != SUBJECT_DAEMON && needs[i] != record)
            json_array_append_new(depends_on, identify(needs[i]));
    json_object_update_new(entry, json_pack("{ss so}", "status",
                                            record->status == RECORD_OPEN ? "open"
                                            : record_is_dormant(record)   ? "dormant"
                                                                          : "missing",
                                            "depends_on", depends_on));
    return entry;
}

/**
 * List every record, with its status and what it depends on.
 *
 * @returns list[dict[str, Any]]: a list: kind, name, depends_on, status
 */
RPC_METHOD(state_get_records)
{
    const struct record *record;

    if (!rpc_parse(params, error))
        return NULL;

    json_t *list = json_array();
    records_foreach (record)
        json_array_append_new(list, describe_record(record));
    return list;
}

/**
 * Give up a missing bdev with what depends on it, a controller's missing records, or a [store's
 * record](volumes.md#records-and-copies). Give one of the three parameters.
 *
 * @param lvs_name: Only the store's record. Disks on its volumes go on waiting
 * @python name
 */
RPC_METHOD(state_forget)
{
    const char *name = NULL, *controller = NULL, *store = NULL;

    if (!rpc_parse(params, error, OPTIONAL("name", &name), OPTIONAL("ctrlr", &controller),
                   OPTIONAL("lvs_name", &store)))
        return NULL;
    if (!!name + !!controller + !!store != 1)
        return rpc_true_unless(
            fail(error, -EINVAL, "give one of 'name', for a bdev, 'ctrlr' and 'lvs_name'"));

    int count = name    ? forget_bdev(name, error)
                : store ? forget_stores(NULL, store, error)
                        : forget_controller(controller, error);
    return rpc_true_unless(count ?: fail(error, -ENODEV,
                                         "nothing about '%.140s' is missing; see state_get_missing",
                                         name ?: controller ?: store));
}

/**
 * Tell whether all is saved, and why the state cannot be written if it cannot.
 *
 * @returns dict[str, Any]: folder, saved, error, and [epoch](survival.md#reading-the-whole-host)
 */
RPC_METHOD(state_get_status)
{
    const struct error *failure = state_failure();
    char text[sizeof(failure->text) + 64];

    if (!rpc_parse(params, error))
        return NULL;
    return json_pack("{so? sb so? so?}", "folder",
                     state_folder() ? text_to_json(state_folder()) : NULL, "saved",
                     state_folder() && !state_is_behind(), "error",
                     failure ? text_to_json(rpc_error_text(failure, text, sizeof(text))) : NULL,
                     "epoch", objects_are_going() ? NULL : json_integer(objects_epoch));
}

/**
 * List the calls that are waiting for storage.
 *
 * @returns list[dict[str, Any]]: a list: method, object, waits_for, waited_ms
 */
RPC_METHOD(state_get_calls)
{
    const struct control_task *task;

    if (!rpc_parse(params, error))
        return NULL;

    json_t *list = json_array();
    LIST_FOREACH (task, &control_tasks, link)
        if (task->unlocked_since_ns)
            json_array_append_new(
                list, json_pack("{ss s{ss so} ss sI}", "method", task->what, "object", "kind",
                                task->claims->kind, "name", text_to_json(task->claims->name),
                                "waits_for", task->awaited, "waited_ms",
                                (json_int_t)((clock_ns() - task->unlocked_since_ns) / NS_PER_MS)));
    return list;
}
