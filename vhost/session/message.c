#include "vhost/session/message.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "vhost/session/admission.h"
#include "vhost/session/holder.h"
#include "vhost/session/iommu.h"
#include "vhost/session/iommu_ring.h"
#include "vhost/transport/transport.h"

#define LOG_BYTES_MAX (8 * GIB) /* for 48 bits of address */
/* To change a region, QEMU removes it and adds it again, while the guest runs. */
#define MEMORY_GRACE_NS (5 * NS_PER_S)

enum trait {
    KNOWN = 1,
    REPLIES = 2,
    TAKES_FDS = 4,
};

static const struct rule {
    uint8_t traits;
    uint8_t min_bytes;
    uint32_t queue_mask;       /* the bits of the payload that name a queue */
    uint64_t protocol_feature; /* what must be on offer */
} rules[MSG_TYPES] = {
    [MSG_GET_FEATURES] = {KNOWN | REPLIES},
    [MSG_SET_FEATURES] = {KNOWN, 8},
    [MSG_SET_OWNER] = {KNOWN},
    [MSG_RESET_OWNER] = {KNOWN},
    [MSG_SET_MEM_TABLE] = {KNOWN | TAKES_FDS, 8},
    [MSG_SET_LOG_BASE] = {KNOWN | TAKES_FDS, 8},
    [MSG_SET_LOG_FD] = {KNOWN | TAKES_FDS},
    [MSG_SET_VRING_NUM] = {KNOWN, 8, UINT32_MAX},
    [MSG_SET_VRING_ADDR] = {KNOWN, 40, UINT32_MAX},
    [MSG_SET_VRING_BASE] = {KNOWN, 8, UINT32_MAX},
    [MSG_GET_VRING_BASE] = {KNOWN | REPLIES, 8, UINT32_MAX},
    [MSG_SET_VRING_KICK] = {KNOWN | TAKES_FDS, 8, MSG_QUEUE_INDEX_MASK},
    [MSG_SET_VRING_CALL] = {KNOWN | TAKES_FDS, 8, MSG_QUEUE_INDEX_MASK},
    [MSG_SET_VRING_ERR] = {KNOWN | TAKES_FDS, 8, MSG_QUEUE_INDEX_MASK},
    [MSG_GET_PROTOCOL_FEATURES] = {KNOWN | REPLIES},
    [MSG_SET_PROTOCOL_FEATURES] = {KNOWN, 8},
    [MSG_GET_QUEUE_NUM] = {KNOWN | REPLIES},
    [MSG_SET_VRING_ENABLE] = {KNOWN, 8, UINT32_MAX},
    [MSG_SET_BACKEND_REQ_FD] = {KNOWN | TAKES_FDS},
    [MSG_IOTLB] = {KNOWN, 26},
    [MSG_GET_CONFIG] = {KNOWN | REPLIES},
    [MSG_SET_CONFIG] = {KNOWN},
    [MSG_GET_INFLIGHT_FD] = {KNOWN | REPLIES, 20},
    [MSG_SET_INFLIGHT_FD] = {KNOWN | TAKES_FDS, 20},
    [MSG_RESET_DEVICE] = {KNOWN, 0, 0, PROTOCOL_RESET_DEVICE},
    [MSG_GET_MAX_MEM_SLOTS] = {KNOWN | REPLIES, 0, 0, PROTOCOL_MEM_SLOTS},
    [MSG_ADD_MEM_REG] = {KNOWN | TAKES_FDS, 40, 0, PROTOCOL_MEM_SLOTS},
    [MSG_REM_MEM_REG] = {KNOWN | TAKES_FDS, 40, 0, PROTOCOL_MEM_SLOTS},
    [MSG_SET_STATUS] = {KNOWN, 8, 0, PROTOCOL_STATUS},
    [MSG_GET_STATUS] = {KNOWN | REPLIES, 0, 0, PROTOCOL_STATUS},
};

static struct rule rule_of(const struct vhost_message *message)
{
    return message->type < MSG_TYPES ? rules[message->type] : (struct rule){0};
}

uint64_t message_protocol_features(const struct vhost_controller *controller)
{
    return PROTOCOL_MQ | PROTOCOL_REPLY_ACK | PROTOCOL_BACKEND_REQ | PROTOCOL_INFLIGHT |
           transport_traits.protocol_features |
           (controller->features & FEATURE_LOG_ALL ? PROTOCOL_LOG : 0) |
           (controller->ops->read_config ? PROTOCOL_CONFIG : 0);
}

/* By the offer, since a QEMU that has overlooked a restart does not say again that it takes it. */
static bool shares_log(const struct vhost_session *session)
{
    return session->controller->features & FEATURE_LOG_ALL;
}

bool message_takes_fds(const struct vhost_message *message)
{
    return rule_of(message).traits & TAKES_FDS;
}

bool message_has_reply(const struct vhost_session *session, const struct vhost_message *message)
{
    return rule_of(message).traits & REPLIES ||
           (message->type == MSG_SET_LOG_BASE && shares_log(session));
}

static int check_offered(uint64_t wanted, uint64_t offered, struct error *error)
{
    return wanted & ~offered ? fail(error, -EINVAL, "bits %#lx are not on offer", wanted & ~offered)
                             : 0;
}

int message_check(const struct vhost_session *session, const struct vhost_message *message,
                  struct error *error)
{
    const struct vhost_controller *controller = session->controller;
    struct rule rule = rule_of(message);

    if (!rule.traits || rule.protocol_feature & ~transport_traits.protocol_features)
        return fail(error, -ENOTSUP, "Ringway does not support it");
    if (message->size < rule.min_bytes)
        return fail(error, -EINVAL, "it is too short");
    if ((message->state.index & rule.queue_mask) >= transport_traits.queues_max)
        return fail(error, -EINVAL, "there are only %u queues", transport_traits.queues_max);

    switch (message->type) {
    case MSG_SET_FEATURES:
        return check_offered(message->u64, controller->features | controller->tolerated_features,
                             error);
    case MSG_SET_PROTOCOL_FEATURES:
        return check_offered(message->u64, message_protocol_features(controller), error);
    case MSG_SET_MEM_TABLE:
        if (message->memory.count > MSG_FDS_MAX ||
            message->size < 8 + message->memory.count * sizeof(struct message_region))
            return fail(error, -EINVAL, "it is too short, or has more than %d regions",
                        MSG_FDS_MAX);
        return 0;
    case MSG_SET_LOG_BASE:
        if (shares_log(session) && (message->log.size == 0 || message->log.size > LOG_BYTES_MAX ||
                                    message->log.file_offset % getpagesize()))
            return fail(error, -EINVAL, "a dirty log starts on a page, and has up to 8 GiB");
        return 0;
    case MSG_SET_VRING_NUM:
        if (message->state.value == 0 || message->state.value > RING_SIZE_MAX)
            return fail(error, -EINVAL, "a ring's size must be from 1 to %d, not %u", RING_SIZE_MAX,
                        message->state.value);
        return 0;
    case MSG_SET_CONFIG:
        /* A guest can cause this, and a refusal that cannot be sent would end the session. */
        if (message->flags & MSG_FLAG_NEED_REPLY)
            return fail(error, -EPERM, "the configuration space is read-only");
        return 0;
    case MSG_GET_INFLIGHT_FD:
    case MSG_SET_INFLIGHT_FD:
        return inflight_check(message, error);
    default:
        return 0;
    }
}

static unsigned fds_wanted(const struct vhost_session *session, const struct envelope *envelope)
{
    const struct vhost_message *message = &envelope->message;

    switch (message->type) {
    case MSG_SET_MEM_TABLE:
        return message->memory.count;
    case MSG_SET_LOG_BASE:
        return shares_log(session);
    case MSG_SET_VRING_KICK:
    case MSG_SET_VRING_CALL:
    case MSG_SET_VRING_ERR:
        return !(message->u64 & MSG_NO_FD);
    case MSG_REM_MEM_REG:
        return MIN(envelope->fd_count, 1); /* the specification allows one, for older front ends */
    default:
        return message_takes_fds(message);
    }
}

static int reply_with(struct vhost_message *message, uint64_t value)
{
    message->u64 = value;
    message->size = sizeof(value);
    return 1;
}

static int get_config(struct vhost_session *session, struct vhost_message *message)
{
    struct vhost_controller *controller = session->controller;
    uint8_t config[VHOST_CONFIG_BYTES] = {0};
    uint32_t offset = message->config.offset, size = message->config.size;

    /* An empty reply is the protocol's way to refuse. */
    if (!controller->ops->read_config || size > VHOST_CONFIG_BYTES ||
        message->size != MSG_BYTES_BEFORE(config.bytes) + size) {
        message->size = 0;
        return 1;
    }
    store_relaxed(&session->version_read, load_acquire(&controller->config_version));
    controller->ops->read_config(controller, config);
    for (uint64_t i = 0; i < size; i++)
        message->config.bytes[i] = offset + i < sizeof(config) ? config[offset + i] : 0;
    return 1;
}

/* So that one socket cannot use up the daemon's address space. */
static int check_room(const struct vhost_session *session, struct error *error)
{
    const struct vhost_session *other;
    uint64_t bytes = 0;

    TAILQ_FOREACH (other, &session->controller->sessions, link)
        bytes += other == session ? 0 : guest_memory_bytes(&other->memory);
    return bytes > GUEST_MEMORY_MAX_BYTES
               ? fail(error, -ENOSPC, "its other connections have over 16 TiB of memory mapped")
               : 0;
}

static int set_memory_table(struct vhost_session *session, const struct envelope *envelope,
                            struct error *error)
{
    struct guest_memory *memory = pages_alloc(sizeof(*memory));
    int rc = check_room(session, error);

    if (!memory)
        return fail(error, -ENOMEM, "no memory is left");
    for (unsigned i = 0; i < envelope->fd_count && rc == 0; i++)
        rc = guest_memory_add(memory, envelope->message.memory.regions[i], envelope->fds[i],
                              session->controller->name, error);
    if (rc == 0) {
        session_stop_queues(session);
        guest_memory_swap(&session->memory, memory);
        iommu_flush(&session->iommu); /* the front end's addresses may mean other memory now */
        session_start_queues(session);
    }
    guest_memory_clear(memory);
    pages_free(memory, sizeof(*memory));
    return rc;
}

static int change_memory_slot(struct vhost_session *session, const struct envelope *envelope,
                              struct error *error)
{
    struct message_region region = envelope->message.slot.region;
    int rc;

    session_stop_queues(session);
    if (envelope->message.type == MSG_ADD_MEM_REG) {
        rc = check_room(session, error)
                 ?: guest_memory_add(&session->memory, region, envelope->fds[0],
                                     session->controller->name, error);
    } else if ((rc = guest_memory_remove(&session->memory, region, error)) == 0) {
        iommu_flush(&session->iommu);
        session->memory_grace_end =
            reactor_read_clock(reactors[0]) + ticks_from_ns(MEMORY_GRACE_NS);
    }
    session_start_queues(session);
    return rc;
}

/* The reply must not leave while a queue marks the old log: QEMU then reads it for the last time.
 */
static int set_log(struct vhost_session *session, const struct envelope *envelope,
                   struct error *error)
{
    struct dirty_log log = {.bytes = envelope->message.log.size};

    log.bits = mapping_of_file(&log.mapping, envelope->fds[0], envelope->message.log.file_offset,
                               log.bytes, error);
    if (!log.bits)
        return error->code;
    session_set_log(session, log);
    return 1;
}

static int set_inflight(struct vhost_session *session, const struct envelope *envelope,
                        struct error *error)
{
    struct inflight_area area;
    int rc = inflight_map(&area, envelope, error);

    if (rc == 0)
        session_set_inflight(session, area);
    return rc;
}

static int set_eventfd(struct vhost_session *session, struct envelope *envelope)
{
    unsigned index = envelope->message.u64 & MSG_QUEUE_INDEX_MASK;
    int fd = envelope_take_fd(envelope);

    if (envelope->message.type == MSG_SET_VRING_KICK) {
        session_set_kick(session, index, fd);
        return 0;
    }
    if (fd >= 0)
        fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK); /* a reactor writes to it */
    session_set_call(session, index, fd);
    return 0;
}

static int dispatch(struct vhost_session *session, struct envelope *envelope, struct error *error)
{
    struct vhost_message *message = &envelope->message;

    switch (message->type) {
    case MSG_GET_FEATURES:
        return reply_with(message, session->controller->features);
    case MSG_GET_PROTOCOL_FEATURES:
        return reply_with(message, message_protocol_features(session->controller));
    case MSG_GET_QUEUE_NUM:
        return reply_with(message, transport_traits.queues_max);
    case MSG_GET_MAX_MEM_SLOTS:
        return reply_with(message, VHOST_REGIONS_MAX);
    case MSG_GET_STATUS:
        return reply_with(message, session->status);
    case MSG_GET_CONFIG:
        return get_config(session, message);
    case MSG_SET_STATUS:
        session->status = message->u64; /* 0 resets nothing: QEMU 7.2 sends it before each pause */
        return 0;
    case MSG_SET_FEATURES:
        session_set_features(session, message->u64);
        return 0;
    case MSG_SET_PROTOCOL_FEATURES:
        store_relaxed(&session->protocol_features, message->u64);
        return 0;
    case MSG_RESET_OWNER:
    case MSG_RESET_DEVICE:
        session_reset(session);
        return 0;
    case MSG_SET_MEM_TABLE:
        return set_memory_table(session, envelope, error);
    case MSG_ADD_MEM_REG:
    case MSG_REM_MEM_REG:
        return change_memory_slot(session, envelope, error);
    case MSG_IOTLB:
        return iommu_apply(session, message, error);
    case MSG_SET_LOG_BASE:
        return shares_log(session) ? set_log(session, envelope, error) : 0;
    case MSG_GET_INFLIGHT_FD:
        return inflight_create(envelope, session_is_packed(session), error) ?: 1;
    case MSG_SET_INFLIGHT_FD:
        return set_inflight(session, envelope, error);
    case MSG_SET_OWNER:
        return holder_claim(session, false, error);
    case MSG_SET_VRING_KICK:
        return holder_claim(session, true, error) ?: set_eventfd(session, envelope);
    case MSG_SET_VRING_CALL:
        return set_eventfd(session, envelope);
    case MSG_SET_VRING_NUM:
    case MSG_SET_VRING_ADDR:
    case MSG_SET_VRING_BASE:
    case MSG_GET_VRING_BASE:
    case MSG_SET_VRING_ENABLE:
        session_apply_to_queue(session, message);
        return message->type == MSG_GET_VRING_BASE;
    default:
        return 0;
    }
}

int message_apply(struct vhost_session *session, struct envelope *envelope, struct error *error)
{
    uint32_t type = envelope->message.type;

    log_detail(LOG_TOPIC_VHOST, "controller '%s' has vhost-user message %u, with %u descriptors",
               session->controller->name, type, envelope->fd_count);
    if (envelope->fd_count != fds_wanted(session, envelope))
        return fail(error, -EINVAL, "it has %u descriptors, and needs %u", envelope->fd_count,
                    fds_wanted(session, envelope));

    /* The holder may have gone since this front end connected. */
    if (type == MSG_SET_OWNER || type == MSG_SET_VRING_KICK)
        session_await_departures(session);

    pthread_mutex_lock(&session->controller->lock);
    bool was_running = session->running_count;
    int rc = dispatch(session, envelope, error);
    /* QEMU ignores a notice while the device is stopped, and does not ask after a reconnect. */
    if (!was_running && session->running_count)
        store_relaxed(&session->version_announced, 0);
    pthread_mutex_unlock(&session->controller->lock);

    if (type != MSG_SET_BACKEND_REQ_FD && type != MSG_GET_INFLIGHT_FD)
        envelope_close_fds(envelope);
    return rc;
}

void message_log_refusal(const struct vhost_session *session, uint32_t type, const char *reason)
{
    log_input("controller '%s' refuses vhost-user message %u: %s", session->controller->name, type,
              reason);
}

bool message_owes_config_notice(struct vhost_session *session)
{
    uint64_t version = load_acquire(&session->controller->config_version);

    return load_relaxed(&session->protocol_features) & PROTOCOL_CONFIG &&
           version != load_relaxed(&session->version_read) &&
           version != __atomic_exchange_n(&session->version_announced, version, __ATOMIC_RELAXED);
}
