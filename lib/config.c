/* ringway_configure(), which is the daemon's own code for `-c`. Only libringway-config has it. */
#include <dlfcn.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/backends/file/backing.h"
#include "lib/internal.h"
#include "target/luks/subprocess.h"
#include "target/luks/volume.h"
#include "target/objects/restore.h"
#include "target/objects/retrier.h"
#include "target/startup.h"
#include "target/take_down.h"

/* An encrypted volume is opened as a guest would get it. */
static struct bdev *find(const char *name, struct error *error)
{
    return find_bdev_to_serve(name, NULL, error);
}

/* LUKS headers are read by the ringwayd that lies beside this library. */
__attribute__((constructor)) static void choose_luks_program(void)
{
    static char path[PATH_MAX + sizeof("ringwayd")];
    Dl_info library;

    if (dladdr(path, &library) && realpath(library.dli_fname, path))
        memcpy(strrchr(path, '/') + 1, "ringwayd", sizeof("ringwayd"));
    else
        path[0] = '\0';
    luks_subprocess_program = path;
}

/* Each of these waits for all tasks, so the call's own must end meanwhile. */
static void stop(void)
{
    struct control_task *task = control_task;

    control_task_end();
    control_unlock();
    stop_background_work();
    take_down(false);
    control_lock();
    control_task_begin(task, "the stop");
}

static int configure(const char *path, struct error *error)
{
    struct control_task *task = control_task;
    struct config *config;

    if (library_check_running() < 0)
        return error->code;
    if (library_hooks.stop == stop)
        return fail(error, -EINVAL, "a process can load only one configuration file");
    if (!(config = config_read(path, error)))
        return error->code;
    config_leave_out(config, "vhost_");
    startup_set_config(config);
    /* We have no predecessor whose locks would soon go. */
    startup_lock_timeout_ns = backing_lock_timeout_ns;
    library_hooks = (struct library_hooks){find, stop};

    control_task_end();
    int rc = retrier_start(error);
    control_task_begin(task, "the configuration file");
    rc = rc ?: startup_finish(error);
    control_task_end();
    if (rc == 0)
        retrier_await_openings();
    control_task_begin(task, "the configuration file");
    return rc;
}

int ringway_configure(const char *path)
{
    struct library_call call;

    library_enter(&call);
    return library_leave(&call, configure(path, library_error()));
}
