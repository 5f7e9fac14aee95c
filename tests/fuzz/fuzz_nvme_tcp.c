/* An NVMe/TCP target's bytes, against a queue with commands in flight on a real socket. */
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "nvme/tcp/discovery.h"
#include "tests/fuzz/support/fuzz.h"

#define PIECES_MAX 128
#define UNTOUCHED 0xa5

/* Each piece is an allocation of its own, so the sanitizer sees any overrun, and any late use. */
struct command {
    uint8_t opcode;
    unsigned count;
    struct iovec pieces[PIECES_MAX];
};

static unsigned outstanding;

static void done(void *context, struct nvme_tcp_outcome outcome)
{
    struct command *command = context;

    CHECK(outstanding-- > 0);
    CHECK(!outcome.in_doubt || (outcome.status < 0 && command->opcode != NVME_READ));
    for (const struct iovec *piece = command->pieces; command->count--; piece++) {
        const void *untouched = memchr(piece->iov_base, UNTOUCHED, piece->iov_len);

        /* No target can send that value, so a read that succeeds must have filled every byte. */
        if (command->opcode == NVME_READ)
            CHECK(outcome.status || !untouched);
        else
            CHECK(untouched == piece->iov_base &&
                  !memcmp(untouched, (char *)piece->iov_base + 1, piece->iov_len - 1));
        free(piece->iov_base);
    }
    free(command);
}

static void submit(struct nvme_tcp_queue *queue, struct input *input)
{
    static const uint8_t opcodes[] = {NVME_READ, NVME_WRITE, NVME_FLUSH, NVME_MANAGE_DATASET};
    struct command *command = must_alloc(sizeof(*command));

    command->opcode = opcodes[take_number(input, 1) % ARRAY_SIZE(opcodes)];

    uint32_t bytes = (take_number(input, 2) % 128 + 1) * 512;
    command->count = take_number(input, 1) % PIECES_MAX + 1;
    for (unsigned i = 0, left = bytes; i < command->count; i++) {
        size_t length = left / (command->count - i);

        command->pieces[i] = (struct iovec){memset(malloc(length), UNTOUCHED, length), length};
        left -= length;
    }
    outstanding++;

    struct nvme_request request = {command->opcode, 1, .blocks = bytes / 512,
                                   .iov = command->pieces, .iov_count = command->count};
    int rc = nvme_tcp_queue_submit(queue, &request, bytes, command);
    if (rc < 0)
        done(command, (struct nvme_tcp_outcome){rc});
}

/* Without `from`, zeros: an input is too short for the data of a large PDU. */
static void bring(struct nvme_tcp_queue *queue, int fd, struct input *from, size_t bytes)
{
    static uint8_t data[UINT16_MAX + 1];

    bytes = from ? MIN(bytes, from->left) : bytes + 1;
    take_bytes(from ?: &(struct input){data, 0}, data, bytes);
    for (uint8_t *at = data; (at = memchr(at, UNTOUCHED, data + bytes - at));)
        *at = 0;
    CHECK(write(fd, data, bytes) >= 0 || errno == EAGAIN);
    while (nvme_tcp_queue_receive(queue))
        continue;
}

static void take_offer(struct input *input)
{
    union nvme_discovery_entry entry;
    struct nvme_tcp_offer offer;

    take_bytes(input, &entry, sizeof(entry));
    if (nvme_tcp_take_offer(&entry, &(struct nvme_tcp_path){.host = "127.0.0.1"}, &offer))
        CHECK(*offer.nqn && strlen(offer.nqn) < NVME_NQN_BYTES && *offer.path.host);
}

static void run(struct nvme_tcp_queue *queue, int fd, struct input *input)
{
    static char sink[UINT16_MAX];

    while (input->left) {
        switch (take_number(input, 1) % 7) {
        case 0:
            submit(queue, input);
            break;
        case 1:
            nvme_tcp_queue_send(queue);
            break;
        case 2:
            bring(queue, fd, input, take_number(input, 2));
            break;
        case 3:
            while (read(fd, sink, sizeof(sink)) > 0)
                continue;
            break;
        case 4:
            bring(queue, fd, NULL, take_number(input, 2));
            break;
        case 5:
            take_offer(input);
            break;
        default:
            nvme_tcp_queue_fail(queue, "it is reconnected");
            nvme_tcp_queue_recall(queue);
            nvme_tcp_queue_start(queue, &(struct nvme_tcp_link[]){queue->link}[0]);
        }
        CHECK(queue->in_flight == outstanding && outstanding <= queue->link.depth);
    }
}

void fuzz_one(struct input *input)
{
    struct nvme_tcp_link link = {.depth = 8};
    struct pdu_greeting greeting = {0};
    int ends[2];

    take_bytes(input, &greeting, offsetof(struct pdu_greeting, reserved));
    if (nvme_tcp_take_greeting(&greeting, take_number(input, 1) % 4, &link))
        return;
    link.capsule_bytes = take_number(input, 1) * 512;
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    /* So that PDUs are sent in parts. */
    CHECK(setsockopt(ends[0], SOL_SOCKET, SO_SNDBUF, &(int){16384}, sizeof(int)) == 0);
    link.fd = ends[0];

    struct nvme_tcp_queue *queue = nvme_tcp_queue_new(link.digests & PDU_DATA_DIGEST, done);
    nvme_tcp_queue_start(queue, &link);
    run(queue, ends[1], input);
    nvme_tcp_queue_fail(queue, "the input has ended");
    nvme_tcp_queue_recall(queue);
    CHECK(!outstanding);
    nvme_tcp_queue_free(queue);
    close(ends[0]);
    close(ends[1]);
}
