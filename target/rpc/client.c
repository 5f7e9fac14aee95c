/* Requests have no terminator and arrive in any pieces, so their ends are found by nesting. */
#include "target/rpc/client.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "target/rpc/request.h"
#include "target/rpc/scanner.h"

#define READ_BYTES (64 * KIB)
#define LINGER_MS 1000

struct client {
    int fd;
    struct scanner scanner;
    char *text; /* the request so far */
    size_t bytes, capacity;
};

static bool send_all(int fd, const char *text, size_t bytes)
{
    while (bytes) {
        ssize_t sent = TEMP_FAILURE_RETRY(send(fd, text, bytes, MSG_NOSIGNAL));

        if (sent < 0)
            return false;
        text += sent;
        bytes -= sent;
    }
    return true;
}

static bool respond(int fd, json_t *response)
{
    if (!response)
        return true;

    char *text = json_dumps(response, JSON_COMPACT | JSON_ENSURE_ASCII);
    json_decref(response);
    if (!text)
        return false;
    size_t bytes = strlen(text);
    text[bytes++] = '\n';
    bool sent = send_all(fd, text, bytes);
    free(text);
    return sent;
}

static int append(struct client *client, char byte, struct error *error)
{
    if (client->bytes == JSON_TEXT_BYTES_MAX)
        return fail(error, RPC_INVALID_REQUEST, "the request is larger than the limit of 16 MiB");
    if (client->bytes == client->capacity) {
        size_t capacity = MAX(2 * client->capacity, 4 * KIB);
        char *text = realloc(client->text, capacity);

        if (!text)
            return fail(error, -ENOMEM, "no memory is left for the request");
        client->text = text;
        client->capacity = capacity;
    }
    client->text[client->bytes++] = byte;
    return 0;
}

/* Returns 1 when the byte ends a request, 0, or an error after which the stream is lost. */
static int take_byte(struct client *client, char byte, struct error *error)
{
    if (client->bytes == 0 && (byte == ' ' || byte == '\t' || byte == '\r' || byte == '\n'))
        return 0;
    if (client->bytes == 0 && byte != '{' && byte != '[')
        return fail(error, RPC_PARSE_ERROR, "a request is JSON, and starts with '{' or '['");
    if (client->scanner.in_string && (unsigned char)byte < ' ')
        return fail(error, RPC_PARSE_ERROR, "a string has a control character, or is not closed");

    int rc = append(client, byte, error);
    if (rc < 0)
        return rc;
    scanner_step(&client->scanner, byte);
    if (client->scanner.depth > JSON_DEPTH_MAX)
        return fail(error, RPC_INVALID_REQUEST, "the request is nested too deep: the limit is %d",
                    JSON_DEPTH_MAX);
    return client->scanner.depth == 0;
}

/* Returns -EPIPE, with no error to report, when the client takes no more responses. */
static int take_input(struct client *client, const char *input, size_t bytes, struct error *error)
{
    for (size_t i = 0; i < bytes; i++) {
        int rc = take_byte(client, input[i], error);

        if (rc < 0)
            return rc;
        if (rc == 0)
            continue;
        json_t *response = rpc_serve(client->text, client->bytes);
        free(client->text);
        *client = (struct client){.fd = client->fd};
        if (!respond(client->fd, response))
            return -EPIPE;
    }
    return 0;
}

/* A client that is still sending would get a broken pipe in place of our answer. */
static void linger(int fd, char *buffer)
{
    uint64_t deadline = clock_ns() + 5ULL * LINGER_MS * NS_PER_MS;

    shutdown(fd, SHUT_WR);
    while (clock_ns() < deadline && poll(&(struct pollfd){fd, POLLIN}, 1, LINGER_MS) == 1 &&
           read(fd, buffer, READ_BYTES) > 0)
        ;
}

void rpc_client_serve(int fd)
{
    struct client client = {.fd = fd};
    char input[READ_BYTES];
    struct error error;
    ssize_t bytes;
    int rc = 0;

    while (rc == 0 && (bytes = TEMP_FAILURE_RETRY(read(fd, input, sizeof(input)))) > 0)
        rc = take_input(&client, input, bytes, &error);
    if (rc == 0 && client.bytes)
        rc = fail(&error, RPC_PARSE_ERROR, "the input ends in the middle of a request");
    free(client.text);
    if (rc < 0 && rc != -EPIPE && respond(fd, rpc_refusal(&error)))
        linger(fd, input);
}
