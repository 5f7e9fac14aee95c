#include "target/rpc/wait.h"

#include "base/clock.h"
#include "base/control.h"
#include "target/objects/sync.h"

static bool waits_ended;

bool rpc_wait_for_change(uint64_t deadline_ns)
{
    if (waits_ended || clock_ns() >= deadline_ns)
        return false;
    if (control_task && control_task->claim_count) {
        objects_sync(false);
        control_drop_claims();
    }
    control_wait_until(deadline_ns);
    return true;
}

void rpc_end_waits(void)
{
    store_relaxed(&waits_ended, true);
}

bool rpc_waits_have_ended(void)
{
    return load_relaxed(&waits_ended);
}
