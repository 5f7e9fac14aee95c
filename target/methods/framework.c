/* Methods about the daemon as a whole. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/lcores.h"
#include "base/log.h"
#include "target/methods/kinds.h"
#include "target/rpc/wait.h"
#include "target/spdk/adapter.h"
#include "target/startup.h"
#include "vhost/ring/placement.h"

/** @section The daemon (daemon.md) */

/* The release of SPDK whose interface this one follows. Scripts choose parameters by it. */
#define SPDK_MAJOR 26
#define SPDK_MINOR 5

/**
 * List all methods, or with `current` those that may be called now.
 *
 * @returns list[str]: names
 */
RPC_METHOD(rpc_get_methods)
{
    bool current = false, include_aliases;

    if (!rpc_parse(params, error, OPTIONAL("current", &current),
                   OPTIONAL("include_aliases", &include_aliases)))
        return NULL;

    /* SPDK's load_config takes a current framework_start_init for a sign of progress. */
    json_t *names = json_array();
    for (const struct rpc_method *method = rpc_methods; method; method = method->next)
        if (spdk_allows_method(method->name) && (!current || !startup_is_finished() ||
                                                 strcmp(method->name, "framework_start_init") != 0))
            json_array_append_new(names, json_string(method->name));
    return names;
}

/**
 * Return the daemon's version.
 *
 * @returns Version: version, ringway_version, and in fields the SPDK release whose interface this
 *     is
 */
RPC_METHOD(spdk_get_version)
{
    if (!rpc_parse(params, error))
        return NULL;
    return json_pack("{ss s{si si si ss} ss}", "version", "Ringway v" RINGWAY_VERSION, "fields",
                     "major", SPDK_MAJOR, "minor", SPDK_MINOR, "patch", 0, "suffix", "",
                     "ringway_version", RINGWAY_VERSION);
}

/**
 * Have the daemon send itself a signal.
 *
 * @returns None: true. Any signal but SIGKILL is a clean stop
 * @python sig_name="SIGTERM"
 */
RPC_METHOD_THAT(RPC_LOOKS, spdk_kill_instance)
{
    static const struct {
        const char *name;
        int number;
    } signals[] = {{"SIGINT", SIGINT}, {"SIGTERM", SIGTERM}, {"SIGQUIT", SIGQUIT},
                   {"SIGHUP", SIGHUP}, {"SIGKILL", SIGKILL}, {"SIGUSR1", SIGUSR1}};
    const char *name;

    if (!rpc_parse(params, error, REQUIRED("sig_name", &name)))
        return NULL;
    for (size_t i = 0; i < ARRAY_SIZE(signals); i++) {
        char number[8];

        snprintf(number, sizeof(number), "%d", signals[i].number);
        if (strcmp(name, signals[i].name) == 0 || strcmp(name, number) == 0) {
            kill(getpid(), signals[i].number == SIGKILL ? SIGKILL : SIGTERM);
            return json_true();
        }
    }
    return rpc_true_unless(fail(
        error, -EINVAL, "'sig_name' must be SIGINT, SIGTERM, SIGQUIT, SIGHUP, SIGUSR1 or SIGKILL"));
}

/**
 * Finish the start of a daemon that was run with --wait-for-rpc.
 *
 * @returns None: true. See `--wait-for-rpc`
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, framework_start_init)
{
    if (!rpc_parse(params, error))
        return NULL;
    if (startup_finish(error) == 0)
        return json_true();
    /* As without --wait-for-rpc, the daemon does not run on half of a configuration. */
    log_error("%s", error->text);
    kill(getpid(), SIGTERM);
    return NULL;
}

/**
 * Return once the daemon has finished starting.
 *
 * @returns None: true. See `--wait-for-rpc`
 */
RPC_METHOD_THAT(RPC_LOOKS, framework_wait_init)
{
    if (!rpc_parse(params, error))
        return NULL;
    while (!startup_is_finished())
        if (!rpc_wait_for_change(UINT64_MAX))
            return rpc_true_unless(fail(error, -ECANCELED, "the daemon is stopping"));
    return json_true();
}

/**
 * List the subsystems, each after those that it depends on.
 *
 * @returns list[Subsystem]: a list: subsystem, depends_on. `save_config` needs it
 */
RPC_METHOD(framework_get_subsystems)
{
    if (!rpc_parse(params, error))
        return NULL;
    return json_pack("[{ss s[]} {ss s[s]} {ss s[s]}]", "subsystem", "bdev", "depends_on",
                     "subsystem", "vhost_blk", "depends_on", "bdev", "subsystem", "vhost_scsi",
                     "depends_on", "bdev");
}

/**
 * Return the calls that would rebuild a subsystem.
 *
 * @returns list[ConfigEntry]: a list: method, params. `save_config` needs it
 */
RPC_METHOD(framework_get_config)
{
    const char *name;
    bool with_batches;

    if (!rpc_parse(params, error, REQUIRED("name", &name), OPTIONAL("with_batches", &with_batches)))
        return NULL;
    if (strcmp(name, "bdev") != 0 && strcmp(name, "vhost_blk") != 0 &&
        strcmp(name, "vhost_scsi") != 0)
        return rpc_true_unless(
            fail(error, -EINVAL,
                 "there is no subsystem '%.100s'; framework_get_subsystems lists them", name));

    json_t *calls = json_array();
    if (strcmp(name, "bdev") == 0)
        save_bdevs(calls);
    else
        save_controllers(name, calls);
    return calls;
}

/**
 * Describe the reactors.
 *
 * @returns Reactors: tick_rate, pid, and reactors: lcore, tid, busy and idle ticks, queues,
 *     in_interrupt (asleep)
 */
RPC_METHOD(framework_get_reactors)
{
    if (!rpc_parse(params, error))
        return NULL;

    json_t *list = json_array();
    for (unsigned i = 0; i < reactor_count; i++) {
        struct reactor_times times = reactor_times(reactors[i]);

        json_array_append_new(
            list, json_pack("{si si sI sI sb si s[]}", "lcore", lcore_of_cpu(reactors[i]->cpu),
                            "tid", load_relaxed(&reactors[i]->thread_id), "busy",
                            (json_int_t)times.busy_ticks, "idle", (json_int_t)times.idle_ticks,
                            "in_interrupt", load_relaxed(&reactors[i]->sleeping), "queues",
                            placement_queue_count(reactors[i]), "lw_threads"));
    }
    return json_pack("{sI si so}", "tick_rate", (json_int_t)clock_hz, "pid", (int)getpid(),
                     "reactors", list);
}
