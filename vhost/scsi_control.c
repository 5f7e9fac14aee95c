/* The control queue of virtio-scsi (5.6.6.2). On reactors. */
#include "base/iov.h"
#include "vhost/scsi_controller.h"

struct control_request {
    struct vhost_request base;
    struct scsi_command command;
};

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
    answer_byte(&container_of(command, struct control_request, command)->base,
                vhost_scsi_response(command->result.response));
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
    request->command.io.hurry = &queue->stopping;
    scsi_manage(&scsi_of(queue->controller)->port, addressed_target(header->lun),
                addressed_lun(header->lun), functions[header->subtype], &request->command);
}

/* Asynchronous notifications are about removable media, so a disk has none. */
static void answer_notifications(struct vhost_request *base,
                                 const struct virtio_scsi_ctrl_an_req *header, size_t bytes)
{
    const struct scsi_target *target =
        scsi_find_target(&scsi_of(base->queue->controller)->port, addressed_target(header->lun));
    struct virtio_scsi_ctrl_an_resp none = {.response = VIRTIO_SCSI_S_OK};

    if (bytes < sizeof(*header))
        none.response = VIRTIO_SCSI_S_FAILURE;
    else if (!scsi_find_lun(target, addressed_lun(header->lun)))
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

const struct queue_handler scsi_control_handler = {.request_bytes = sizeof(struct control_request),
                                                   .execute = execute};
