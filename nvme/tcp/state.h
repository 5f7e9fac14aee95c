/* What is kept of an NVMe/TCP subsystem, and who may touch it. controller.h has its functions. */
#pragma once

#include "nvme/core/namespaces.h"
#include "nvme/tcp/association.h"

/* Each counts from the loss of the last association that worked. 0 means never. */
struct nvme_tcp_retry_policy {
    uint32_t fail_s, remove_s;
    uint32_t delay_s; /* between two rounds of tries, and at least 1 */
};

struct nvme_tcp_settings {
    struct nvme_tcp_terms terms;
    struct nvme_tcp_retry_policy retry;
};

enum nvme_tcp_state {
    NVME_TCP_LIVE,
    NVME_TCP_FENCED,       /* requests wait */
    NVME_TCP_RECONNECTING, /* likewise */
    NVME_TCP_FAILING,      /* requests fail, until it has reconnected */
    NVME_TCP_REMOVED,      /* requests fail; to be closed */
};

struct nvme_tcp_status {
    unsigned path_count;
    struct nvme_tcp_path paths[NVME_TCP_PATHS_MAX];
    struct nvme_tcp_path active; /* that of the present association, or of the last */
    uint16_t controller_id, depth;
    uint32_t settle_ms, capsule_bytes;
    struct error failure; /* why it is not connected */
};

struct nvme_tcp_controller {
    /* Fixed. */
    struct nvme_tcp_settings settings;
    struct nvme_identity identity; /* of the first association, whose limits all others allow */
    struct nvme_tcp_queue *queues[REACTORS_MAX];
    void (*changed)(void);

    /* Any thread may load these. */
    enum nvme_tcp_state state;
    struct nvme_namespaces namespaces;
    uint64_t reconnections, settled_ticks;
    uint64_t open_ticks; /* when the fence ends */
    uint64_t timeouts;   /* counted by the queues' user */

    /* The rest is for nvme/tcp/. `lock` is never held over a wait. */
    pthread_mutex_t lock;
    struct nvme_tcp_status status;
    uint64_t resets_asked, resets_served;
    pthread_cond_t round_ended;

    pthread_mutex_t admin_lock; /* for using the association, which only the thread replaces */
    struct nvme_tcp_association *association;

    pthread_t thread;
    int wake_fd;
    bool closing, fails_fast, path_refuses; /* set by other threads */
    /* The thread's own. */
    unsigned next_path;
    uint64_t lost_ns, partial_since_ns;
};
