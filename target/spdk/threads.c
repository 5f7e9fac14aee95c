/* SPDK's lightweight threads. Ringway has none, so each reactor stands for one. */
#include "base/clock.h"
#include "base/cpumask.h"
#include "base/lcores.h"
#include "base/reactor.h"
#include "target/rpc/method.h"

/** @section The daemon (daemon.md) */

struct census {
    unsigned pollers, timers;
};

static void count_on_reactor(void *argument)
{
    struct census *census = argument;

    for (int phase = 0; phase < POLL_PHASES; phase++)
        for (const struct poller *each = reactor_self->pollers[phase]; each; each = each->next)
            census->pollers++;
    census->timers = reactor_self->timers.count;
}

static json_t *describe(struct reactor *reactor)
{
    struct reactor_times times = reactor_times(reactor);
    int lcore = lcore_of_cpu(reactor->cpu);
    char mask[CPUMASK_TEXT_BYTES];
    struct census census = {0};
    cpu_set_t own;

    CPU_ZERO(&own);
    CPU_SET(lcore, &own);
    reactor_call(reactor, count_on_reactor, &census);
    /* SPDK writes this mask without its "0x". */
    return json_pack("{so si ss sI sI si si si}", "name", json_sprintf("reactor_%d", lcore), "id",
                     reactor->index + 1, "cpumask", cpumask_format(&own, mask) + 2, "busy",
                     (json_int_t)times.busy_ticks, "idle", (json_int_t)times.idle_ticks,
                     "active_pollers_count", census.pollers, "timed_pollers_count", census.timers,
                     "paused_pollers_count", 0);
}

/**
 * Tell each reactor's load, in the shape of SPDK's threads.
 *
 * @returns dict[str, Any]: tick_rate, and threads: name, id, cpumask, busy and idle ticks,
 *     active_pollers_count, timed_pollers_count (timers that are set), paused_pollers_count
 */
RPC_METHOD(thread_get_stats)
{
    if (!rpc_parse(params, error))
        return NULL;

    json_t *list = json_array();
    for (unsigned i = 0; i < reactor_count; i++)
        json_array_append_new(list, describe(reactors[i]));
    return json_pack("{sI so}", "tick_rate", (json_int_t)clock_hz, "threads", list);
}
