#include "target/objects/retrier.h"

#include <pthread.h>

#include "base/clock.h"
#include "target/objects/reconnect.h"
#include "target/objects/restore.h"
#include "target/objects/save.h"
#include "target/rpc/task.h"

#define RETRY_PERIOD_NS NS_PER_S
/* While a disk is being opened in the background. */
#define OPENING_PERIOD_NS (50 * NS_PER_MS)
#define OPENING_TIMEOUT_NS (5 * NS_PER_S)
/* How long the start keeps RPC clients waiting, for tries that have stalled. */
#define START_TIMEOUT_NS (2 * NS_PER_S)
/* For all files together. One that is locked for longer is missing until a retry gets it. */
#define LOCK_TIMEOUT_NS NS_PER_S

static pthread_t retrier;
static bool retrying;

/* Whether a device that has been opened in the background is yet to say how that went. */
static bool is_any_in_progress(void)
{
    const struct record *record;

    TAILQ_FOREACH (record, &awaited[ROLE_PROVIDER], awaited_link)
        if (record->failure.code == -EINPROGRESS && !record->opening)
            return true;
    return false;
}

static void run_save(void *unused)
{
    struct error error;

    if (state_save(&error) == 0 && state_failure())
        state_prepare(&error);
    restoring.tries_under_way--;
}

static void save_what_was_found(void)
{
    struct error error;

    if ((!state_is_behind() && !state_failure()) || control_is_claimed("state", "folder"))
        return;
    restoring.tries_under_way++;

    int rc = task_run("the saved state", run_save, NULL, RESTORE_STALL_NS, &error);
    if (rc < 0 && rc != -ETIMEDOUT)
        restoring.tries_under_way--;
}

static bool has_work(void)
{
    const struct record *record;

    missing_foreach (record)
        return true;
    return records_with_identity || state_is_behind() || state_failure();
}

static void *retrier_main(void *unused)
{
    uint64_t last = clock_ns();

    control_lock();
    while (retrying) {
        uint64_t due = !has_work() ? UINT64_MAX
                       : restoring.is_due
                           ? 0
                           : last + (is_any_in_progress() ? OPENING_PERIOD_NS : RETRY_PERIOD_NS);

        if (clock_ns() < due) {
            control_wait_until(due);
            continue;
        }
        if (!restoring.is_due)
            reconnect_devices(RESTORE_STALL_NS);
        restoring.is_due = false;
        restore_pass();
        save_what_was_found();
        last = clock_ns();
    }
    control_unlock();
    return NULL;
}

int retrier_start(struct error *error)
{
    uint64_t deadline = clock_ns() + START_TIMEOUT_NS;

    restoring.locks_deadline_ns = clock_ns() + LOCK_TIMEOUT_NS;
    for (restoring.is_due = true;
         restoring.is_due || (restoring.tries_under_way && clock_ns() < deadline);) {
        if (!restoring.is_due) {
            control_wait_until(deadline);
            continue;
        }
        restoring.is_due = false;
        restore_pass();
    }
    save_what_was_found();

    int rc = -pthread_create(&retrier, NULL, retrier_main, NULL);
    retrying = rc == 0;
    if (rc < 0)
        return fail(error, rc, "cannot start the thread that retries what is missing");
    pthread_setname_np(retrier, "retrier");
    return 0;
}

void retrier_await_openings(void)
{
    uint64_t deadline = clock_ns() + OPENING_TIMEOUT_NS;

    while (
        (is_any_in_progress() || restoring.tries_under_way || (restoring.is_due && has_work())) &&
        clock_ns() < deadline)
        control_wait_until(MIN(deadline, clock_ns() + OPENING_PERIOD_NS));
}

void retrier_stop(void)
{
    control_lock();
    bool was_retrying = retrying;
    retrying = false;
    control_unlock();
    if (was_retrying)
        pthread_join(retrier, NULL);
}
