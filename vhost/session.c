#include "vhost/session.h"

#include <string.h>

#include "base/log.h"
#include "vhost/cut_off.h"
#include "vhost/placement.h"
#include "vhost/roster.h"

static bool is_packed(const struct vhost_session *session)
{
    return session->features & BIT(VIRTIO_F_RING_PACKED);
}

static void *find_record(const struct vhost_session *session, unsigned index)
{
    const struct inflight_area *area = &session->inflight;

    if (!area->records)
        return NULL;
    size_t stride = area->bytes / area->queue_count;
    if (index < area->queue_count && stride % sizeof(uint64_t) == 0 &&
        stride >= ring_record_bytes(is_packed(session), session->queues[index].size))
        return area->records + index * stride;
    log_input("controller '%s', queue %u: the front end's in-flight area is too small for this "
              "ring, so its requests will not be recovered after a crash",
              session->controller->name, index);
    return NULL;
}

static bool is_enabled(const struct vhost_session *session, const struct session_queue *queue)
{
    return queue->enabled || !(session->features & FEATURE_PROTOCOL);
}

/* QEMU sets up all the queues that the guest uses, and then enables them one by one. */
static bool awaits_enabling(const struct vhost_session *session)
{
    for (unsigned i = 0; i < VHOST_QUEUES_MAX; i++)
        if (session->queues[i].started && !is_enabled(session, &session->queues[i]))
            return true;
    return false;
}

static void start_queue(struct vhost_session *session, unsigned index)
{
    struct vhost_controller *controller = session->controller;
    struct session_queue *queue = &session->queues[index];
    bool enabled = is_enabled(session, queue);
    bool logging = session->features & FEATURE_LOG_ALL;
    struct error error;

    if (queue->running || !queue->started || !enabled || !queue->has_addresses || queue->broken ||
        !session->memory.count || (logging && !session->log.bits) || controller->closing)
        return;

    const struct queue_handler *handler = controller->ops->handler(controller, index);
    if (handler->starts_last && awaits_enabling(session))
        return;

    struct queue_setup setup = {
        .ring = {.memory = &session->memory,
                 .features = session->features,
                 .size = queue->size,
                 .descriptors = queue->descriptors,
                 .driver_area = queue->driver_area,
                 .device_area = queue->device_area,
                 .position = queue->position,
                 .record = find_record(session, index),
                 .reseed = queue->reseed},
        .handler = handler,
        .controller = controller,
        .controller_name = controller->name,
        .index = index,
        .record_mapping = session->inflight.mapping,
        .log = logging ? &session->log : NULL,
        .coalescing = &controller->coalescing,
        .hold = controller->hold,
        .kick_fd = queue->kick_fd,
        .call_fd = queue->call_fd,
    };
    queue->reactor = queue->reactor ?: placement_choose(vhost_controller_reactors(controller));
    queue->running = vhost_queue_start(&setup, queue->reactor, &error);
    if (!queue->running) {
        /* The guest chooses a ring's size and place, so this costs the queue, not the session. */
        log_input("controller '%s', queue %u cannot start: %s", controller->name, index,
                  error.text);
        return;
    }
    queue->has_run = true;
    queue->reseed = false;
    counter_add(&session->running_count, 1);
}

static void finish_stop(struct vhost_session *session, struct session_queue *queue)
{
    bdev_remote_leave(requests_of(queue->running));

    struct queue_remains remains = vhost_queue_finish_stop(queue->running);
    vhost_controller_hold(session->controller, remains.hold);
    queue->position = remains.position;
    queue->broken = remains.broken;
    queue->earlier_requests += remains.requests;
    queue->running = NULL;
    counter_add(&session->running_count, -1);
}

/* Returns true if a cut-off has stopped the queues outside the range too. */
static bool stop_range(struct vhost_session *session, unsigned first, unsigned count)
{
    struct session_queue *queues = session->queues;
    bool cut = false;

    for (unsigned i = first; i < first + count; i++)
        if (queues[i].running)
            vhost_queue_begin_stop(queues[i].running);
    for (unsigned i = first; i < first + count && !cut; i++)
        if (queues[i].running && !(cut = cut_off_if_stuck(session, queues[i].running)))
            finish_stop(session, &queues[i]);
    for (unsigned i = 0; i < VHOST_QUEUES_MAX && cut; i++)
        if (queues[i].running)
            finish_stop(session, &queues[i]);
    return cut;
}

bool session_move_queue(struct vhost_session *session, unsigned index, struct reactor *reactor,
                        bool hurry, uint64_t timeout_ns)
{
    struct session_queue *queue = &session->queues[index];

    if (queue->reactor == reactor)
        return true;
    if (placement_queue_count(reactor) == ROSTER_QUEUES_MAX ||
        !vhost_queue_try_stop(queue->running, hurry, timeout_ns))
        return false;
    finish_stop(session, queue);
    queue->reactor = reactor;
    start_queue(session, index);
    return true;
}

void session_stop_queues(struct vhost_session *session)
{
    stop_range(session, 0, VHOST_QUEUES_MAX);
}

/* SCSI's control queue is 0. It comes last, so that an abort finds the request queues running. */
void session_start_queues(struct vhost_session *session)
{
    for (unsigned i = VHOST_QUEUES_MAX; i-- > 0;)
        start_queue(session, i);
}

static void reset_queues(struct vhost_session *session)
{
    session_stop_queues(session);
    for (unsigned i = 0; i < VHOST_QUEUES_MAX; i++) {
        struct session_queue *queue = &session->queues[i];

        /* QEMU hands over call descriptors once, when it connects. */
        close_fd(&queue->kick_fd);
        *queue = (struct session_queue){.kick_fd = -1,
                                        .call_fd = queue->call_fd,
                                        .has_run = queue->has_run,
                                        .reseed = queue->has_run};
    }
}

bool session_open(struct vhost_session *session, struct vhost_controller *controller, int id)
{
    if (controller->closing)
        return false;
    if (controller->session_count == CONTROLLER_SESSIONS_MAX) {
        log_input("controller '%s' refuses a connection: it has its limit of %d", controller->name,
                  CONTROLLER_SESSIONS_MAX);
        return false;
    }
    *session = (struct vhost_session){.controller = controller, .id = id};
    for (unsigned i = 0; i < VHOST_QUEUES_MAX; i++)
        session->queues[i].kick_fd = session->queues[i].call_fd = -1;
    TAILQ_INSERT_TAIL(&controller->sessions, session, link);
    counter_add(&controller->session_count, 1);
    return true;
}

void session_release(struct vhost_session *session)
{
    reset_queues(session);
    for (unsigned i = 0; i < VHOST_QUEUES_MAX; i++)
        close_fd(&session->queues[i].call_fd);
    mapping_free(session->inflight.mapping);
    mapping_free(session->log.mapping);
    guest_memory_clear(&session->memory);
}

void session_close(struct vhost_session *session)
{
    TAILQ_REMOVE(&session->controller->sessions, session, link);
    counter_add(&session->controller->session_count, -1);
}

void session_set_memory(struct vhost_session *session, const struct guest_memory *memory)
{
    struct guest_memory old = session->memory;

    session_stop_queues(session);
    session->memory = *memory;
    session_start_queues(session);
    guest_memory_clear(&old);
}

void session_set_inflight(struct vhost_session *session, struct inflight_area area)
{
    session_stop_queues(session);
    mapping_free(session->inflight.mapping);
    session->inflight = area;
    session_start_queues(session);
}

void session_set_log(struct vhost_session *session, struct dirty_log log)
{
    session_stop_queues(session);
    mapping_free(session->log.mapping);
    session->log = log;
    session_start_queues(session);
}

void session_set_kick(struct vhost_session *session, unsigned index, int fd)
{
    struct session_queue *queue = &session->queues[index];
    bool cut = stop_range(session, index, 1);

    close_fd(&queue->kick_fd);
    queue->kick_fd = fd;
    queue->started = true;
    if (cut)
        session_start_queues(session);
    else
        start_queue(session, index);
}

void session_set_call(struct vhost_session *session, unsigned index, int fd)
{
    struct session_queue *queue = &session->queues[index];

    if (queue->running)
        vhost_queue_set_call_fd(queue->running, fd);
    close_fd(&queue->call_fd);
    queue->call_fd = fd;
}

static void set_features(struct vhost_session *session, uint64_t features)
{
    uint64_t changed = session->features ^ features;

    if (!changed)
        return;
    session_stop_queues(session);
    session->features = features;
    for (unsigned i = 0; i < VHOST_QUEUES_MAX && (changed & BIT(VIRTIO_F_RING_PACKED)); i++)
        session->queues[i].reseed = session->queues[i].has_run;
    session_start_queues(session);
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
    controller->ops->read_config(controller, config);
    for (uint64_t i = 0; i < size; i++)
        message->config.bytes[i] = offset + i < sizeof(config) ? config[offset + i] : 0;
    return 1;
}

static uint32_t base_of(const struct vhost_session *session, const struct session_queue *queue)
{
    return queue->position.available |
           (is_packed(session) ? (uint32_t)queue->position.used << 16 : 0);
}

static int apply_to_queue(struct vhost_session *session, struct vhost_message *message)
{
    unsigned index = message->state.index;
    struct session_queue *queue = &session->queues[index];
    uint32_t value = message->state.value;

    if (message->type == MSG_SET_VRING_ENABLE && queue->enabled == !!value)
        return 0;

    bool cut = stop_range(session, index, 1);
    switch (message->type) {
    case MSG_SET_VRING_ENABLE:
        queue->enabled = value;
        break;
    case MSG_SET_VRING_NUM:
        queue->reseed |= queue->has_run && queue->size != value;
        queue->size = value;
        break;
    case MSG_SET_VRING_ADDR:
        queue->descriptors = message->addresses.descriptors;
        queue->driver_area = message->addresses.driver_area;
        queue->device_area = message->addresses.device_area;
        queue->has_addresses = true;
        break;
    case MSG_SET_VRING_BASE:
        /* Not every front end sets a packed ring's upper half, so only our own is believed. */
        if (value != base_of(session, queue))
            queue->position = (struct ring_position){value, value};
        queue->reseed = queue->has_run;
        queue->broken = false;
        break;
    case MSG_GET_VRING_BASE:
        close_fd(&queue->kick_fd);
        queue->started = queue->broken = false;
        message->state.value = base_of(session, queue);
        message->size = sizeof(message->state);
        break;
    }
    if (cut)
        session_start_queues(session);
    else
        start_queue(session, index);
    if (message->type == MSG_SET_VRING_ENABLE && value && index > 0 &&
        session->controller->ops->handler(session->controller, 0)->starts_last)
        start_queue(session, 0);
    return message->type == MSG_GET_VRING_BASE;
}

int session_apply(struct vhost_session *session, struct vhost_message *message, struct error *error)
{
    switch (message->type) {
    case MSG_SET_FEATURES:
        set_features(session, message->u64);
        return 0;
    case MSG_SET_PROTOCOL_FEATURES:
        session->protocol_features = message->u64;
        return 0;
    case MSG_RESET_OWNER:
        reset_queues(session);
        return 0;
    case MSG_GET_CONFIG:
        return get_config(session, message);
    case MSG_SET_CONFIG:
        /* A guest can cause this, and a refusal that cannot be sent would end the session. */
        if (message->flags & MSG_FLAG_NEED_REPLY)
            return fail(error, -EPERM, "the configuration space is read-only");
        return 0;
    case MSG_SET_VRING_NUM:
        if (message->state.value == 0 || message->state.value > RING_SIZE_MAX)
            return fail(error, -EINVAL, "a ring's size must be from 1 to %d, not %u", RING_SIZE_MAX,
                        message->state.value);
        return apply_to_queue(session, message);
    case MSG_SET_VRING_ADDR:
    case MSG_SET_VRING_BASE:
    case MSG_GET_VRING_BASE:
    case MSG_SET_VRING_ENABLE:
        return apply_to_queue(session, message);
    default:
        return 0;
    }
}
