#include "nvme/pcie/controller.h"

#include <stdlib.h>

#include "base/dma.h"
#include "base/log.h"
#include "nvme/core/status.h"
#include "nvme/pcie/admin.h"

const char *nvme_state_name(enum nvme_state state)
{
    static const char *const names[] = {"enabled", "resetting", "stuck", "failed", "removed"};

    return names[state];
}

static void destroy(struct nvme_controller *controller)
{
    /* The device goes first: once it is closed it can reach none of the memory below. */
    controller->device->ops->close(controller->device);
    for (unsigned i = 0; i < reactor_count; i++)
        nvme_queue_free(controller->queues[i]);
    nvme_queue_free(controller->admin);
    dma_free(controller->pages, NVME_PAGES * NVME_PAGE);
    nvme_namespaces_free(&controller->namespaces);
    pthread_mutex_destroy(&controller->lock);
    free(controller);
}

int nvme_controller_open(struct nvme_device *device, unsigned quirks, void (*changed)(void),
                         struct nvme_controller **opened, struct error *error)
{
    struct nvme_controller *controller = must_alloc(sizeof(*controller));
    int rc;

    controller->device = device;
    controller->quirks = quirks | nvme_quirks_of(device->vendor_id, device->device_id);
    controller->changed = changed;
    pthread_mutex_init(&controller->lock, NULL);
    if ((rc = nvme_allocate(controller, error)) < 0 ||
        (rc = nvme_bring_up(controller, error)) < 0 ||
        (rc = nvme_cache_count(controller, error)) < 0) {
        destroy(controller);
        return rc;
    }
    nvme_start_queues(controller);
    if ((rc = -pthread_create(&controller->thread, NULL, nvme_watch, controller)) < 0) {
        error_format(error, rc, "cannot start a thread for drive %s", device->address);
        destroy(controller);
        return rc;
    }
    pthread_setname_np(controller->thread, "nvme-admin");
    *opened = controller;
    return 0;
}

void nvme_controller_close(struct nvme_controller *controller)
{
    event_signal(&controller->closing);
    pthread_join(controller->thread, NULL);
    if (controller->state == NVME_LIVE)
        nvme_shut_down(controller);
    else if (controller->state != NVME_REMOVED && controller->identity.volatile_cache)
        log_warning("drive %s is closed with no shutdown; writes that were not flushed may be lost",
                    controller->device->address);
    destroy(controller);
}

static int refuse_state(const struct nvme_controller *controller, struct error *error)
{
    return fail(error, -ENODEV, "drive %s is in the state '%s'", controller->device->address,
                nvme_state_name(controller->state));
}

int nvme_controller_reset(struct nvme_controller *controller, struct error *error)
{
    pthread_mutex_lock(&controller->lock);
    int rc = controller->state == NVME_REMOVED
                 ? refuse_state(controller, error)
                 : nvme_recover(controller, "it was asked for", false, error);
    pthread_mutex_unlock(&controller->lock);
    return rc;
}

int nvme_controller_health(struct nvme_controller *controller, union nvme_health *health,
                           struct error *error)
{
    pthread_mutex_lock(&controller->lock);
    int rc =
        controller->state != NVME_LIVE
            ? refuse_state(controller, error)
            : nvme_check(nvme_admin_read_log(controller, NVME_LOG_HEALTH, health, sizeof(*health)),
                         controller->device->address, "reading the health log", error);
    pthread_mutex_unlock(&controller->lock);
    return rc;
}
