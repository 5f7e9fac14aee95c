/*
 * An NVMe/TCP subsystem as this host uses it: a queue for each reactor, and one association at a
 * time, over one of its paths. Off the reactors, unless a function says otherwise.
 *
 * A thread of its own keeps the association alive, and replaces it when it ends. That thread waits
 * for reactors, and never for the control lock. What it keeps true:
 *
 * 1. Commands are recalled only once every connection of their association is closed, and with
 *    `settled_ticks` set. The queues' user must neither end nor resend one that is in doubt before
 *    then. So to everyone above, a write that could still land is simply still in flight.
 * 2. Queues start only on an association that has shown the namespaces that were there before.
 * 3. No command is taken before the fence of nvme/tcp/fence.h has ended.
 */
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

struct nvme_tcp_opening {
    struct nvme_tcp_settings settings;
    const struct nvme_tcp_path *paths; /* tried in order, until one works */
    unsigned path_count;
    nvme_tcp_done_fn *done;
    /* Called from any thread when the namespaces have changed, or it is removed. It must not wait.
     */
    void (*changed)(void);
    /* Refuses storage that is not what is expected. It gets the waiter's context. */
    int (*check)(void *context, const struct nvme_identity *identity,
                 const struct nvme_survey *survey, struct error *error);
    struct nvme_tcp_waiter waiter;
};

/* Blocks. The caller then polls each queue on its reactor, which a queue's socket wakes. */
int nvme_tcp_controller_open(const struct nvme_tcp_opening *opening,
                             struct nvme_tcp_controller **opened, struct error *error);
/* Blocks. Nothing is in flight, and the queues are no longer polled. */
void nvme_tcp_controller_close(struct nvme_tcp_controller *controller);
/* From now on requests fail, rather than wait for a target that is away. */
void nvme_tcp_controller_fail_fast(struct nvme_tcp_controller *controller);

/* These block. A new path must lead to the same namespaces. */
int nvme_tcp_controller_add_path(struct nvme_tcp_controller *controller,
                                 const struct nvme_tcp_path *path, struct nvme_tcp_waiter waiter,
                                 struct error *error);
int nvme_tcp_controller_reset(struct nvme_tcp_controller *controller, struct error *error);
int nvme_tcp_controller_health(struct nvme_tcp_controller *controller, union nvme_health *health,
                               struct error *error);

/* It is not the only one. If it is in use, another takes over. */
void nvme_tcp_controller_drop_path(struct nvme_tcp_controller *controller, unsigned index);
void nvme_tcp_controller_status(struct nvme_tcp_controller *controller,
                                struct nvme_tcp_status *status);
/* -1 when it has no such path. */
int nvme_tcp_status_find(const struct nvme_tcp_status *status, const struct nvme_tcp_path *path);
const char *nvme_tcp_state_name(enum nvme_tcp_state state);

/* On a reactor: its queue has failed. */
void nvme_tcp_controller_wake(struct nvme_tcp_controller *controller);
/* On a reactor: a command has ended with a status that blames the path. */
void nvme_tcp_controller_leave_path(struct nvme_tcp_controller *controller);
