/* What is kept of a PCIe controller, and who may touch it. controller.h has its functions. */
#pragma once

#include "base/reactor.h"
#include "nvme/core/namespaces.h"
#include "nvme/core/timeouts.h"
#include "nvme/pcie/device.h"
#include "nvme/pcie/queue.h"

enum nvme_state {
    NVME_LIVE,
    NVME_RESETTING, /* requests wait */
    NVME_STUCK,     /* it will not stop, so its commands keep their buffers, and requests wait */
    NVME_FAILED,    /* requests fail, until a reset succeeds */
    NVME_REMOVED,   /* requests fail; to be closed */
};

/* An admin command's outcome. */
struct nvme_reply {
    bool ended;
    int status;
    uint32_t result;
};

/* What tells whether a volatile cache has kept its writes since an earlier time. */
struct nvme_cache_history {
    uint32_t power_cycles, unsafe_shutdowns; /* the low bits of the drive's counts */
    bool in_doubt;                           /* until the operator resets the drive */
};

struct nvme_controller {
    /* Fixed. */
    struct nvme_device *device;
    unsigned quirks;
    struct nvme_identity identity;
    struct nvme_queue *queues[REACTORS_MAX];
    void (*changed)(void);

    /* Any thread may load these. */
    enum nvme_state state;
    struct nvme_namespaces namespaces;
    uint64_t timeouts, aborts, resets;
    struct error failure; /* in NVME_FAILED */
    struct nvme_cache_history cache;

    /* For nvme/pcie/, under `lock`. */
    pthread_mutex_t lock;
    uint64_t capabilities;
    struct nvme_queue *admin;
    char *pages; /* for admin data, shadow doorbells and event indexes */
    uint64_t pages_address;
    struct nvme_reply reply, event;
    bool admin_lost; /* a command got no answer, and has the data page until a reset */
    pthread_t thread;
    struct event closing;
};

static inline uint32_t nvme_max_transfer_bytes(const struct nvme_controller *controller)
{
    return MIN(controller->identity.max_transfer_bytes, NVME_TRANSFER_BYTES_MAX);
}
