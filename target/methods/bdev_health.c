/* The method that tells each bdev's status. */
#include <string.h>

#include "base/clock.h"
#include "target/methods/kinds.h"

/** @section Statistics and health (health.md) */

static json_int_t ms_of(uint64_t ticks)
{
    return ticks_to_ns(ticks) / NS_PER_MS;
}

static json_int_t ms_since(uint64_t ticks)
{
    uint64_t now = clock_ticks();

    return ms_of(now - MIN(now, ticks));
}

static json_t *last_error_of(const struct bdev_health *health)
{
    int code = health->last_error.code;

    if (!code)
        return json_null();
    return json_pack("{ss si ss sI}", "operation", bdev_op_name(health->last_error.op), "code",
                     code, "message", strerror(-code), "age_ms",
                     ms_since(health->last_error.ticks));
}

static json_t *health_of(const struct bdev *bdev)
{
    json_t *errors = json_object();
    struct bdev_health health;

    bdev_health_get(bdev, &health);
    for (int op = 0; op < BDEV_OPS; op++)
        json_object_set_new(errors, bdev_op_name(op), json_integer(health.errors[op] & INT64_MAX));

    const struct bdev_finding *finding = &health.finding;
    /* A path may have been cut within a character. */
    json_t *cause =
        finding->reason ? json_string(finding->cause) ?: json_string("see the log") : NULL;
    return json_pack("{ss ss? ss? ss ss? ss? so? sI sI sI so so}", "name", bdev->name, "alias",
                     bdev->alias[0] ? bdev->alias : NULL, "base",
                     bdev->base ? bdev->base->name : NULL, "status",
                     bdev_status_name(finding->status), "reason", finding->reason, "origin",
                     finding->reason ? health.origin : NULL, "cause", cause, "status_age_ms",
                     ms_since(health.status_ticks), "in_flight", (json_int_t)health.in_flight,
                     "oldest_request_ms", ms_of(health.oldest_ticks), "errors", errors,
                     "last_error", last_error_of(&health));
}

/**
 * Give the status of all open bdevs, or of one.
 *
 * @returns list[BdevHealth]: each bdev's [status](health.md#statuses)
 * @python name
 */
RPC_METHOD(bdev_get_health)
{
    const char *name = NULL;
    struct bdev *bdev = NULL;

    if (!rpc_parse(params, error, OPTIONAL("name", &name)) ||
        (name && !(bdev = bdev_find(name, error))))
        return NULL;
    bdev_health_refresh();
    if (bdev)
        return json_pack("[o]", health_of(bdev));

    json_t *list = json_array();
    bdev_foreach (bdev)
        if (!bdev->is_cover)
            json_array_append_new(list, health_of(bdev));
    return list;
}
