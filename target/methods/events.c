/* Methods that follow events: Ringway's own, and SPDK's notifications. */
#include "base/events.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/control.h"
#include "target/methods/kinds.h"
#include "target/rpc/reasons.h"
#include "target/rpc/wait.h"

/** @section Events (rpc.md#events) */

#define TIMEOUT_MS_MAX 3600000
/* A wait for events does not notice that the daemon is stopping. */
#define LOOK_UP_NS (200 * NS_PER_MS)

static const struct {
    const char *spdk, *own;
} notifications[] = {
    {"bdev_register", "created"}, {"bdev_unregister", "deleted"}, {"bdev_resize", "resized"}};

/* Ids start again with each process. */
static json_t *instance(void)
{
    static uuid_t uuid;

    if (uuid_is_null(uuid))
        uuid_generate_random(uuid);
    return uuid_to_json(uuid);
}

static void await_event(uint64_t id, uint64_t deadline)
{
    while (events_next_id() <= id && clock_ns() < deadline && !rpc_waits_have_ended()) {
        control_unlock();
        events_read(id, NULL, 0, MIN(deadline, clock_ns() + LOOK_UP_NS));
        control_lock();
    }
}

/**
 * Get the events from `id` on.
 *
 * @param id: By default, the next
 * @param timeout: ms to wait for one, up to an hour
 * @returns dict[str, Any]: events, next_id, lost, instance
 * @python id as first, *, max as count
 */
RPC_METHOD(events_get)
{
    uint64_t id = events_next_id(), max = EVENTS_KEPT;
    uint32_t timeout_ms = 0;

    if (!rpc_parse(params, error, OPTIONAL("id", &id), OPTIONAL("max", &max),
                   OPTIONAL("timeout", &timeout_ms)))
        return NULL;
    if (timeout_ms > TIMEOUT_MS_MAX)
        return rpc_true_unless(fail(error, -EINVAL, "'timeout' is in ms, and at most an hour"));
    /* One that is ahead comes from an earlier process. */
    if (id > events_next_id())
        id = 0;
    await_event(id, clock_ns() + timeout_ms * NS_PER_MS);

    struct event_entry *entries = must_alloc(EVENTS_KEPT * sizeof(*entries));
    unsigned count = events_read(id, entries, MIN(max, EVENTS_KEPT), 0);
    uint64_t first = count ? entries[0].id : id;
    json_t *list = json_array();
    for (const struct event_entry *entry = entries; entry < entries + count; entry++)
        json_array_append_new(
            list, json_pack("{sI sI ss ss so so}", "id", (json_int_t)entry->id, "time_ms",
                            (json_int_t)entry->time_ms, "type", entry->type, "kind", entry->kind,
                            "name", text_to_json(entry->name), "text", text_to_json(entry->text)));
    free(entries);
    return json_pack("{so sI sI so}", "events", list, "next_id", (json_int_t)first + count, "lost",
                     (json_int_t)(first - id), "instance", instance());
}

/**
 * List the types of SPDK's notifications.
 *
 * @returns list[str]: `bdev_register`, `bdev_unregister`, `bdev_resize`
 */
RPC_METHOD(notify_get_types)
{
    if (!rpc_parse(params, error))
        return NULL;

    json_t *list = json_array();
    for (size_t i = 0; i < ARRAY_SIZE(notifications); i++)
        json_array_append_new(list, json_string(notifications[i].spdk));
    return list;
}

/**
 * Get the events about bdevs, from `id` on, in SPDK's form.
 *
 * @returns list[dict[str, Any]]: those events, as SPDK gives them: type, ctx, id
 * @python id as first, max as count
 */
RPC_METHOD(notify_get_notifications)
{
    uint64_t id = 0, max = UINT64_MAX;

    if (!rpc_parse(params, error, OPTIONAL("id", &id), OPTIONAL("max", &max)))
        return NULL;

    struct event_entry *entries = must_alloc(EVENTS_KEPT * sizeof(*entries));
    unsigned count = events_read(id, entries, EVENTS_KEPT, 0);
    json_t *list = json_array();
    for (const struct event_entry *entry = entries; entry < entries + count; entry++)
        for (size_t i = 0; i < ARRAY_SIZE(notifications) && json_array_size(list) < max; i++)
            if (strcmp(entry->kind, "bdev") == 0 && strcmp(entry->type, notifications[i].own) == 0)
                json_array_append_new(list, json_pack("{ss so sI}", "type", notifications[i].spdk,
                                                      "ctx", text_to_json(entry->name), "id",
                                                      (json_int_t)entry->id));
    free(entries);
    return list;
}
