#include "target/startup.h"

#include "base/clock.h"
#include "bdev/backends/file/backing.h"
#include "target/objects/save.h"

/*
 * A dead daemon keeps its locks until its I/O has ended, and a failed call here ends the start.
 * This is as long as Linux gives a request to a drive.
 */
uint64_t startup_lock_timeout_ns = 30 * NS_PER_S;

static struct config *pending;
static bool finished, applying, failed;

void startup_set_config(struct config *config)
{
    config_free(pending);
    pending = config;
    /* Until the file is applied, a state would keep the next start from applying it. */
    state_suspend_while(startup_holds_config);
}

int startup_finish(struct error *error)
{
    struct config *config = pending;

    /* First, since the file may itself call framework_start_init or framework_wait_init. */
    pending = NULL;
    finished = true;

    if (!config)
        return 0;

    uint64_t timeout_ns = backing_lock_timeout_ns;
    backing_lock_timeout_ns = startup_lock_timeout_ns;
    applying = true;
    int rc = config_apply(config, error);
    applying = false;
    backing_lock_timeout_ns = timeout_ns;
    config_free(config);
    rc = rc ?: state_save(error);
    failed |= rc < 0;
    return rc;
}

bool startup_is_finished(void)
{
    return finished;
}

bool startup_has_failed(void)
{
    return failed;
}

bool startup_holds_config(void)
{
    return pending || applying || failed;
}
