#include "base/control.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"

struct control_task_list control_tasks;
__thread struct control_task *control_task;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t released = PTHREAD_COND_INITIALIZER;
/* A waiter that has only looked must wake no others, or two would keep each other awake. */
static bool may_have_changed;

void control_lock(void)
{
    pthread_mutex_lock(&lock);
    may_have_changed = true;
}

void control_note_change(void)
{
    may_have_changed = true;
}

static void wake_waiters(void)
{
    may_have_changed = false;
    pthread_cond_broadcast(&released);
}

void control_unlock(void)
{
    wake_waiters();
    pthread_mutex_unlock(&lock);
}

void control_wait_until(uint64_t deadline_ns)
{
    struct timespec deadline = timespec_from_ns(deadline_ns);

    if (may_have_changed)
        wake_waiters();
    pthread_cond_clockwait(&released, &lock, CLOCK_MONOTONIC, &deadline);
}

void control_task_begin(struct control_task *task, const char *what)
{
    ASSERT(!control_task);
    *task = (struct control_task){.what = what};
    LIST_INSERT_HEAD(&control_tasks, task, link);
    control_task = task;
}

void control_task_end(void)
{
    control_drop_claims();
    LIST_REMOVE(control_task, link);
    control_task = NULL;
    control_note_change();
}

static bool has_claim(const struct control_task *task, const char *kind, const char *name)
{
    for (unsigned i = 0; i < task->claim_count; i++)
        if (strncmp(task->claims[i].name, name, NAME_BYTES - 1) == 0 &&
            strcmp(task->claims[i].kind, kind) == 0)
            return true;
    return false;
}

void control_keep(const char *kind, const char *name)
{
    struct control_task *task = control_task;

    if (!task || has_claim(task, kind, name))
        return;
    task->claims = reallocarray(task->claims, task->claim_count + 1, sizeof(*task->claims));
    ASSERT(task->claims);

    struct control_claim *claim = &task->claims[task->claim_count++];
    claim->kind = kind;
    snprintf(claim->name, sizeof(claim->name), "%s", name);
}

int control_claim(const char *kind, const char *name, struct error *error)
{
    const struct control_task *owner;

    if (!control_task || has_claim(control_task, kind, name))
        return 0;
    LIST_FOREACH (owner, &control_tasks, link) {
        if (!has_claim(owner, kind, name))
            continue;
        control_task->owner_unlocked_since_ns = owner->unlocked_since_ns;
        if (!owner->unlocked_since_ns)
            return fail_for(error, -EBUSY, "busy", kind, name, "%s '%.140s' is busy with %s", kind,
                            name, owner->what);
        return fail_for(error, -EBUSY, "busy", kind, name,
                        "%s '%.140s' is busy with %s, which has waited %.1f s for %s", kind, name,
                        owner->what, (double)(clock_ns() - owner->unlocked_since_ns) / NS_PER_S,
                        owner->awaited);
    }
    control_keep(kind, name);
    return 0;
}

bool control_is_claimed(const char *kind, const char *name)
{
    const struct control_task *task;

    LIST_FOREACH (task, &control_tasks, link)
        if (has_claim(task, kind, name))
            return true;
    return false;
}

void control_drop_claims(void)
{
    if (!control_task)
        return;
    free(control_task->claims);
    control_task->claims = NULL;
    control_task->claim_count = 0;
}

bool control_unlock_for_wait(const char *awaited)
{
    struct control_task *task = control_task;

    if (!task || !task->claim_count || task->unlocked_since_ns)
        return false;
    task->unlocked_since_ns = clock_ns();
    task->awaited = awaited;
    control_unlock();
    return true;
}

void control_relock(const bool *was_unlocked)
{
    int cause = errno;

    if (!*was_unlocked)
        return;
    control_lock();
    control_task->unlocked_since_ns = 0;
    errno = cause;
}

void control_await_clear(const bool *flag, const char *awaited)
{
    control_task->unlocked_since_ns = clock_ns();
    control_task->awaited = awaited;
    while (*flag)
        control_wait_until(UINT64_MAX);
    control_task->unlocked_since_ns = 0;
}
