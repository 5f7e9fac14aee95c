/* The library's start and stop, and its bdevs. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/dma.h"
#include "bdev/backends/file/lock.h"
#include "bdev/backends/rbd.h"
#include "bdev/backends/spec.h"
#include "lib/internal.h"

_Static_assert(RINGWAY_CHANNELS_MAX == REACTORS_MAX, "a channel is a reactor");

struct library_hooks library_hooks = {bdev_find, bdevs_stop};
unsigned library_users;

static pthread_mutex_t calls_lock = PTHREAD_MUTEX_INITIALIZER;
static enum {
    NEW,
    RUNNING,
    STOPPED
} state;

struct error *library_error(void)
{
    static __thread struct error error;

    return &error;
}

/* The messages of base/ and bdev/ leave it to their reader to name the errno. */
const char *ringway_error(void)
{
    struct error *error = library_error();

    if (error->code && error->code != -EINVAL)
        error_format(error, 0, "%s (%s)", error->text, strerror(-error->code));
    return error->text;
}

void library_enter(struct library_call *call)
{
    static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
    sigset_t blocked;

    sigfillset(&blocked);
    for (size_t i = 0; i < ARRAY_SIZE(faults); i++)
        sigdelset(&blocked, faults[i]);
    pthread_sigmask(SIG_BLOCK, &blocked, &call->signals);
    pthread_mutex_lock(&calls_lock);
    control_lock();
    control_task_begin(&call->task, "a call of the library");
}

int library_leave(struct library_call *call, int rc)
{
    control_task_end();
    control_unlock();
    pthread_mutex_unlock(&calls_lock);
    pthread_sigmask(SIG_SETMASK, &call->signals, NULL);
    return rc;
}

int library_check_running(void)
{
    if (state == RUNNING)
        return 0;
    return fail(library_error(), -EINVAL,
                state == NEW ? "call ringway_start() first" : "the library has been stopped");
}

static int start(unsigned channels, struct error *error)
{
    char owner[32];

    if (state != NEW)
        return fail(error, -EINVAL, "the library can be started only once in a process");
    if (channels < 1 || channels > RINGWAY_CHANNELS_MAX)
        return fail(error, -EINVAL, "there can be 1 to %d channels, not %u", RINGWAY_CHANNELS_MAX,
                    channels);
    if (reactors_start_unpinned(channels, error) < 0)
        return error->code;
    /* A daemon fences off whoever had its name before it. We are nobody's successor. */
    snprintf(owner, sizeof(owner), "libringway %d", (int)getpid());
    backing_lock_set_owner(owner);
    bdev_rbd_set_owner(owner);
    bdevs_start();
    state = RUNNING;
    return 0;
}

int ringway_start(unsigned channels)
{
    struct library_call call;

    library_enter(&call);
    return library_leave(&call, start(channels, library_error()));
}

static int stop(struct error *error)
{
    if (library_check_running() < 0)
        return error->code;
    if (library_users)
        return fail(error, -EBUSY, "%u disks or channels are still open", library_users);
    state = STOPPED;
    control_keep("daemon", "");
    library_hooks.stop();
    reactors_stop();
    return 0;
}

int ringway_stop(void)
{
    struct library_call call;

    library_enter(&call);
    return library_leave(&call, stop(library_error()));
}

static int create(const char *name, const char *spec, bool read_only, struct error *error)
{
    struct bdev *bdev;

    if (library_check_running() < 0 || bdev_check_name(name, error) < 0)
        return error->code;
    if (read_only && strncmp(spec, "uring", 5) != 0 && strncmp(spec, "aio", 3) != 0)
        return fail(error, -EINVAL, "'%.200s' cannot be read-only, since it has no path", spec);
    return bdev_create_from_spec(name, spec, read_only, &bdev, error);
}

int ringway_create(const char *name, const char *spec, bool read_only)
{
    struct library_call call;

    library_enter(&call);
    return library_leave(&call, create(name, spec, read_only, library_error()));
}

void *ringway_alloc(size_t bytes)
{
    void *memory = dma_alloc(bytes);

    if (!memory)
        error_format(library_error(), -ENOMEM, "cannot allocate %zu bytes for buffers", bytes);
    return memory;
}

void ringway_free(void *memory, size_t bytes)
{
    if (memory)
        dma_free(memory, bytes);
}
