/* Gives arrays their legs as those appear, and acts on what the reactors have found. */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "target/methods/bdev_raid.h"
#include "target/objects/commit.h"
#include "target/objects/sync.h"
#include "target/rpc/task.h"

#define PERIOD_NS (250 * NS_PER_MS)
/* An array whose storage takes longer is left to its task, and the others have their turns. */
#define STALL_NS (250 * NS_PER_MS)

static pthread_t monitor;
static bool is_running;
static struct event stopping;

static void maintain(struct raid *raid)
{
    const struct bdev *before = raid->bdev;

    if (raid_claim(raid, &(struct error){0}) < 0)
        return;
    raid_maintain(raid);
    raid_changed(raid, before);
}

void offer_to_raid(struct bdev *bdev)
{
    struct raid *raid = raid_with_slot(bdev->name, NULL);

    if (raid)
        maintain(raid);
}

static void run_task(void *name)
{
    struct raid *raid = raid_find(name, NULL);

    free(name);
    if (raid)
        maintain(raid);
    objects_commit_found(false);
}

/* The list can change whenever the lock is given up, so this goes by names. */
static void maintain_all(void)
{
    json_t *names = json_array(), *name;
    const struct raid *raid;
    struct error error;
    size_t index;

    raids_reap();
    TAILQ_FOREACH (raid, &raids, link)
        if (raid_needs_maintenance(raid) && !control_is_claimed("bdev", raid->name))
            json_array_append_new(names, json_string_nocheck(raid->name));
    json_array_foreach (names, index, name) {
        char *copy = must_strdup(json_string_value(name));
        int rc = task_run("the care of its array", run_task, copy, STALL_NS, &error);

        if (rc < 0 && rc != -ETIMEDOUT)
            free(copy);
    }
    json_decref(names);
}

static void *monitor_main(void *unused)
{
    pthread_setname_np(pthread_self(), "raid");
    while (!event_wait_for(&stopping, PERIOD_NS)) {
        control_lock();
        maintain_all();
        control_unlock();
    }
    return NULL;
}

int raid_monitor_start(struct error *error)
{
    /* A manual reactor takes no calls from other threads. */
    if (is_running || reactor_self || event_is_signalled(&stopping))
        return 0;

    int rc = -pthread_create(&monitor, NULL, monitor_main, NULL);
    is_running = rc == 0;
    return rc < 0 ? fail(error, rc, "cannot start the thread that monitors arrays") : 0;
}

void raid_monitor_stop(void)
{
    control_lock();
    event_signal(&stopping);
    bool was_running = is_running;
    control_unlock();
    if (was_running)
        pthread_join(monitor, NULL);
}
