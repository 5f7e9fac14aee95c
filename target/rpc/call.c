#include "target/rpc/call.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "target/methods/vhost_serial.h"
#include "target/objects/commit.h"
#include "target/objects/guard.h"
#include "target/objects/restore.h"
#include "target/objects/save.h"
#include "target/objects/sync.h"
#include "target/rpc/monitor.h"
#include "target/rpc/task.h"
#include "target/rpc/wait.h"
#include "target/spdk/adapter.h"

#define CLAIM_POLL_NS (20 * NS_PER_MS)
#define LOGGED_TEXT_BYTES_MAX 256

/* Shared by a client's thread and its task, under the control lock. */
struct call {
    const struct rpc_method *method;
    json_t *params, *result;
    struct ucred caller;
    struct error error;
    bool abandoned, is_of_config;
};

/* Of a client's thread, which serves one connection. */
static __thread bool loads_config, from_spdk;

static json_t *try_once(const char *method, json_t *params, struct error *error)
{
    const char *controller = json_string_value(json_object_get(params, "ctrlr"));

    control_task->owner_unlocked_since_ns = 0;
    if ((controller && objects_claim_controller(controller, error) < 0) ||
        guard_call(method, params, error) < 0)
        return NULL;
    return rpc_call(method, params, error);
}

/* A call waits its turn behind another, unless that one is itself stuck. */
static json_t *try_in_turn(const char *method, json_t *params, struct error *error)
{
    uint64_t deadline = clock_ns() + call_timeout_ns;
    json_t *result;

    while (!(result = try_once(method, params, error)) && error_is(error, "busy")) {
        uint64_t now = clock_ns(), since = control_task->owner_unlocked_since_ns;

        objects_sync(false);
        if (now >= deadline || (since && now - since > call_timeout_ns / 4) ||
            !rpc_wait_for_change(now + CLAIM_POLL_NS))
            break;
    }
    return result;
}

json_t *call_for_config(const char *method, json_t *params, struct error *error)
{
    replaying_disks = true;
    json_t *result = try_in_turn(method, params, error);

    replaying_disks = false;
    objects_sync(false);
    objects_keep_changes();
    control_drop_claims();
    return result;
}

/* Objects are left out, since Ceph's keys are in those. */
static void log_change(const struct call *call)
{
    json_t *shown = json_object(), *value;
    const char *key;

    json_object_foreach (call->params, key, value)
        if (!json_is_object(value) && !json_is_array(value) &&
            json_string_length(value) <= LOGGED_TEXT_BYTES_MAX)
            json_object_set(shown, key, value);

    char *text = json_dumps(shown, JSON_COMPACT);
    log_info("uid %d, pid %d: %s %s", (int)call->caller.uid, (int)call->caller.pid,
             call->method->name, text ?: "");
    free(text);
    json_decref(shown);
}

static void make_change(struct call *call)
{
    enum rpc_effect effect = call->method->effect;
    struct error failure;

    if (effect == RPC_CHANGES && state_prepare(&call->error) < 0) {
        fail_for(&call->error, call->error.code, "state_unwritable", "file", state_folder(),
                 "%s; nothing was changed", call->error.text);
        return;
    }
    control_drop_claims();
    replaying_disks = call->is_of_config;
    call->result = try_in_turn(call->method->name, call->params, &call->error);

    replaying_disks = true; /* for a deletion that has to be taken back */
    /* Also after a failure, which can have cost a bdev its users. */
    int rc = objects_commit(&failure);
    replaying_disks = false;
    if (call->result && effect != RPC_USES && (rc == 0 || error_is(&failure, "unsaved")))
        log_change(call);
    if (call->result && rc < 0) {
        json_decref(call->result);
        call->result = NULL;
        call->error = failure;
    }
}

static void call_free(struct call *call)
{
    json_decref(call->params);
    free(call);
}

static void run_call(void *argument)
{
    struct call *call = argument;

    make_change(call);
    if (!call->abandoned)
        return;
    if (!call->result)
        log_warning("%s, which had stalled, has failed: %s", call->method->name, call->error.text);
    json_decref(call->result);
    call_free(call);
}

static json_t *run_for_client(const char *name, json_t *params, struct ucred caller,
                              struct error *error)
{
    const struct rpc_method *method = rpc_find(name);

    if (serving_monitor)
        return monitor_call(name, params, error);
    /* SPDK's load_config runs in its client, and this question is the only sign of it. */
    if (strcmp(name, "rpc_get_methods") == 0 && json_is_true(json_object_get(params, "current")))
        loads_config = true;
    if (!method || !method->handler || method->effect == RPC_LOOKS)
        return rpc_call(name, params, error);

    struct call *call = must_alloc(sizeof(*call));
    *call =
        (struct call){method, json_incref(params), .caller = caller, .is_of_config = loads_config};

    int rc = task_run(method->name, run_call, call, call_timeout_ns, error);
    if (rc == -ETIMEDOUT) {
        log_warning("%s", error->text);
        call->abandoned = true;
        return NULL;
    }

    json_t *result = call->result;
    if (rc == 0 && !result)
        *error = call->error;
    call_free(call);
    return result;
}

json_t *call_for_client(const char *name, json_t *params, struct ucred caller, struct error *error)
{
    json_t *result = NULL;

    if (spdk_check_allowed(name, error) == 0) {
        spdk_adapt_call(name, params, &from_spdk);
        result = run_for_client(name, params, caller, error);
    }
    log_detail(LOG_TOPIC_RPC, "uid %d, pid %d called %.100s: %s", (int)caller.uid, (int)caller.pid,
               name, result ? "done" : error->text);
    return result;
}
