/*
 * An NVMe controller, with one queue pair for each reactor. Off the reactors; the calls block.
 *
 * A thread of its own watches for time-outs, faults and events, and resets it when needed. That
 * thread waits for reactors and for `lock`, and never for the control lock, whose holder may be
 * waiting for I/O that only a reset can end.
 */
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

/*
 * Takes over the device, even if it fails. `quirks` are beside those of its model. `changed` may
 * be NULL. It is called from any thread when the namespaces have changed, after a reset, and when
 * the drive has failed or been removed. It must not wait.
 */
int nvme_controller_open(struct nvme_device *device, unsigned quirks, void (*changed)(void),
                         struct nvme_controller **opened, struct error *error);
/* With nothing in flight. Shuts the drive down in order, which empties its cache. */
void nvme_controller_close(struct nvme_controller *controller);

/* Any thread. */
struct nvme_cache_history nvme_controller_cache(const struct nvme_controller *controller);
/*
 * Before any I/O, where guests that wrote through an earlier process may live on. Leaves the
 * controller failed if it would be so, had that process lived too.
 */
void nvme_controller_take_over(struct nvme_controller *controller,
                               struct nvme_cache_history before);

int nvme_controller_reset(struct nvme_controller *controller, struct error *error);
int nvme_controller_health(struct nvme_controller *controller, union nvme_health *health,
                           struct error *error);

const char *nvme_state_name(enum nvme_state state);

static inline uint32_t nvme_max_transfer_bytes(const struct nvme_controller *controller)
{
    return MIN(controller->identity.max_transfer_bytes, NVME_TRANSFER_BYTES_MAX);
}
