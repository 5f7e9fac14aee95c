#include "target/supervisor.h"

#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/reactor.h"

#define TAKE_OVER_TIMEOUT_US 5000000
#define STOP_MARGIN_NS (2 * NS_PER_S)

void supervisor_ready(void)
{
    sd_notify(0, "READY=1");
}

void supervisor_stopping(uint64_t timeout_ns)
{
    sd_notify(0, "STOPPING=1");
    sd_notifyf(0, "EXTEND_TIMEOUT_USEC=%lu", (uint64_t)((timeout_ns + STOP_MARGIN_NS) / NS_PER_US));
}

void supervisor_take_over(void)
{
    /* systemd knows a sender only while it lives. */
    if (sd_notifyf(0, "MAINPID=%d", (int)getpid()) > 0)
        sd_notify_barrier(0, TAKE_OVER_TIMEOUT_US);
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
