/* The control queue of virtio-scsi (5.6.6.2). On reactors. */
#include "base/clock.h"
#include "base/iov.h"
#include "vhost/ring/poller.h"
#include "vhost/scsi/virtio/controller.h"

#define RETRY_NS NS_PER_MS

struct control_request {
    struct vhost_request base;
    struct scsi_command command;

    /* A function, while it waits for the request queues. */
    enum scsi_function function;
    unsigned target, lun;
    uint64_t ticket;
    uint32_t moves; /* the controller's, as this round began */
    bool caught_up; /* on every reactor of this round so far */
    struct message message;
    struct control_request *next;
};

/* Functions that wait for their next round. They share a timer, since timers are limited. */
static __thread struct {
    struct control_request *first;
    struct timer timer;
} resting;

static void answer(struct vhost_request *base, const void *data, size_t bytes)
{
    if (vhost_scsi_can_answer(base, bytes))
        vhost_request_end(base,
                          iov_scatter(base->iov + base->out_count, base->in_count, 0, data, bytes));
    else
        vhost_request_abandon(base, "a control request has no room for its response");
}

static void answer_byte(struct vhost_request *base, uint8_t response)
{
    answer(base, &response, 1);
}

static void function_done(struct scsi_command *command)
{
    struct vhost_request *base = &container_of(command, struct control_request, command)->base;

    /* Not "complete": the commands that it has waited for may be put back, and run later. */
    answer_byte(base, base->queue->cut_off ? VIRTIO_SCSI_S_FAILURE
                                           : vhost_scsi_response(command->result.response));
}

static void begin_round(struct control_request *request);

static void retry(struct timer *timer)
{
    for (struct control_request *request; (request = resting.first);) {
        resting.first = request->next;
        begin_round(request);
    }
}

static void end_round(struct message *message)
{
    struct control_request *request = container_of(message, struct control_request, message);
    struct vhost_queue *queue = request->base.queue;
    struct vhost_scsi *scsi = scsi_of(queue->controller);
    bool saw_all = !(request->moves & 1) && request->moves == load_acquire(&scsi->moves);

    if (queue->stopping) {
        /* Not "complete": what is left in the rings runs if they are started again. */
        answer_byte(&request->base, VIRTIO_SCSI_S_FAILURE);
    } else if (request->caught_up && saw_all) {
        scsi_manage(&scsi->port, request->target, request->lun, request->function,
                    &request->command);
    } else {
        request->next = resting.first;
        resting.first = request;
        resting.timer.fire = retry;
        if (!timer_is_set(&resting.timer))
            timer_set(&resting.timer, reactor_self->now + ticks_from_ns(RETRY_NS));
    }
}

/* On each reactor in turn. The control queue cannot go while it has this request. */
static void visit(struct message *message)
{
    struct control_request *request = container_of(message, struct control_request, message);
    const struct vhost_queue *queue = request->base.queue;
    unsigned next = reactor_self->index + 1;

    request->caught_up &=
        poller_has_caught_up(queue->controller, &scsi_request_handler, request->ticket);
    message->run = next < reactor_count ? visit : end_round;
    reactor_send(next < reactor_count ? reactors[next] : queue->reactor, message);
}

/*
 * A function concerns every command that was made available before it, but a barrier sees only
 * those that have been executed. So it goes round the reactors until they all have.
 */
static void begin_round(struct control_request *request)
{
    request->moves = load_acquire(&scsi_of(request->base.queue->controller)->moves);
    request->caught_up = true;
    request->message.run = visit;
    reactor_send(reactors[0], &request->message);
}

static void manage(struct control_request *request, const struct virtio_scsi_ctrl_tmf_req *header)
{
    static const enum scsi_function functions[] = {
        [VIRTIO_SCSI_T_TMF_ABORT_TASK] = SCSI_ABORT_TASK,
        [VIRTIO_SCSI_T_TMF_ABORT_TASK_SET] = SCSI_ABORT_TASK_SET,
        [VIRTIO_SCSI_T_TMF_CLEAR_TASK_SET] = SCSI_CLEAR_TASK_SET,
        [VIRTIO_SCSI_T_TMF_I_T_NEXUS_RESET] = SCSI_RESET_NEXUS,
        [VIRTIO_SCSI_T_TMF_LOGICAL_UNIT_RESET] = SCSI_RESET_LUN,
        [VIRTIO_SCSI_T_TMF_QUERY_TASK] = SCSI_QUERY_TASK,
        [VIRTIO_SCSI_T_TMF_QUERY_TASK_SET] = SCSI_QUERY_TASK_SET,
    };
    struct vhost_queue *queue = request->base.queue;

    if (header->subtype >= ARRAY_SIZE(functions) ||
        header->subtype == VIRTIO_SCSI_T_TMF_CLEAR_ACA ||
        !vhost_scsi_can_answer(&request->base, 1)) {
        answer_byte(&request->base, VIRTIO_SCSI_S_FUNCTION_REJECTED);
        return;
    }
    request->command.tag = header->tag;
    request->command.done = function_done;
    request->command.io.unthrottle = &queue->stopping;
    request->function = functions[header->subtype];
    request->target = addressed_target(scsi_address_at(header->lun));
    request->lun = addressed_lun(scsi_address_at(header->lun));
    request->ticket = __atomic_add_fetch(&scsi_of(queue->controller)->tickets, 1, __ATOMIC_ACQ_REL);
    begin_round(request);
}

/* Asynchronous notifications are about removable media, so a disk has none. */
static void answer_notifications(struct vhost_request *base,
                                 const struct virtio_scsi_ctrl_an_req *header, size_t bytes)
{
    const struct scsi_target *target = scsi_find_target(
        &scsi_of(base->queue->controller)->port, addressed_target(scsi_address_at(header->lun)));
    struct virtio_scsi_ctrl_an_resp none = {.response = VIRTIO_SCSI_S_OK};

    if (bytes < sizeof(*header))
        none.response = VIRTIO_SCSI_S_FAILURE;
    else if (!scsi_find_lun(target, addressed_lun(scsi_address_at(header->lun))))
        none.response = target ? VIRTIO_SCSI_S_INCORRECT_LUN : VIRTIO_SCSI_S_BAD_TARGET;
    answer(base, &none, sizeof(none));
}

static void execute(struct vhost_request *base)
{
    union {
        uint32_t type;
        struct virtio_scsi_ctrl_tmf_req function;
        struct virtio_scsi_ctrl_an_req notifications;
    } header = {.function = {0}};

    /* The place of the response depends on the type, which must therefore be known. */
    if (base->faulty) {
        vhost_request_abandon(base, "a control request is outside guest memory");
        return;
    }
    size_t bytes = iov_gather(&header, base->iov, base->out_count, 0, sizeof(header));
    compiler_barrier();

    if (header.type == VIRTIO_SCSI_T_AN_QUERY || header.type == VIRTIO_SCSI_T_AN_SUBSCRIBE)
        answer_notifications(base, &header.notifications, bytes);
    else if (header.type == VIRTIO_SCSI_T_TMF && bytes == sizeof(header.function))
        manage(container_of(base, struct control_request, base), &header.function);
    else
        answer_byte(base, VIRTIO_SCSI_S_FAILURE);
}

const struct queue_handler scsi_control_handler = {
    .request_bytes = sizeof(struct control_request), .execute = execute, .starts_last = true};
