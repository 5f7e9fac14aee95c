/* Admin commands, one at a time, beside one standing request for events. */
#include "nvme/pcie/admin.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"

#define PAUSE_NS_MIN (20 * NS_PER_US)
#define PAUSE_NS_MAX (10 * NS_PER_MS)

bool nvme_pause(uint64_t start_ns, uint64_t timeout_ms)
{
    uint64_t waited = clock_ns() - start_ns;
    struct timespec pause = timespec_from_ns(MIN(PAUSE_NS_MIN + waited / 4, PAUSE_NS_MAX));

    if (waited >= timeout_ms * NS_PER_MS)
        return false;
    nanosleep(&pause, NULL);
    return true;
}

void nvme_admin_done(void *reply, int status, uint32_t result)
{
    *(struct nvme_reply *)reply = (struct nvme_reply){true, status, result};
}

static int send(struct nvme_controller *controller, struct nvme_command command,
                struct nvme_reply *reply)
{
    *reply = (struct nvme_reply){0};
    int rc = nvme_queue_submit_raw(controller->admin, command, reply);

    nvme_queue_ring(controller->admin);
    return rc;
}

int nvme_admin_within(struct nvme_controller *controller, struct nvme_command command,
                      uint32_t timeout_ms)
{
    uint64_t start = clock_ns();
    int rc = controller->admin_lost ? -ETIMEDOUT : send(controller, command, &controller->reply);

    while (rc == 0) {
        /* A drive that has gone reads as fatal too. */
        if (nvme_read(controller, NVME_CSTS) & NVME_CSTS_FATAL)
            rc = -EIO;
        else if (!nvme_pause(start, timeout_ms))
            rc = -ETIMEDOUT;
        nvme_queue_reap(controller->admin);
        if (controller->reply.ended)
            return controller->reply.status;
    }
    controller->admin_lost = true;
    return rc;
}

int nvme_admin(struct nvme_controller *controller, struct nvme_command command)
{
    return nvme_admin_within(controller, command, load_relaxed(&nvme_timeouts.admin_ms));
}

static int fetch(struct nvme_controller *controller, struct nvme_command command, void *to,
                 size_t bytes)
{
    command.data.prp[0] = controller->pages_address + NVME_DATA_PAGE * NVME_PAGE;
    int status = nvme_admin(controller, command);

    if (status == 0)
        memcpy(to, controller->pages + NVME_DATA_PAGE * NVME_PAGE, bytes);
    return status;
}

int nvme_admin_read_log(struct nvme_controller *controller, uint8_t log, void *to, size_t bytes)
{
    return fetch(controller,
                 (struct nvme_command){NVME_GET_LOG, .nsid = NVME_ALL_NAMESPACES,
                                       .dword10 = (bytes / 4 - 1) << 16 | log},
                 to, bytes);
}

static int identify(void *controller, enum nvme_identify_kind kind, uint32_t nsid, void *page)
{
    return fetch(controller, (struct nvme_command){NVME_IDENTIFY, .nsid = nsid, .dword10 = kind},
                 page, NVME_PAGE);
}

struct nvme_identifier nvme_admin_identifier(struct nvme_controller *controller)
{
    return (struct nvme_identifier){identify, controller, controller->device->address,
                                    controller->quirks};
}

void nvme_admin_await_event(struct nvme_controller *controller)
{
    send(controller, (struct nvme_command){NVME_AWAIT_EVENT}, &controller->event);
}

int nvme_scan_namespaces(struct nvme_controller *controller, struct error *error)
{
    struct nvme_identifier source = nvme_admin_identifier(controller);
    struct nvme_survey survey;
    /* Only since version 1.2 does Identify give the version. */
    int rc = nvme_survey_namespaces(&source, &controller->identity,
                                    nvme_read(controller, NVME_VS) >= NVME_VERSION(1, 1), &survey,
                                    error);

    if (rc == 0 && nvme_namespaces_update(&controller->namespaces, &survey, source.name) &&
        controller->changed)
        controller->changed();
    free(survey.geometries);
    return rc;
}
