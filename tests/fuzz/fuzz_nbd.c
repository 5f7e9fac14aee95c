/*
 * An NBD client's bytes, through the handshake and the requests. No request may leave the export's
 * part of the drive, or change it if the export is read-only. Every reply must be well framed.
 */
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "target/nbd/connection.h"
#include "target/nbd/export.h"
#include "tests/fuzz/support/drive.h"
#include "tests/fuzz/support/fuzz.h"

#define GREETING_BYTES 18

enum {
    WRITABLE = 1,
    LARGE_BLOCKS = 2,
};

static void skip(struct input *output, size_t bytes)
{
    bytes = MIN(bytes, output->left);
    output->data += bytes;
    output->left -= bytes;
}

/* True if the handshake has ended with NBD_OPT_GO. The last reply may have been cut off. */
static bool check_option_replies(struct input *output)
{
    struct nbd_option_reply reply;

    skip(output, GREETING_BYTES);
    while (output->left >= sizeof(reply)) {
        take_bytes(output, &reply, sizeof(reply));
        /* The answer to NBD_OPT_EXPORT_NAME has no frame, and begins with the size. */
        if (be64toh(reply.magic) == DRIVE_BYTES / 3)
            return false;
        CHECK(be64toh(reply.magic) == NBD_MAGIC_OPTION_REPLY);
        skip(output, be32toh(reply.length));
        if (be32toh(reply.option) == NBD_OPT_GO && be32toh(reply.type) == NBD_REP_ACK)
            return true;
    }
    return false;
}

static void check_structured_replies(struct input *output)
{
    struct nbd_chunk_header chunk;

    while (output->left >= sizeof(chunk)) {
        struct input rest = *output;

        take_bytes(&rest, &chunk, sizeof(chunk));
        if (be32toh(chunk.magic) == NBD_MAGIC_SIMPLE_REPLY) {
            skip(output, sizeof(struct nbd_simple_reply));
        } else {
            CHECK(be32toh(chunk.magic) == NBD_MAGIC_CHUNK);
            skip(output, sizeof(chunk) + be32toh(chunk.length));
        }
    }
}

/* When the socket is full, the server takes the client for gone. */
void fuzz_one(struct input *input)
{
    static uint8_t answers[MIB];
    unsigned choices = take_number(input, 1);
    const struct nbd_export_options options = {
        .bdev = drive_create_part(choices & LARGE_BLOCKS ? 4096 : 512, (struct bdev_limits){0}),
        .user = "the fuzzer",
        .writable = choices & WRITABLE};
    struct nbd_connection *connection = must_alloc(sizeof(*connection));
    struct error error;
    int ends[2];

    drive.forbids_changes = !options.writable;
    CHECK(nbd_export_create(&options, &connection->export, &error) == 0);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    CHECK(write(ends[0], input->data, MIN(input->left, 64 * KIB)) >= 0);
    shutdown(ends[0], SHUT_WR);
    connection->fd = ends[1];
    nbd_connection_serve(connection);

    ssize_t bytes = read(ends[0], answers, sizeof(answers));
    struct input output = {answers, MAX(bytes, 0)};
    CHECK(bytes >= GREETING_BYTES);
    if (check_option_replies(&output) && connection->structured)
        check_structured_replies(&output);
    close(ends[0]);
    close(ends[1]);
    free(connection);
}
