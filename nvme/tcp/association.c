/* Brings an association up, step by step, and takes it down. */
#include "nvme/tcp/association.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"

#define ADMIN_DEPTH 31 /* every controller has 32 entries */
#define SHUTDOWN_NS NS_PER_S
/* For a controller that does not say how long its commands take to end. */
#define QUIESCE_MS_DEFAULT 2000

static int check_connect(const struct nvme_tcp_association *association, int status,
                         struct error *error)
{
    const struct nvme_tcp_terms *terms = &association->terms;
    const char *title = association->path.title;
    int code = status > 0 ? NVME_STATUS_CODE(status) : 0;

    if (code == NVME_STATUS_CONNECT_HOST)
        return fail(error, -EACCES, "target %s does not allow host %.200s on subsystem %.200s",
                    title, terms->host_nqn, terms->subsystem_nqn);
    if (code == NVME_STATUS_CONNECT_PARAMETERS && !association->link_count)
        return fail(error, -ENODEV,
                    "target %s has no subsystem %s for this host; `ringway nvme discover` lists "
                    "them",
                    title, terms->subsystem_nqn);
    if (code == NVME_STATUS_CONNECT_BUSY)
        return fail(error, -EBUSY, "target %s has no controller free", title);
    if (status == 0 && (association->reply.outcome.result & NVME_CONNECT_NEEDS_AUTHENTICATION))
        return fail(error, -ENOTSUP,
                    "target %s asks for authentication, which only the kernel's initiator has",
                    title);
    return nvme_tcp_check(association, status, "Connect", error);
}

/* Opens a connection, and binds it to a queue of the controller. `link->depth` is set. */
static int connect_queue(struct nvme_tcp_association *association, struct nvme_tcp_queue *queue,
                         uint16_t id, uint32_t keep_alive_ms, struct nvme_tcp_link *link,
                         struct error *error)
{
    union nvme_connect_data data = {0};
    int rc = nvme_tcp_dial(association, link, error);

    if (rc < 0)
        return rc;
    nvme_host_identifier(association->terms.host_nqn, data.host_id);
    data.controller_id = association->controller_id;
    memcpy(data.subsystem_nqn, association->terms.subsystem_nqn, NVME_NQN_BYTES);
    memcpy(data.host_nqn, association->terms.host_nqn, NVME_NQN_BYTES);
    nvme_tcp_queue_start(queue, link);

    /* A queue's size is given less one, and one entry always stays empty. */
    struct nvme_command command = {NVME_FABRICS, .nsid = NVME_CONNECT, .dword10 = id << 16,
                                   .dword11 = link->depth, .dword12 = keep_alive_ms};
    return check_connect(association,
                         nvme_tcp_run(association, queue, command, &data, sizeof(data)), error);
}

static int get_property(struct nvme_tcp_association *association, enum nvme_register offset,
                        uint64_t *value)
{
    bool is_wide = offset == NVME_CAP;
    int status = nvme_tcp_admin(association,
                                (struct nvme_command){NVME_FABRICS, .nsid = NVME_GET_PROPERTY,
                                                      .dword10 = is_wide, .dword11 = offset},
                                NULL, 0);

    *value = association->reply.outcome.result & (is_wide ? UINT64_MAX : UINT32_MAX);
    return status;
}

/* Sets the controller's configuration, and waits for these bits of its status. */
static int configure(struct nvme_tcp_association *association, uint32_t configuration,
                     uint32_t awaited)
{
    uint64_t start = clock_ns(), state;
    int status = nvme_tcp_admin(association,
                                (struct nvme_command){NVME_FABRICS, .nsid = NVME_SET_PROPERTY,
                                                      .dword11 = NVME_CC, .dword12 = configuration},
                                NULL, 0);

    while (status == 0 && (status = get_property(association, NVME_CSTS, &state)) == 0 &&
           (state & awaited) != awaited)
        status = state & NVME_CSTS_FATAL ? -EIO : nvme_tcp_pause(association, -1, 0, start);
    return status;
}

/*
 * The base specification's "Communication Loss Handling": a controller notices a lost host within
 * two keep-alive time-outs, or three if any traffic restarts its timer, and then needs its command
 * quiesce time. It may have lengthened the time-out that we asked for.
 */
static int find_settle_time(struct nvme_tcp_association *association, struct error *error)
{
    const struct nvme_identity *identity = &association->identity;
    uint64_t timeout_ms =
        roundup(association->terms.keep_alive_ms, identity->keep_alive_step_ms ?: 1);
    int status = nvme_tcp_admin(
        association, (struct nvme_command){NVME_GET_FEATURES, .dword10 = NVME_FEATURE_KEEP_ALIVE},
        NULL, 0);

    if (status < 0)
        return nvme_tcp_check(association, status, "Get Features", error);
    if (status == 0)
        timeout_ms = MAX(timeout_ms, (uint32_t)association->reply.outcome.result);

    uint64_t settle_ms = (identity->traffic_keeps_alive ? 3 : 2) * timeout_ms +
                         (identity->quiesce_ms ?: QUIESCE_MS_DEFAULT);
    if (settle_ms > NVME_TCP_SETTLE_MS_MAX)
        return fail(error, -ENOTSUP,
                    "target %s would need %lu s to give up a lost connection, and the limit is %d; "
                    "shorten its keep-alive time-out",
                    association->path.title, settle_ms / 1000, NVME_TCP_SETTLE_MS_MAX / 1000);
    association->settle_ms = settle_ms;
    return 0;
}

static int bring_up(struct nvme_tcp_association *association, struct error *error)
{
    bool is_discovery = strcmp(association->terms.subsystem_nqn, NVME_DISCOVERY_NQN) == 0;
    struct nvme_identifier source = nvme_tcp_identifier(association);
    struct nvme_tcp_link link = {.depth = ADMIN_DEPTH};
    int rc = connect_queue(association, association->admin, 0,
                           is_discovery ? 0 : association->terms.keep_alive_ms, &link, error);

    association->admin_fd = link.fd;
    if (rc < 0)
        return rc;
    association->controller_id = association->reply.outcome.result;

    int status =
        get_property(association, NVME_CAP, &association->capabilities)
            ?: configure(association, NVME_CC_ENABLE | NVME_CC_ENTRY_SIZES, NVME_CSTS_READY);
    if (status || is_discovery)
        return nvme_tcp_check(association, status, "enabling the controller", error);
    association->keep_alive_ns = clock_ns();
    return nvme_identify_controller(&source, &association->identity, error)
               ?: find_settle_time(association, error);
}

int nvme_tcp_associate(const struct nvme_tcp_path *path, const struct nvme_tcp_terms *terms,
                       struct nvme_tcp_waiter waiter, struct nvme_tcp_association **opened,
                       struct error *error)
{
    struct nvme_tcp_association *association = must_alloc(sizeof(*association));

    *association = (struct nvme_tcp_association){
        *path,          *terms,
        waiter,         .controller_id = NVME_ANY_CONTROLLER,
        .admin_fd = -1, .admin = nvme_tcp_queue_new(false, nvme_tcp_reply_done)};
    nvme_tcp_begin_steps(association);

    int rc = association->admin
                 ? bring_up(association, error)
                 : fail(error, -ENOMEM, "no memory is left to connect to target %s", path->title);
    if (rc < 0)
        nvme_tcp_dissociate(association);
    else
        *opened = association;
    return rc;
}

static int ask_for_queues(struct nvme_tcp_association *association, unsigned count,
                          struct error *error)
{
    struct nvme_command command = {NVME_SET_FEATURES, .dword10 = NVME_FEATURE_QUEUES,
                                   .dword11 = (count - 1) << 16 | (count - 1)};
    int rc = nvme_tcp_check(association, nvme_tcp_admin(association, command, NULL, 0),
                            "asking for queues", error);
    uint32_t result = association->reply.outcome.result;
    unsigned granted = MIN(result >> 16, result & 0xffff) + 1;

    if (rc == 0 && granted < count)
        return fail(error, -ENOSPC,
                    "target %s grants %u I/O queues, and each of %u reactors needs one; raise its "
                    "limit",
                    association->path.title, granted, count);
    return rc;
}

int nvme_tcp_connect_queues(struct nvme_tcp_association *association, unsigned count,
                            struct error *error)
{
    const struct nvme_identity *identity = &association->identity;
    uint16_t depth = MIN(MIN(NVME_CAP_ENTRIES(association->capabilities) - 1, NVME_TCP_DEPTH_MAX),
                         identity->max_commands ?: UINT16_MAX);
    struct nvme_tcp_queue *queue = nvme_tcp_queue_new(false, nvme_tcp_reply_done);
    int rc = !queue   ? fail(error, -ENOMEM, "no memory is left for an NVMe/TCP queue")
             : !depth ? fail(error, -EPROTO, "target %s has queues that hold no command",
                             association->path.title)
                      : ask_for_queues(association, count, error);

    while (rc == 0 && association->link_count < count) {
        struct nvme_tcp_link *link = &association->links[association->link_count++];

        link->depth = depth;
        rc = connect_queue(association, queue, association->link_count, 0, link, error);
        link->capsule_bytes = identity->capsule_data_bytes;
    }
    nvme_tcp_queue_free(queue);
    return rc;
}

void nvme_tcp_shut_down(struct nvme_tcp_association *association)
{
    association->waiter.gives_up = NULL;
    association->keep_alive_ns = 0;
    association->deadline_ns = clock_ns() + SHUTDOWN_NS;
    configure(association, NVME_CC_ENABLE | NVME_CC_ENTRY_SIZES | NVME_CC_SHUTDOWN,
              NVME_CSTS_SHUTDOWN_DONE);
}

void nvme_tcp_dissociate(struct nvme_tcp_association *association)
{
    if (!association)
        return;
    for (unsigned i = 0; i < association->link_count; i++)
        close_fd(&association->links[i].fd);
    close_fd(&association->admin_fd);
    nvme_tcp_queue_free(association->admin);
    free(association);
}
