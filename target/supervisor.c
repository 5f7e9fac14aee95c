#include "target/supervisor.h"

#include <systemd/sd-daemon.h>

#include "base/clock.h"
#include "base/reactor.h"

void supervisor_ready(void)
{
    sd_notify(0, "READY=1");
}

void supervisor_stopping(void)
{
    sd_notify(0, "STOPPING=1");
}

uint64_t supervisor_period_ns(void)
{
    uint64_t timeout_us;

    return sd_watchdog_enabled(0, &timeout_us) > 0 ? timeout_us * NS_PER_US / 3 : UINT64_MAX;
}

static void do_nothing(void *unused)
{
}

/* Storage that hangs is no reason to be killed: a new process would wait for the same I/O. */
void supervisor_beat(void)
{
    for (unsigned i = 0; i < reactor_count; i++)
        reactor_call(reactors[i], do_nothing, NULL);
    sd_notify(0, "WATCHDOG=1");
}
