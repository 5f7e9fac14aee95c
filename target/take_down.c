#include "target/take_down.h"

#include "base/control.h"
#include "bdev/jobs/job.h"
#include "target/methods/bdev_raid.h"
#include "target/methods/kinds.h"
#include "target/objects/restore.h"
#include "target/objects/retrier.h"
#include "target/objects/save.h"
#include "target/rpc/task.h"
#include "target/spdk/queue_depth.h"

void stop_background_work(void)
{
    retrier_stop();
    raid_monitor_stop();
    queue_depth_stop();
}

void take_down(bool has_vhost)
{
    struct control_task task;

    control_lock();
    jobs_stop();
    tasks_await_all();
    control_task_begin(&task, "the stop");
    control_keep("daemon", "");
    bdev_observer = (struct bdev_observer){0};
    state_close();
    drop_forgotten_openings();
    if (has_vhost)
        vhost_stop();
    bdevs_stop();
    control_task_end();
    control_unlock();
}
