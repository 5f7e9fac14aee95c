/* Lets a test turn dirty logging off, to show that the migration test notices. */
#include "vhost/ring/dirty_log.h"

#include "target/rpc/method.h"

typeof(dirty_log_mark) __real_dirty_log_mark, __wrap_dirty_log_mark;

static bool enabled = true;

void __wrap_dirty_log_mark(const struct dirty_log *log, const struct guest_memory *memory,
                           const void *host, uint64_t bytes)
{
    /* The rings stay logged, so that the guest lives to report its wrong data. */
    if (load_relaxed(&enabled) || bytes % 4096 != 0)
        __real_dirty_log_mark(log, memory, host, bytes);
}

RPC_METHOD(test_log_data)
{
    bool wanted;

    if (!rpc_parse(params, error, REQUIRED("enabled", &wanted)))
        return NULL;
    store_relaxed(&enabled, wanted);
    return json_true();
}
