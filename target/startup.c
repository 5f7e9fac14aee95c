#include "target/startup.h"

static struct config *pending;
static bool finished, failed;

void startup_set_config(struct config *config)
{
    config_free(pending);
    pending = config;
}

int startup_finish(struct error *error)
{
    struct config *config = pending;

    /* First, since the file may itself call framework_start_init or framework_wait_init. */
    pending = NULL;
    finished = true;

    int rc = config ? config_apply(config, error) : 0;
    config_free(config);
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
    return pending || failed;
}
