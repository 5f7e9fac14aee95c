/*
 * An NVMe/TCP subsystem as this host uses it: a queue for each reactor, and one association at a
 * time, over one of its paths. All of this runs off the reactors, unless a function says otherwise.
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

#include "nvme/tcp/state.h"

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

/*
 * Connects, which blocks. The caller then polls each queue on its reactor, which a queue's socket
 * wakes.
 */
int nvme_tcp_controller_open(const struct nvme_tcp_opening *opening,
                             struct nvme_tcp_controller **opened, struct error *error);
/*
 * Disconnects and frees it, which blocks. Nothing may be in flight, and the queues are no longer
 * polled.
 */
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

/* Removes a path, which must not be the only one. If it is in use, another takes over. */
void nvme_tcp_controller_drop_path(struct nvme_tcp_controller *controller, unsigned index);
void nvme_tcp_controller_status(struct nvme_tcp_controller *controller,
                                struct nvme_tcp_status *status);
/* Returns the index of the path, or -1 when there is no such path. */
int nvme_tcp_status_find(const struct nvme_tcp_status *status, const struct nvme_tcp_path *path);
const char *nvme_tcp_state_name(enum nvme_tcp_state state);

/* A reactor calls this when its queue has failed. */
void nvme_tcp_controller_wake(struct nvme_tcp_controller *controller);
/* A reactor calls this when a command has ended with a status that blames the path. */
void nvme_tcp_controller_leave_path(struct nvme_tcp_controller *controller);
