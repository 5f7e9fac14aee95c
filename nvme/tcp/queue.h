/*
 * A queue pair on one TCP connection. One thread at a time may use it: an I/O queue belongs to a
 * reactor. Nothing here locks, waits or allocates, but for creating and freeing.
 *
 * Data goes between the socket and the submitter's buffers only inside these calls. So once a
 * command has been recalled its buffers are free, whatever the controller still does with it.
 *
 * The controller is not trusted. Anything that breaks the protocol sets `failure`, after which the
 * queue is silent until it has been recalled and started again.
 */
#pragma once

#include "nvme/core/request.h"
#include "nvme/tcp/pdu.h"

#define NVME_TCP_DEPTH_MAX 128
#define NVME_TCP_TRANSFER_BYTES_MAX (256 * KIB)
#define NVME_TCP_INPUT_BYTES (128 * KIB)

/* A connection, and what was agreed on it. */
struct nvme_tcp_link {
    int fd;
    uint8_t digests;        /* as in enum pdu_flag */
    uint8_t alignment;      /* of data in a PDU that we send, in bytes */
    uint16_t depth;         /* commands in flight */
    uint32_t pdu_bytes;     /* the most data in an H2CData */
    uint32_t capsule_bytes; /* the most data in a command's capsule */
};

struct nvme_tcp_outcome {
    /*
     * As in nvme/core/status.h. A command that was recalled has -ECANCELED, or -ETIMEDOUT if it was
     * overdue.
     */
    int status;
    bool in_doubt; /* it was recalled, it changes data, and the controller may yet carry it out */
    uint64_t result;
};

/* This is called as a command ends, and may submit others. */
typedef void nvme_tcp_done_fn(void *context, struct nvme_tcp_outcome outcome);

/* A command in flight. It has one PDU to send at most. */
struct nvme_tcp_slot {
    void *context;              /* NULL while it is idle */
    struct nvme_tcp_slot *next; /* among the idle, or those with a PDU to send */
    const struct iovec *iov;
    uint32_t iov_count, bytes;
    uint32_t moved;   /* bytes that have been received, or put into PDUs */
    uint32_t granted; /* bytes that the controller is ready for */
    uint32_t age_ms;
    uint16_t id; /* its index, and above that a count that tells its uses apart */
    uint16_t tag;
    uint16_t status; /* for when it has been `answered`, or its data was damaged */
    bool to_controller, changes_data;
    bool queued, announced; /* it has a PDU to send; the controller may know of it */
    bool answered;          /* with an error, while a PDU was half sent */

    uint8_t header_bytes; /* with the digest and the padding */
    uint32_t data_bytes, digest;
    union {
        struct pdu_common common;
        struct pdu_command capsule;
        struct pdu_transfer transfer;
        uint8_t bytes[PDU_ALIGNMENT_MAX + sizeof(struct pdu_command)];
    } header;
    struct iovec own; /* stands for the range, or for the copy */
    struct nvme_range range;
};

struct nvme_tcp_queue {
    nvme_tcp_done_fn *done; /* set by the user */
    struct nvme_tcp_link link;
    uint32_t in_flight;  /* other threads may load it */
    uint32_t limit;      /* the link's depth, or 0 while no command is taken */
    int refusal;         /* what a submission gets at the limit */
    const char *failure; /* a string literal. Other threads may load it */
    uint64_t successes;
    struct nvme_tcp_slot *idle;

    struct nvme_tcp_slot *first_queued, *last_queued;
    uint32_t sent; /* of the first one's PDU */
    /* With data digests, a buffer for each slot: a guest may change its own under the checksum. */
    char *copies;

    /* The C2HData that is coming in, if `filling` is set. */
    struct nvme_tcp_slot *filling;
    uint32_t data_left, digest;
    bool ends_command;
    bool expects_bulk; /* the last was so large that the next had better go past `input` */
    uint32_t input_bytes;

    struct nvme_tcp_slot slots[NVME_TCP_DEPTH_MAX];
    char input[NVME_TCP_INPUT_BYTES];
};

/* A new queue has no link, and refuses with -EAGAIN. It returns NULL when memory is short. */
struct nvme_tcp_queue *nvme_tcp_queue_new(bool data_digests, nvme_tcp_done_fn *done);
void nvme_tcp_queue_free(struct nvme_tcp_queue *queue);
/* Gives an empty queue a connection. Its descriptor does not block, and stays the caller's. */
void nvme_tcp_queue_start(struct nvme_tcp_queue *queue, const struct nvme_tcp_link *link);

/*
 * These queue a command for nvme_tcp_queue_send(), or return `refusal`. `context` is not NULL. The
 * buffers, of NVME_TCP_TRANSFER_BYTES_MAX at most, and their list must last until `done`.
 */
int nvme_tcp_queue_submit(struct nvme_tcp_queue *queue, const struct nvme_request *request,
                          uint32_t bytes, void *context);
int nvme_tcp_queue_submit_raw(struct nvme_tcp_queue *queue, struct nvme_command command,
                              const struct iovec *buffer, void *context);

/* Each does a bounded share of what the socket allows, and returns whether that was anything. */
bool nvme_tcp_queue_send(struct nvme_tcp_queue *queue);
bool nvme_tcp_queue_receive(struct nvme_tcp_queue *queue);

/* Ages the commands, which spares the I/O path the clock. One that is overdue fails the queue. */
void nvme_tcp_queue_age(struct nvme_tcp_queue *queue, uint32_t elapsed_ms, uint32_t timeout_ms);
/* Marks the queue as failed, keeps the first cause, and returns false. */
bool nvme_tcp_queue_fail(struct nvme_tcp_queue *queue, const char *cause);
/* Ends every command of a queue that has failed. */
void nvme_tcp_queue_recall(struct nvme_tcp_queue *queue);

/* For the queue's own files. */
void nvme_tcp_slot_end(struct nvme_tcp_queue *queue, struct nvme_tcp_slot *slot,
                       struct nvme_tcp_outcome outcome);
/* Queue the capsule, whose command has been set, or the next H2CData of what is granted. */
void nvme_tcp_slot_queue_capsule(struct nvme_tcp_queue *queue, struct nvme_tcp_slot *slot);
void nvme_tcp_slot_queue_data(struct nvme_tcp_queue *queue, struct nvme_tcp_slot *slot);
/* Appends a part of the slot's data to `list`, as far as `end`. Returns the new end of the list. */
struct iovec *nvme_tcp_slot_slice(const struct nvme_tcp_slot *slot, size_t skip, size_t bytes,
                                  struct iovec *list, struct iovec *end);
/* Takes the errno of a failed call on the socket. Unless a retry can help, it fails the queue. */
void nvme_tcp_queue_note_errno(struct nvme_tcp_queue *queue, const struct iovec *list,
                               const struct iovec *end);
