#include "vhost/transport/dpdk/hooks.h"

#include <fcntl.h>
#include <rte_version.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "vhost/session/message.h"

#if RTE_VERSION < RTE_VERSION_NUM(23, 7, 0, 0)
#define rte_vhost_backend_config_change rte_vhost_slave_config_change
#endif

/* It sizes in-flight areas by the features, and only it can send a descriptor back. */
static bool needs_library(const struct vhost_session *session, const struct vhost_message *message)
{
    if (message->type == MSG_SET_LOG_BASE)
        return message_has_reply(session, message);
    return message_takes_fds(message) || message->type == MSG_SET_FEATURES ||
           message->type == MSG_GET_INFLIGHT_FD;
}

static int enclose_copy(struct envelope *envelope, int fd, struct error *error)
{
    if ((fd = fcntl(fd, F_DUPFD_CLOEXEC, 0)) < 0)
        return fail(error, last_errno(), "no descriptors are left; raise the limit on open files");
    envelope->fds[envelope->fd_count++] = fd;
    return 0;
}

static int enclose_memory(int device, struct envelope *envelope, struct error *error)
{
    struct rte_vhost_memory *memory;
    int rc = 0;

    if (rte_vhost_get_mem_table(device, &memory) < 0)
        return fail(error, -ENOMEM, "no memory is left");
    for (unsigned i = 0; i < MIN(memory->nregions, MSG_FDS_MAX) && rc == 0; i++) {
        /* A core dump must not hold guests' data through the library's mapping either. */
        madvise(memory->regions[i].mmap_addr, memory->regions[i].mmap_size, MADV_DONTDUMP);
        rc = enclose_copy(envelope, memory->regions[i].fd, error);
    }
    free(memory);
    return rc;
}

static int enclose_eventfd(int device, struct envelope *envelope, struct error *error)
{
    unsigned index = envelope->message.u64 & MSG_QUEUE_INDEX_MASK;
    struct rte_vhost_vring ring;

    if (rte_vhost_get_vhost_vring(device, index, &ring) < 0)
        return fail(error, -EINVAL, "there is no queue %u", index);

    int fd = envelope->message.type == MSG_SET_VRING_KICK ? ring.kickfd : ring.callfd;
    return fd < 0 ? 0 : enclose_copy(envelope, fd, error);
}

/* Of these two, the library shows only its mapping. */
static int take_inflight(struct connection *connection, struct error *error)
{
    struct vhost_session *session = &connection->session;
    struct inflight_area area = {.bytes = connection->message.inflight.size,
                                 .queue_count = connection->message.inflight.queue_count};
    struct rte_vhost_ring_inflight first;

    if (rte_vhost_get_vhost_ring_inflight(connection->device, 0, &first) < 0)
        return fail(error, -EINVAL, "the in-flight area is not mapped");
    area.records = mapping_of_mapping(&area.mapping, first.inflight_split, area.bytes, error);
    if (!area.records)
        return error->code;
    pthread_mutex_lock(&session->controller->lock);
    session_set_inflight(session, area);
    pthread_mutex_unlock(&session->controller->lock);
    return 0;
}

static int take_log(struct connection *connection, struct error *error)
{
    struct vhost_session *session = &connection->session;
    struct dirty_log log = {0};
    uint64_t address;

    if (rte_vhost_get_log_base(connection->device, &address, &log.bytes) < 0)
        return fail(error, -EINVAL, "the dirty log is not mapped");
    /* The library maps from the offset on, and then adds the offset once more. */
    address -= connection->message.log.file_offset;
    log.bits = mapping_of_mapping(&log.mapping, (void *)(uintptr_t)address, log.bytes, error);
    /* Without a log, the queues stay stopped for as long as logging is asked for. */
    pthread_mutex_lock(&session->controller->lock);
    session_set_log(session, log);
    pthread_mutex_unlock(&session->controller->lock);
    return log.bits ? 0 : error->code;
}

static int take_over(struct connection *connection, struct envelope *envelope, struct error *error)
{
    struct vhost_session *session = &connection->session;

    switch (envelope->message.type) {
    case MSG_SET_FEATURES:
        return message_apply(session, envelope, error);
    case MSG_SET_MEM_TABLE:
        return enclose_memory(connection->device, envelope, error)
                   ?: message_apply(session, envelope, error);
    case MSG_SET_VRING_KICK:
    case MSG_SET_VRING_CALL:
        return enclose_eventfd(connection->device, envelope, error)
                   ?: message_apply(session, envelope, error);
    case MSG_SET_INFLIGHT_FD:
        return take_inflight(connection, error);
    case MSG_SET_LOG_BASE:
        return take_log(connection, error);
    case MSG_SET_BACKEND_REQ_FD:
        store_release(&connection->has_channel, true);
        return 0;
    default:
        return 0;
    }
}

static enum rte_vhost_msg_result conclude(struct connection *connection, int rc,
                                          const struct error *error)
{
    if (rc < 0) {
        message_log_refusal(&connection->session, connection->message.type, error->text);
        return RTE_VHOST_MSG_RESULT_ERR;
    }
    connection_announce_config(connection);
    return rc ? RTE_VHOST_MSG_RESULT_REPLY : RTE_VHOST_MSG_RESULT_OK;
}

enum rte_vhost_msg_result connection_before(struct connection *connection,
                                            struct vhost_message *message)
{
    struct vhost_session *session = &connection->session;
    struct envelope envelope = {0};
    struct error error;

    memcpy(&envelope.message, message, MIN(MSG_HEADER_BYTES + message->size, sizeof(*message)));
    connection->message = envelope.message;

    int rc = message_check(session, &envelope.message, &error);
    if (rc == 0 && needs_library(session, &envelope.message)) {
        /*
         * The library later writes the size that QEMU names at places that follow from it. In a
         * larger area those are requests' order numbers, which decide only the order of recovery.
         */
        if (message->type == MSG_GET_INFLIGHT_FD)
            message->inflight.queue_size = MAX(message->inflight.queue_size, INFLIGHT_ENTRIES_MIN);
        /* The reply leaves before the second hook, and QEMU then reads the old log once more. */
        if (message->type == MSG_SET_LOG_BASE) {
            pthread_mutex_lock(&session->controller->lock);
            session_stop_queues(session);
            pthread_mutex_unlock(&session->controller->lock);
        }
        return RTE_VHOST_MSG_RESULT_NOT_HANDLED;
    }
    if (rc == 0 && (rc = message_apply(session, &envelope, &error)) > 0)
        memcpy(message, &envelope.message, MSG_HEADER_BYTES + envelope.message.size);
    return conclude(connection, rc, &error);
}

enum rte_vhost_msg_result connection_after(struct connection *connection)
{
    struct envelope envelope = {connection->message};
    struct error error;

    if (!needs_library(&connection->session, &envelope.message))
        return RTE_VHOST_MSG_RESULT_OK;

    int rc = take_over(connection, &envelope, &error);
    envelope_close_fds(&envelope);
    return conclude(connection, rc, &error);
}

/* With no reply: the front end answers with GET_CONFIG, which the library's thread must serve. */
void connection_announce_config(struct connection *connection)
{
    if (load_acquire(&connection->has_channel) && message_owes_config_notice(&connection->session))
        rte_vhost_backend_config_change(connection->device, false);
}
