#include "target/rpc/task.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/reactor.h"

uint64_t call_timeout_ns = CALL_TIMEOUT_S_DEFAULT * NS_PER_S;

#define STACK_BYTES MIB

struct task {
    struct control_task control;
    const char *what;
    void (*function)(void *);
    void *argument;
    bool done, abandoned;
};

static unsigned task_count;

static void run(struct task *task)
{
    control_task_begin(&task->control, task->what);
    task->function(task->argument);
    control_task_end();
}

static void *task_main(void *argument)
{
    struct task *task = argument;

    control_lock();
    run(task);
    task->done = true;
    task_count--;
    if (task->abandoned)
        free(task);
    control_unlock();
    return NULL;
}

static int abandon(struct task *task, struct error *error)
{
    const struct control_claim *claim = task->control.claims;

    task->abandoned = true;
    return fail_for(
        error, -ETIMEDOUT, "hung", claim->kind, claim->name,
        "%s '%s' has waited %.0f s for %s; %s goes on, and takes effect if that answers",
        claim->kind, claim->name, (double)(clock_ns() - task->control.unlocked_since_ns) / NS_PER_S,
        task->control.awaited, task->what);
}

int task_run(const char *what, void (*function)(void *), void *argument, uint64_t stall_ns,
             struct error *error)
{
    struct task plan = {.what = what, .function = function, .argument = argument};
    pthread_attr_t attributes;
    pthread_t thread;

    /* A manual reactor turns only on its own thread. */
    if (reactor_self) {
        run(&plan);
        return 0;
    }
    if (task_count == TASKS_MAX)
        return fail_for(error, -EAGAIN, "limit", NULL, "",
                        "the daemon has its limit of %d calls that wait for storage", TASKS_MAX);

    struct task *task = must_alloc(sizeof(*task));
    *task = plan;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int rc = -pthread_create(&thread, &attributes, task_main, task);
    pthread_attr_destroy(&attributes);
    if (rc < 0) {
        free(task);
        return fail(error, rc, "cannot start a thread for %s", what);
    }
    for (task_count++; !task->done;) {
        uint64_t since = task->control.unlocked_since_ns;

        if (since && clock_ns() >= since + stall_ns) {
            pthread_detach(thread);
            return abandon(task, error);
        }
        control_wait_until(since ? since + stall_ns : clock_ns() + stall_ns);
    }
    pthread_join(thread, NULL);
    free(task);
    return 0;
}

void tasks_await_all(void)
{
    while (task_count || !LIST_EMPTY(&control_tasks))
        control_wait_until(UINT64_MAX);
}
