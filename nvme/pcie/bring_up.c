/* Turning a controller on and off (base specification 2.0, 3.5 to 3.7). Each wait has an end. */
#include <string.h>

#include "base/clock.h"
#include "base/dma.h"
#include "base/log.h"
#include "nvme/core/status.h"
#include "nvme/pcie/admin.h"

#define ADMIN_ENTRIES 64 /* Hyper-V takes only whole pages of commands */
#define CONTIGUOUS 1     /* and, for a completion queue, without interrupts */
#define SHUTDOWN_MS_MIN 5000
#define SHUTDOWN_MS_MAX 60000
#define AFTER_DISABLE_MS 2500
#define AFTER_FUNCTION_RESET_MS 2000

static void write_register(struct nvme_controller *controller, unsigned offset, uint32_t value)
{
    controller->device->ops->write(controller->device, offset, value);
}

static void write_address(struct nvme_controller *controller, unsigned offset, uint64_t address)
{
    write_register(controller, offset, address);
    write_register(controller, offset + 4, address >> 32);
}

static uint32_t ready_timeout_ms(const struct nvme_controller *controller)
{
    return MAX(NVME_CAP_TIMEOUT_MS(controller->capabilities), 500);
}

/* A wait for anything but "off" also ends at a fatal status. */
static int await_status(struct nvme_controller *controller, uint32_t mask, uint32_t wanted,
                        uint32_t timeout_ms)
{
    uint64_t start = clock_ns();

    do {
        uint32_t status = nvme_read(controller, NVME_CSTS);

        if (status == NVME_ABSENT)
            return -ENODEV;
        if (wanted && (status & NVME_CSTS_FATAL))
            return -EIO;
        if ((status & mask) == wanted)
            return 0;
    } while (nvme_pause(start, timeout_ms));
    return -ETIMEDOUT;
}

static void wait_for_quirk(const struct nvme_controller *controller, enum nvme_quirk quirk,
                           uint32_t ms)
{
    uint64_t start = clock_ns();

    while ((controller->quirks & quirk) && nvme_pause(start, ms))
        ;
}

void nvme_reset_function(struct nvme_controller *controller)
{
    controller->device->ops->reset(controller->device);
    wait_for_quirk(controller, NVME_QUIRK_WAIT_AFTER_FUNCTION_RESET, AFTER_FUNCTION_RESET_MS);
}

static int disable(struct nvme_controller *controller)
{
    bool enabled = nvme_read(controller, NVME_CC) & NVME_CC_ENABLE;

    /* To clear the enable bit while the controller is still getting ready is undefined. */
    if (enabled)
        await_status(controller, NVME_CSTS_READY, NVME_CSTS_READY, ready_timeout_ms(controller));
    write_register(controller, NVME_CC, 0);
    if (enabled)
        wait_for_quirk(controller, NVME_QUIRK_WAIT_AFTER_DISABLE, AFTER_DISABLE_MS);
    return await_status(controller, NVME_CSTS_READY | NVME_CSTS_FATAL, 0,
                        ready_timeout_ms(controller));
}

bool nvme_halt(struct nvme_controller *controller)
{
    struct nvme_device *device = controller->device;
    int rc = disable(controller);
    bool cut_off = device->ops->allow_dma(device, false);

    if (rc == -ETIMEDOUT) {
        log_limited(LOG_LEVEL_WARNING, "drive %s does not stop: resetting its PCI function",
                    device->address);
        nvme_reset_function(controller);
        rc = disable(controller);
    }
    return rc == 0 || cut_off;
}

static int enable(struct nvme_controller *controller, struct error *error)
{
    struct nvme_device *device = controller->device;
    struct nvme_queue *admin = controller->admin;
    int rc = disable(controller);

    /* Only now: a controller that was cut off must not get to finish its old commands. */
    if (rc == 0 && !device->ops->allow_dma(device, true))
        rc = -EIO;
    if (rc < 0)
        return nvme_check(rc, device->address, "stopping the controller", error);

    nvme_queue_stop(admin, -EAGAIN);
    nvme_queue_recall(admin, false);
    nvme_queue_start(admin);
    controller->admin_lost = false;
    controller->event.ended = false;
    memset(controller->pages, 0, NVME_PAGES * NVME_PAGE);

    write_register(controller, NVME_AQA, (admin->entries - 1) << 16 | (admin->entries - 1));
    write_address(controller, NVME_ASQ, admin->commands_address);
    write_address(controller, NVME_ACQ, admin->completions_address);
    write_register(controller, NVME_CC, NVME_CC_ENTRY_SIZES);
    write_register(controller, NVME_CC, NVME_CC_ENTRY_SIZES | NVME_CC_ENABLE);
    rc = await_status(controller, NVME_CSTS_READY, NVME_CSTS_READY, ready_timeout_ms(controller));
    write_register(controller, NVME_INTMS, UINT32_MAX);
    return nvme_check(rc, device->address, "starting the controller", error);
}

/* Bdevs were made from the first answer, and a reset can bring new firmware into use. */
static int identify(struct nvme_controller *controller, struct error *error)
{
    struct nvme_identifier source = nvme_admin_identifier(controller);
    struct nvme_identity *known = &controller->identity, now;
    int rc = nvme_identify_controller(&source, &now, error);

    if (rc < 0)
        return rc;
    if (!known->max_transfer_bytes)
        *known = now;
    if (strcmp(now.serial, known->serial) != 0 || now.volatile_cache > known->volatile_cache ||
        now.sgl < known->sgl || now.max_transfer_bytes < known->max_transfer_bytes ||
        now.max_zeroes_bytes < known->max_zeroes_bytes ||
        now.max_discard_blocks < known->max_discard_blocks)
        return fail(error, -ENODEV,
                    "drive %s has another serial number or other limits than before; detach it and "
                    "attach it again",
                    source.name);
    return 0;
}

/* A doorbell's place, in the registers and in the two pages of shadows. */
static size_t doorbell_offset(const struct nvme_controller *controller, unsigned id, bool cq)
{
    return (2 * id + cq) * NVME_CAP_STRIDE(controller->capabilities);
}

static bool shadows_fit(const struct nvme_controller *controller)
{
    return doorbell_offset(controller, reactor_count + 1, false) <= NVME_PAGE;
}

static struct nvme_doorbell doorbell(struct nvme_controller *controller, unsigned id, bool cq)
{
    size_t offset = doorbell_offset(controller, id, cq);
    size_t shadow = shadows_fit(controller) ? offset : (2 * id + cq) * sizeof(uint32_t);

    return (struct nvme_doorbell){
        (uint32_t *)(controller->device->registers + NVME_DOORBELLS + offset),
        (uint32_t *)(controller->pages + NVME_SHADOW_PAGE * NVME_PAGE + shadow)};
}

/* Returns whether the controller now reads the shadows. */
static bool offer_shadows(struct nvme_controller *controller)
{
    uint64_t pages = controller->pages_address;
    struct nvme_command command = {
        NVME_SET_SHADOWS,
        .data.prp = {pages + NVME_SHADOW_PAGE * NVME_PAGE, pages + NVME_EVENT_PAGE * NVME_PAGE}};

    return controller->identity.shadow_doorbells && shadows_fit(controller) &&
           nvme_admin(controller, command) == 0;
}

static int create_queue(struct nvme_controller *controller, const struct nvme_queue *queue)
{
    struct nvme_command command = {NVME_CREATE_CQ, .data.prp = {queue->completions_address},
                                   .dword10 = (queue->entries - 1) << 16 | queue->id,
                                   .dword11 = CONTIGUOUS};
    int status = nvme_admin(controller, command);

    command.opcode = NVME_CREATE_SQ;
    command.data.prp[0] = queue->commands_address;
    command.dword11 |= queue->id << 16;
    return status ?: nvme_admin(controller, command);
}

static int set_feature(struct nvme_controller *controller, enum nvme_feature id, uint32_t value)
{
    return nvme_admin(controller,
                      (struct nvme_command){NVME_SET_FEATURES, .dword10 = id, .dword11 = value});
}

static int create_queues(struct nvme_controller *controller, struct error *error)
{
    const char *name = controller->device->address;
    int status = set_feature(controller, NVME_FEATURE_QUEUES, (reactor_count - 1) * 0x10001);

    if (status)
        return nvme_check(status, name, "asking for queues", error);
    unsigned granted = MIN(controller->reply.result & 0xffff, controller->reply.result >> 16) + 1;
    if (granted < reactor_count)
        return fail(error, -ENOSPC,
                    "drive %s has %u I/O queues, and each of the %u reactors needs one; use fewer "
                    "cores, or the kernel's driver",
                    name, granted, reactor_count);

    /* Controllers keep the completion side's event index badly, so that rare write is not saved. */
    bool shadows = offer_shadows(controller);
    for (unsigned i = 0; !status && i < reactor_count; i++) {
        struct nvme_queue *queue = controller->queues[i];

        queue->sgl = controller->identity.sgl;
        queue->sq.event = shadows ? queue->sq.shadow + NVME_PAGE / sizeof(uint32_t) : NULL;
        status = create_queue(controller, queue);
    }
    return nvme_check(status, name, "creating a queue", error);
}

int nvme_bring_up(struct nvme_controller *controller, struct error *error)
{
    int rc;

    if ((rc = enable(controller, error)) < 0 || (rc = identify(controller, error)) < 0 ||
        (rc = create_queues(controller, error)) < 0)
        return rc;
    /* Before the scan, so that no change falls in between. A drive may refuse events. */
    set_feature(controller, NVME_FEATURE_EVENTS, controller->identity.events);
    nvme_admin_await_event(controller);
    return nvme_scan_namespaces(controller, error);
}

static int check_capabilities(struct nvme_controller *controller, struct error *error)
{
    const char *name = controller->device->address;
    uint64_t cap = nvme_read(controller, NVME_CAP);

    cap |= (uint64_t)nvme_read(controller, NVME_CAP + 4) << 32;
    controller->capabilities = cap;
    if (cap == UINT64_MAX)
        return fail(error, -ENODEV, "drive %s does not answer", name);
    if (!(cap & NVME_CAP_NVM_SET))
        return fail(error, -ENOTSUP, "drive %s lacks the NVM command set", name);
    if (NVME_CAP_PAGE_MIN(cap) != NVME_PAGE)
        return fail(error, -ENOTSUP, "drive %s needs pages of %llu bytes, not 4096", name,
                    NVME_CAP_PAGE_MIN(cap));
    if (NVME_CAP_ENTRIES(cap) < 2 ||
        NVME_DOORBELLS + doorbell_offset(controller, reactor_count, true) + sizeof(uint32_t) >
            controller->device->register_bytes)
        return fail(error, -ENOSPC, "drive %s has no room for a queue for each of the %u reactors",
                    name, reactor_count);
    return 0;
}

int nvme_allocate(struct nvme_controller *controller, struct error *error)
{
    /* Opening the device has reset it. */
    wait_for_quirk(controller, NVME_QUIRK_WAIT_AFTER_FUNCTION_RESET, AFTER_FUNCTION_RESET_MS);

    int rc = check_capabilities(controller, error);
    if (rc < 0)
        return rc;
    if (!(controller->pages = dma_alloc(NVME_PAGES * NVME_PAGE)))
        return fail(error, -ENOMEM, "no memory is left for an NVMe controller");
    if ((rc = dma_locate(controller->pages, &controller->pages_address, error)) < 0)
        return rc;

    uint32_t entries = MIN(NVME_CAP_ENTRIES(controller->capabilities), NVME_QUEUE_ENTRIES_MAX);
    for (unsigned id = 0; id <= reactor_count; id++) {
        struct nvme_queue **queue = id ? &controller->queues[id - 1] : &controller->admin;

        if ((rc = nvme_queue_new(id, id ? entries : ADMIN_ENTRIES, queue, error)) < 0)
            return rc;
        (*queue)->sq = doorbell(controller, id, false);
        (*queue)->cq = doorbell(controller, id, true);
    }
    controller->admin->done = nvme_admin_done;
    return 0;
}

void nvme_shut_down(struct nvme_controller *controller)
{
    uint32_t timeout_ms =
        MIN(MAX(controller->identity.shutdown_us / 1000, SHUTDOWN_MS_MIN), SHUTDOWN_MS_MAX);
    struct error error;

    for (unsigned cq = 0; cq < 2; cq++)
        for (unsigned id = 1; id <= reactor_count; id++)
            nvme_admin_within(
                controller,
                (struct nvme_command){cq ? NVME_DELETE_CQ : NVME_DELETE_SQ, .dword10 = id},
                timeout_ms);
    write_register(controller, NVME_CC, NVME_CC_ENTRY_SIZES | NVME_CC_ENABLE | NVME_CC_SHUTDOWN);
    /* Drives understate how long they need, and the close that follows resets them. */
    int rc =
        await_status(controller, NVME_CSTS_SHUTDOWN_MASK, NVME_CSTS_SHUTDOWN_DONE, SHUTDOWN_MS_MAX);
    if (nvme_check(rc, controller->device->address, "the shutdown", &error) < 0)
        log_error("%s; writes that were not flushed may be lost", error.text);
}
