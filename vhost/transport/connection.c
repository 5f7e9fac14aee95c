/*
 * librte_vhost trusts what a front end says, reads guest rings as it is told about them, and
 * repairs in-flight records in a way of its own. So it is kept away from all of that:
 *
 * - The pre hook keeps a copy of each message, and checks it. Ring messages end there.
 * - The library sees the rest, made harmless, since only it can get at their descriptors. The post
 *   hook then takes our own copies of those, and applies the original message.
 */
#include "vhost/transport/connection.h"

#include <fcntl.h>
#include <poll.h>
#include <rte_version.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/log.h"
#include "vhost/transport/strays.h"

#if RTE_VERSION < RTE_VERSION_NUM(23, 7, 0, 0)
#define rte_vhost_backend_config_change rte_vhost_slave_config_change
#endif

#define INFLIGHT_BYTES_MIN 64
#define INFLIGHT_BYTES_MAX (32 * MIB)
/* QEMU asks for its queue-size, but lets the guest make a ring of up to this many entries. */
#define INFLIGHT_ENTRIES_MIN 1024
#define LOG_BYTES_MAX (8 * GIB) /* for 48 bits of address */
#define INFLIGHT_PAYLOAD_BYTES 24

enum route {
    UNSUPPORTED, /* we offer no feature that leads to it */
    OURS,
    SHARED,
};

static const struct rule {
    enum route route;
    uint8_t min_bytes;
    uint32_t queue_mask; /* the bits of the payload that name a queue */
} rules[MSG_TYPES] = {
    [MSG_GET_FEATURES] = {SHARED},
    [MSG_SET_FEATURES] = {SHARED, 8},
    [MSG_SET_OWNER] = {SHARED},
    [MSG_RESET_OWNER] = {OURS},
    [MSG_SET_MEM_TABLE] = {SHARED, 8},
    [MSG_SET_LOG_BASE] = {SHARED, 16},
    [MSG_SET_VRING_NUM] = {OURS, 8, UINT32_MAX},
    [MSG_SET_VRING_ADDR] = {OURS, 40, UINT32_MAX},
    [MSG_SET_VRING_BASE] = {OURS, 8, UINT32_MAX},
    [MSG_GET_VRING_BASE] = {OURS, 8, UINT32_MAX},
    [MSG_SET_VRING_KICK] = {SHARED, 8, MSG_QUEUE_INDEX_MASK},
    [MSG_SET_VRING_CALL] = {SHARED, 8, MSG_QUEUE_INDEX_MASK},
    [MSG_SET_VRING_ERR] = {SHARED, 8, MSG_QUEUE_INDEX_MASK},
    [MSG_GET_PROTOCOL_FEATURES] = {SHARED},
    [MSG_SET_PROTOCOL_FEATURES] = {SHARED, 8},
    [MSG_GET_QUEUE_NUM] = {SHARED},
    [MSG_SET_VRING_ENABLE] = {OURS, 8, UINT32_MAX},
    [MSG_SET_BACKEND_REQ_FD] = {SHARED},
    [MSG_GET_CONFIG] = {OURS},
    [MSG_SET_CONFIG] = {OURS},
    [MSG_GET_INFLIGHT_FD] = {SHARED, 20},
    [MSG_SET_INFLIGHT_FD] = {SHARED, 20},
};

static struct rule rule_of(const struct vhost_message *message)
{
    return message->type < MSG_TYPES ? rules[message->type] : (struct rule){UNSUPPORTED};
}

static int check_inflight(const struct vhost_message *message, struct error *error)
{
    if (message->inflight.queue_count == 0 || message->inflight.queue_count > VHOST_QUEUES_MAX ||
        message->inflight.queue_size == 0 || message->inflight.queue_size > RING_SIZE_MAX)
        return fail(error, -EINVAL, "an in-flight area is for 1 to %d queues of 1 to %d entries",
                    VHOST_QUEUES_MAX, RING_SIZE_MAX);
    if (message->type == MSG_SET_INFLIGHT_FD &&
        (message->inflight.size < INFLIGHT_BYTES_MIN ||
         message->inflight.size > INFLIGHT_BYTES_MAX || message->inflight.file_offset > INT32_MAX ||
         message->inflight.file_offset % getpagesize()))
        return fail(error, -EINVAL, "an in-flight area starts on a page, and has up to 32 MiB");
    return 0;
}

static int check(const struct vhost_message *message, struct error *error)
{
    struct rule rule = rule_of(message);

    if (rule.route == UNSUPPORTED)
        return fail(error, -ENOTSUP, "Ringway does not support it");
    if (message->size < rule.min_bytes)
        return fail(error, -EINVAL, "it is too short");
    if ((message->state.index & rule.queue_mask) >= VHOST_QUEUES_MAX)
        return fail(error, -EINVAL, "there are only %d queues", VHOST_QUEUES_MAX);
    if (message->type == MSG_SET_MEM_TABLE &&
        (message->memory.count > VHOST_REGIONS_MAX ||
         message->size < 8 + message->memory.count * sizeof(message->memory.regions[0])))
        return fail(error, -EINVAL, "it is too short, or has more than %d regions",
                    VHOST_REGIONS_MAX);
    if (message->type == MSG_SET_LOG_BASE &&
        (message->log.size == 0 || message->log.size > LOG_BYTES_MAX ||
         message->log.file_offset % getpagesize()))
        return fail(error, -EINVAL, "a dirty log starts on a page, and has up to 8 GiB");
    if (message->type == MSG_GET_INFLIGHT_FD || message->type == MSG_SET_INFLIGHT_FD)
        return check_inflight(message, error);
    return 0;
}

/* The library checks no file's size, and leaks a descriptor that it fails to map. */
static int check_file(struct vhost_message *message, struct error *error)
{
    bool has_area = message->type == MSG_SET_INFLIGHT_FD || message->type == MSG_SET_LOG_BASE;
    struct mapping *trial;
    int fd = has_area ? strays_peek(message) : -1;

    if (fd < 0)
        return 0;
    /* Both payloads start with a size and an offset. */
    if (!mapping_of_file(&trial, fd, message->log.file_offset, message->log.size, error))
        return error->code;
    mapping_free(trial);
    return 0;
}

/* The library would wait for ever for room for its reply. */
static int check_room(const struct connection *connection, struct error *error)
{
    struct pollfd room = {connection->socket, POLLOUT};

    if (room.fd < 0 || TEMP_FAILURE_RETRY(poll(&room, 1, FRONT_END_TIMEOUT_S * 1000)) != 0)
        return 0;
    shutdown(room.fd, SHUT_RDWR);
    return fail(error, -ETIMEDOUT, "the front end does not read its replies");
}

static void make_nonblocking(int fd)
{
    if (fd >= 0)
        fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK);
}

/* Rewrites the library's copy of a message. */
static void disarm(struct connection *connection, struct vhost_message *message)
{
    switch (message->type) {
    case MSG_SET_FEATURES:
        message->u64 &= ~connection->session.controller->tolerated_features;
        break;
    case MSG_SET_PROTOCOL_FEATURES:
        message->u64 &= ~PROTOCOL_INFLIGHT;
        break;
    case MSG_SET_MEM_TABLE:
        /* It would ignore new files at the old addresses. And it needs to map only a page. */
        connection->memory_tables++;
        for (unsigned i = 0; i < VHOST_REGIONS_MAX; i++) {
            message->memory.regions[i].front_end_address = connection->memory_tables;
            message->memory.regions[i].size = 1;
            message->memory.regions[i].file_offset = 0;
        }
        break;
    case MSG_SET_BACKEND_REQ_FD:
        make_nonblocking(strays_peek(message)); /* the front end may never read it */
        break;
    case MSG_GET_INFLIGHT_FD:
        message->inflight.queue_size = MAX(message->inflight.queue_size, INFLIGHT_ENTRIES_MIN);
        message->size = INFLIGHT_PAYLOAD_BYTES;
        break;
    case MSG_SET_INFLIGHT_FD:
        /* It writes to each queue's record, in a file that may be too short. We need the first. */
        mapping_guards_all = true;
        message->size = INFLIGHT_PAYLOAD_BYTES;
        message->inflight.queue_count = 1;
        break;
    default:
        break;
    }
}

static int take_memory(struct connection *connection, struct error *error)
{
    const struct vhost_message *message = &connection->message;
    struct guest_memory memory = {.owner = connection->session.controller->name};
    struct rte_vhost_memory *files;
    int rc = 0;

    if (rte_vhost_get_mem_table(connection->session.id, &files) < 0)
        return fail(error, -ENOMEM, "no memory is left");
    for (unsigned i = 0; i < files->nregions && rc == 0; i++)
        rc = guest_memory_add(&memory,
                              (struct guest_region){
                                  .guest_address = message->memory.regions[i].guest_address,
                                  .size = message->memory.regions[i].size,
                                  .front_end_address = message->memory.regions[i].front_end_address,
                              },
                              files->regions[i].fd, message->memory.regions[i].file_offset, error);
    free(files);
    if (rc < 0)
        guest_memory_clear(&memory);
    else
        session_set_memory(&connection->session, &memory);
    return rc;
}

static int take_inflight(struct connection *connection, struct error *error)
{
    struct inflight_area area = {.bytes = connection->message.inflight.size,
                                 .queue_count = connection->message.inflight.queue_count};
    struct rte_vhost_ring_inflight first;

    if (rte_vhost_get_vhost_ring_inflight(connection->session.id, 0, &first) < 0)
        return fail(error, -EINVAL, "the in-flight area is not mapped");
    area.records = mapping_of_mapping(&area.mapping, first.inflight_split, area.bytes, error);
    if (!area.records)
        return error->code;
    session_set_inflight(&connection->session, area);
    return 0;
}

static int take_log(struct connection *connection, struct error *error)
{
    struct dirty_log log = {0};
    uint64_t address;

    if (rte_vhost_get_log_base(connection->session.id, &address, &log.bytes) < 0)
        return fail(error, -EINVAL, "the dirty log is not mapped");
    /* The library maps from the offset on, and then adds the offset once more. */
    address -= connection->message.log.file_offset;
    log.bits = mapping_of_mapping(&log.mapping, (void *)(uintptr_t)address, log.bytes, error);
    /* Without a log, the queues stay stopped for as long as logging is asked for. */
    session_set_log(&connection->session, log);
    return log.bits ? 0 : error->code;
}

static int take_eventfd(struct connection *connection, bool kick, struct error *error)
{
    unsigned index = connection->message.state.index & MSG_QUEUE_INDEX_MASK;
    struct rte_vhost_vring ring;

    if (rte_vhost_get_vhost_vring(connection->session.id, index, &ring) < 0)
        return fail(error, -EINVAL, "there is no queue %u", index);

    int fd = kick ? ring.kickfd : ring.callfd;
    if (fd >= 0 && (fd = fcntl(fd, F_DUPFD_CLOEXEC, 0)) < 0)
        return fail(error, last_errno(), "no descriptors are left; raise the limit on open files");
    if (!kick)
        make_nonblocking(fd); /* a reactor writes to it */
    (kick ? session_set_kick : session_set_call)(&connection->session, index, MAX(fd, -1));
    return 0;
}

static int dispatch(struct connection *connection, struct vhost_message *message,
                    struct error *error)
{
    switch (message->type) {
    case MSG_SET_MEM_TABLE:
        return take_memory(connection, error);
    case MSG_SET_LOG_BASE:
        return take_log(connection, error);
    case MSG_SET_INFLIGHT_FD:
        return take_inflight(connection, error);
    case MSG_SET_VRING_KICK:
    case MSG_SET_VRING_CALL:
        return take_eventfd(connection, message->type == MSG_SET_VRING_KICK, error);
    case MSG_SET_BACKEND_REQ_FD:
        connection->has_channel = true;
        return 0;
    case MSG_GET_CONFIG:
        connection->version_read = load_acquire(&connection->session.controller->config_version);
        return session_apply(&connection->session, message, error);
    default:
        return session_apply(&connection->session, message, error);
    }
}

static enum rte_vhost_msg_result refuse(const struct connection *connection, const char *reason)
{
    log_input("controller '%s' refuses vhost-user message %u: %s",
              connection->session.controller->name, connection->message.type, reason);
    return RTE_VHOST_MSG_RESULT_ERR;
}

static enum rte_vhost_msg_result apply(struct connection *connection, struct vhost_message *message)
{
    struct vhost_session *session = &connection->session;
    struct error error;

    pthread_mutex_lock(&session->controller->lock);
    bool was_running = session->running_count;
    int rc = dispatch(connection, message, &error);
    bool has_started = !was_running && session->running_count;
    pthread_mutex_unlock(&session->controller->lock);

    if (rc < 0)
        return refuse(connection, error.text);
    /* QEMU ignores a notice while the device is stopped, and does not ask after a reconnect. */
    if (has_started) {
        connection->version_announced = 0;
        connection_announce_config(connection);
    }
    return rc ? RTE_VHOST_MSG_RESULT_REPLY : RTE_VHOST_MSG_RESULT_OK;
}

enum rte_vhost_msg_result connection_before(struct connection *connection,
                                            struct vhost_message *message)
{
    struct error error;

    memset(&connection->message, 0, sizeof(connection->message));
    memcpy(&connection->message, message, MIN(MSG_HEADER_BYTES + message->size, sizeof(*message)));
    if (check_room(connection, &error) < 0 || check(&connection->message, &error) < 0 ||
        check_file(message, &error) < 0) {
        strays_close(message);
        return refuse(connection, error.text);
    }
    if (rule_of(message).route == OURS)
        return strays_close(message) ? refuse(connection, "it takes no descriptors")
                                     : apply(connection, message);
    /* The reply leaves before the post hook, and QEMU then reads the old log for the last time. */
    if (message->type == MSG_SET_LOG_BASE) {
        pthread_mutex_lock(&connection->session.controller->lock);
        session_stop_queues(&connection->session);
        pthread_mutex_unlock(&connection->session.controller->lock);
    }
    disarm(connection, message);
    return RTE_VHOST_MSG_RESULT_NOT_HANDLED;
}

enum rte_vhost_msg_result connection_after(struct connection *connection)
{
    mapping_guards_all = false;
    return rule_of(&connection->message).route == SHARED ? apply(connection, &connection->message)
                                                         : RTE_VHOST_MSG_RESULT_OK;
}

void connection_announce_config(struct connection *connection)
{
    uint64_t version = load_acquire(&connection->session.controller->config_version);

    if (!connection->has_channel || !(connection->session.protocol_features & PROTOCOL_CONFIG) ||
        version == connection->version_read || version == connection->version_announced)
        return;
    connection->version_announced = version;
    /* With no reply: the front end answers with GET_CONFIG, which this same thread must serve. */
    rte_vhost_backend_config_change(connection->session.id, false);
}
