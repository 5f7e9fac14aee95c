#include "target/rpc/budget.h"

#include "target/rpc/monitor.h"

static size_t pools[2];

int rpc_budget_hold(size_t *held, size_t bytes, struct error *error)
{
    size_t *used = &pools[serving_monitor];
    size_t wanted = bytes - MIN(bytes, RPC_ALLOWANCE_BYTES), change = wanted - *held;

    if (change && __atomic_add_fetch(used, change, __ATOMIC_RELAXED) > RPC_BUDGET_BYTES &&
        wanted > *held) {
        __atomic_sub_fetch(used, change, __ATOMIC_RELAXED);
        return fail(error, -ENOBUFS,
                    "other clients' requests and unread responses take the limit of %llu MiB",
                    RPC_BUDGET_BYTES / MIB);
    }
    *held = wanted;
    return 0;
}
