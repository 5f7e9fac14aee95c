/* What the files of the controller share. It is for nvme/pcie/ only, with the controller's lock. */
#pragma once

#include "nvme/pcie/state.h"

enum nvme_page {
    NVME_DATA_PAGE,
    NVME_SHADOW_PAGE,
    NVME_EVENT_PAGE,
    NVME_PAGES,
};

static inline uint32_t nvme_read(struct nvme_controller *controller, enum nvme_register offset)
{
    return controller->device->ops->read(controller->device, offset);
}

/* admin.c. These return a status, as in nvme/core/status.h. */
void nvme_admin_done(void *reply, int status, uint32_t result);
/* These two run an admin command, and leave its result in controller->reply. */
int nvme_admin_within(struct nvme_controller *controller, struct nvme_command command,
                      uint32_t timeout_ms);
int nvme_admin(struct nvme_controller *controller, struct nvme_command command);
int nvme_admin_read_log(struct nvme_controller *controller, uint8_t log, void *to, size_t bytes);
struct nvme_identifier nvme_admin_identifier(struct nvme_controller *controller);
/* Sends an Asynchronous Event Request, whose answer comes in controller->event. */
void nvme_admin_await_event(struct nvme_controller *controller);
/* Brings the list of namespaces into line with the drive. It returns 0 or a negative errno. */
int nvme_scan_namespaces(struct nvme_controller *controller, struct error *error);
/*
 * Sleeps between looks at a drive, for longer as the wait goes on. It returns false at the
 * deadline.
 */
bool nvme_pause(uint64_t start_ns, uint64_t timeout_ms);

/* bring_up.c */
int nvme_allocate(struct nvme_controller *controller, struct error *error);
/* Takes the drive from any state to the one in which it has all queues. They must be empty. */
int nvme_bring_up(struct nvme_controller *controller, struct error *error);
/* Stops the drive, and returns whether it is surely unable to reach memory. */
bool nvme_halt(struct nvme_controller *controller);
void nvme_reset_function(struct nvme_controller *controller);
void nvme_shut_down(struct nvme_controller *controller);

/* cache.c */
/* Brings controller->cache up to date with the drive's counts. */
int nvme_cache_count(struct nvme_controller *controller, struct error *error);
/* Fails, and marks the cache, if writes that it held at the time of `before` may be gone. */
int nvme_cache_check(struct nvme_controller *controller, struct nvme_cache_history before,
                     struct error *error);

/* watch.c. This is the controller's thread, which takes the lock itself. */
void *nvme_watch(void *controller);
/* Takes every command back, and brings the drive up again. `cause` is for the log. */
int nvme_recover(struct nvme_controller *controller, const char *cause, bool suspect_all,
                 struct error *error);
/* Fails all requests from now on. Nothing may be in flight. */
void nvme_fail(struct nvme_controller *controller, const struct error *cause);
void nvme_start_queues(struct nvme_controller *controller);
