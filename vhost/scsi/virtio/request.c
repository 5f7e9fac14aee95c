/* The request queues of virtio-scsi (5.6.6.1), in any layout of descriptors. On reactors. */
#include <string.h>

#include "base/iov.h"
#include "base/log.h"
#include "vhost/scsi/virtio/controller.h"

/* QEMU does not let a guest change the sizes of the CDB and the sense data. */
#define HEADER_BYTES sizeof(struct virtio_scsi_cmd_req)
#define ANSWER_BYTES sizeof(struct virtio_scsi_cmd_resp)
#define STATUS_BYTES offsetof(struct virtio_scsi_cmd_resp, sense)

struct scsi_request {
    struct vhost_request base;
    void *answer; /* NULL when it is not in one piece */
    struct scsi_command command;
    /* Then: the buffer where it ends, as that was before the data was cut from it. */
    struct iovec *last, last_saved;
};

bool vhost_scsi_can_answer(const struct vhost_request *request, size_t bytes)
{
    const struct iovec *iov = request->iov + request->out_count;

    for (unsigned i = 0; i < request->in_count && bytes && iov[i].iov_base; i++)
        bytes -= MIN(bytes, iov[i].iov_len);
    return !bytes;
}

uint8_t vhost_scsi_response(enum scsi_response response)
{
    static const uint8_t codes[] = {
        [SCSI_DELIVERED] = VIRTIO_SCSI_S_OK,
        [SCSI_OVERRUN] = VIRTIO_SCSI_S_OVERRUN,
        [SCSI_NO_TARGET] = VIRTIO_SCSI_S_BAD_TARGET,
        [SCSI_NO_LUN] = VIRTIO_SCSI_S_INCORRECT_LUN,
        [SCSI_FUNCTION_SUCCEEDED] = VIRTIO_SCSI_S_FUNCTION_SUCCEEDED,
    };

    return codes[response];
}

static __attribute__((noinline)) void answer_fully(struct scsi_request *request, uint8_t response)
{
    struct vhost_request *base = &request->base;
    const struct scsi_command *command = &request->command;
    struct scsi_result result = command->result;
    uint64_t data_bytes = (uint64_t)command->in_bytes + command->out_bytes;
    struct virtio_scsi_cmd_resp answer = {
        .sense_len = result.sense_bytes,
        .resid = MIN(data_bytes - result.transferred, UINT32_MAX),
        .status = result.status,
        .response = response,
    };

    memcpy(answer.sense, command->sense, result.sense_bytes);
    if (request->answer) {
        memcpy(request->answer, &answer, sizeof(answer));
    } else {
        *request->last = request->last_saved;
        iov_scatter(base->iov + base->out_count, base->in_count, 0, &answer, sizeof(answer));
    }
    vhost_request_end(base, ANSWER_BYTES + (command->in_bytes ? result.transferred : 0));
}

static __attribute__((noinline)) void answer_or_put_back(struct scsi_request *request)
{
    const struct scsi_result *result = &request->command.result;

    if (!result->cancelled || !vhost_request_put_back(&request->base))
        answer_fully(request, vhost_scsi_response(result->response));
}

static void command_done(struct scsi_command *command)
{
    struct scsi_request *request = container_of(command, struct scsi_request, command);
    const struct scsi_result *result = &command->result;

    /* By its data and not its opcode, since many commands besides WRITE can write. */
    if (likely(result->transferred && !result->response && !result->status))
        meter_count(request->base.queue->controller->meters, command->out_bytes,
                    result->transferred);
    if (unlikely(result->response || result->status || !request->answer ||
                 result->transferred != (command->in_bytes | command->out_bytes))) {
        answer_or_put_back(request);
        return;
    }
    /* Success is all zeros. The room for sense data is more cache lines, and is left alone. */
    memset(request->answer, 0, STATUS_BYTES);
    vhost_request_end(&request->base, ANSWER_BYTES + command->in_bytes);
}

static COLD void refuse(struct scsi_request *request, const char *reason)
{
    log_input("controller '%s' fails a request: %s", request->base.queue->setup.controller_name,
              reason);
    request->command.result = (struct scsi_result){0};
    answer_fully(request, VIRTIO_SCSI_S_FAILURE);
}

static COLD bool find_scattered_answer(struct scsi_request *request)
{
    struct vhost_request *base = &request->base;

    if (!vhost_scsi_can_answer(base, ANSWER_BYTES)) {
        vhost_request_abandon(base, "a request has no room for its response in guest memory");
        return false;
    }
    request->answer = NULL;
    request->last = base->iov + base->out_count;
    for (size_t left = ANSWER_BYTES; left > request->last->iov_len; request->last++)
        left -= request->last->iov_len;
    request->last_saved = *request->last;
    return true;
}

/* The part of a request's header that is used. */
struct header {
    uint8_t address[8];
    uint64_t tag;
    uint8_t attributes[3]; /* every task is treated as SIMPLE, as virtio allows */
    uint8_t cdb[SCSI_CDB_BYTES];
} __attribute__((packed));

/* `header` may be in guest memory: each field is read once. */
static ALWAYS_INLINE void start(struct scsi_request *request, const struct header *header)
{
    const struct vhost_queue *queue = request->base.queue;
    struct scsi_command *command = &request->command;
    uint64_t address = scsi_address_at(header->address);

    memcpy(command->cdb, header->cdb, sizeof(command->cdb));
    command->tag = header->tag;
    __asm__ volatile("" : "+r"(address) : : "memory"); /* from here on, only the copies */
    command->done = command_done;
    command->io.unthrottle = &queue->stopping;
    scsi_execute(&scsi_of(queue->controller)->port, addressed_target(address),
                 addressed_lun(address), command);
}

static void cut_and_start(struct scsi_request *request)
{
    struct vhost_request *base = &request->base;
    struct scsi_command *command = &request->command;
    bool reads = command->in_bytes;
    struct header header;

    iov_gather(&header, base->iov, base->out_count, 0, sizeof(header));
    command->iov = base->iov + (reads ? base->out_count : 0);
    command->iov_count = reads ? base->in_count : base->out_count;
    iov_drop_front(&command->iov, &command->iov_count, reads ? ANSWER_BYTES : HEADER_BYTES);
    if (unlikely(command->iov_count > REQUEST_DATA_SEGMENTS_MAX))
        refuse(request, "it has more than 4,096 segments");
    else
        start(request, &header);
}

static __attribute__((noinline)) void execute_any(struct vhost_request *base)
{
    struct scsi_request *request = container_of(base, struct scsi_request, base);
    const struct iovec *in = base->iov + base->out_count;

    if (likely(base->in_count && in->iov_base && in->iov_len >= ANSWER_BYTES))
        request->answer = in->iov_base;
    else if (!find_scattered_answer(request))
        return;

    uint64_t in_bytes = base->in_bytes - ANSWER_BYTES;
    uint64_t out_bytes = base->out_bytes - MIN(base->out_bytes, HEADER_BYTES);
    request->command.in_bytes = in_bytes;
    request->command.out_bytes = out_bytes;
    if (unlikely(base->faulty))
        refuse(request, "a buffer is outside guest memory, or there are too many");
    else if (unlikely(base->out_bytes < HEADER_BYTES))
        refuse(request, "its header is too short");
    else if (unlikely((in_bytes && out_bytes) || (in_bytes | out_bytes) > UINT32_MAX))
        refuse(request, "it has data in both directions, or 4 GiB of it");
    else
        cut_and_start(request);
}

/* Most have one buffer each for the header, the data and the answer, and need no cutting. */
static __attribute__((flatten)) void execute(struct vhost_request *base)
{
    struct scsi_request *request = container_of(base, struct scsi_request, base);
    struct scsi_command *command = &request->command;
    struct iovec *iov = base->inline_iov;

    if (unlikely(!base->is_simple) || unlikely(iov[0].iov_len != HEADER_BYTES)) {
        execute_any(base);
        return;
    }
    if (base->out_count == 1 && likely(iov[1].iov_len == ANSWER_BYTES)) {
        request->answer = iov[1].iov_base;
        command->iov = &iov[2];
        command->out_bytes = 0;
        command->in_bytes = iov[2].iov_len;
    } else if (base->out_count == 2 && likely(iov[2].iov_len == ANSWER_BYTES)) {
        request->answer = iov[2].iov_base;
        command->iov = &iov[1];
        command->out_bytes = iov[1].iov_len;
        command->in_bytes = 0;
    } else {
        execute_any(base);
        return;
    }
    command->iov_count = 1;
    start(request, iov[0].iov_base);
}

static void set_moving(struct vhost_controller *controller, bool moving)
{
    uint32_t *moves = &scsi_of(controller)->moves;

    if ((load_relaxed(moves) & 1) != moving)
        __atomic_fetch_add(moves, 1, __ATOMIC_RELEASE);
}

const struct queue_handler scsi_request_handler = {.request_bytes = sizeof(struct scsi_request),
                                                   .execute = execute,
                                                   .answer_comes_first = true,
                                                   .set_moving = set_moving};
