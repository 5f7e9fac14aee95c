/*
 * Whether a volatile cache still has the writes that it took, which the next flush vouches for.
 *
 * A completed write may be lost only when main power goes without a shutdown (NVM command set
 * specification, "Non-volatile requirements"). So no reset loses it, not even that of the PCI
 * function, which VFIO does whenever a process opens the drive or dies. The health log counts such
 * losses of power. A drive that has declared itself broken is not held to the specification.
 */
#include "nvme/core/status.h"
#include "nvme/pcie/admin.h"
#include "nvme/pcie/controller.h"

struct nvme_cache_history nvme_controller_cache(const struct nvme_controller *controller)
{
    return (struct nvme_cache_history){load_relaxed(&controller->cache.power_cycles),
                                       load_relaxed(&controller->cache.unsafe_shutdowns),
                                       load_relaxed(&controller->cache.in_doubt)};
}

int nvme_cache_count(struct nvme_controller *controller, struct error *error)
{
    union nvme_health health;

    if (!controller->identity.volatile_cache)
        return 0;

    int status = nvme_admin_read_log(controller, NVME_LOG_HEALTH, &health, sizeof(health));
    if (status == 0) {
        store_relaxed(&controller->cache.power_cycles, health.counters[NVME_POWER_CYCLES]);
        store_relaxed(&controller->cache.unsafe_shutdowns, health.counters[NVME_UNSAFE_SHUTDOWNS]);
    }
    /* A virtual drive may have no such log. */
    return nvme_check(MIN(status, 0), controller->device->address, "reading the health log", error);
}

int nvme_cache_check(struct nvme_controller *controller, struct nvme_cache_history before,
                     struct error *error)
{
    /* Both, so that a drive which counts a mere reset as either is not failed at every crash. */
    bool lost_power = before.power_cycles != controller->cache.power_cycles &&
                      before.unsafe_shutdowns != controller->cache.unsafe_shutdowns;

    if (!controller->identity.volatile_cache || !(lost_power || before.in_doubt))
        return 0;
    store_relaxed(&controller->cache.in_doubt, true);
    return fail(error, -EIO,
                "drive %s %s, and may have lost the writes in its cache; restart the VMs that use "
                "it, so that they check their disks",
                controller->device->address, lost_power ? "has lost power" : "has had a fault");
}

void nvme_controller_take_over(struct nvme_controller *controller, struct nvme_cache_history before)
{
    struct error error;

    pthread_mutex_lock(&controller->lock);
    if (controller->state == NVME_LIVE && nvme_cache_check(controller, before, &error) < 0)
        nvme_fail(controller, &error);
    pthread_mutex_unlock(&controller->lock);
}
