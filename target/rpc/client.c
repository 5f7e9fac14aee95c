/* Requests have no terminator and arrive in any pieces, so their ends are found by nesting. */
#include "target/rpc/client.h"

#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "target/rpc/budget.h"
#include "target/rpc/monitor.h"
#include "target/rpc/request.h"
#include "target/rpc/scanner.h"

#define READ_BYTES (64 * KIB)
#define LINGER_MS 1000

/* What the parser may need for each value: an empty object takes the most. */
#define VALUE_BYTES 256
#define VALUES_MAX 250000

struct client {
    struct rpc_peer peer;
    struct scanner scanner;
    char *text; /* the request so far */
    size_t bytes, capacity, values, held;
};

static __thread struct successor {
    void (*take)(int fd, uint64_t id);
    uint64_t id;
} successor;

void rpc_client_hand_over(void (*take)(int fd, uint64_t id), uint64_t id)
{
    successor = (struct successor){take, id};
}

/* For the text, the strings that are parsed from it, and its values. */
static int hold_memory(struct client *client, size_t capacity, struct error *error)
{
    return rpc_budget_hold(&client->held, 3 * capacity + client->values * VALUE_BYTES, error);
}

static void drop_request(struct client *client)
{
    free(client->text);
    rpc_budget_hold(&client->held, 0, NULL);
    *client = (struct client){.peer = client->peer};
}

static int append(struct client *client, char byte, struct error *error)
{
    if (client->bytes == JSON_TEXT_BYTES_MAX)
        return fail(error, RPC_INVALID_REQUEST, "the request is larger than the limit of 16 MiB");
    if (serving_monitor && client->bytes == MONITOR_REQUEST_BYTES_MAX)
        return fail(error, RPC_INVALID_REQUEST,
                    "the request is larger than the read-only socket's limit of 16 KiB");
    if (client->bytes == client->capacity) {
        size_t capacity = MAX(2 * client->capacity, 4 * KIB);

        if (hold_memory(client, capacity, error) < 0)
            return error->code;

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
    if (scanner_step(&client->scanner, byte) && (byte == ',' || byte == '{' || byte == '[')) {
        if (++client->values > VALUES_MAX)
            return fail(error, RPC_INVALID_REQUEST,
                        "the request has more than the limit of %d values", VALUES_MAX);
        if ((rc = hold_memory(client, client->capacity, error)) < 0)
            return rc;
    }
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
        bool open = rpc_serve(&client->peer, client->text, client->bytes);
        drop_request(client);
        if (open && successor.take)
            successor.take(fcntl(client->peer.fd, F_DUPFD_CLOEXEC, 0), successor.id);
        if (!open || successor.take)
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
    struct client client = {.peer = {fd, {.uid = -1}}};
    socklen_t size = sizeof(client.peer.credentials);
    char input[READ_BYTES];
    struct error error;
    ssize_t bytes;
    int rc = 0;

    successor = (struct successor){0};
    getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &client.peer.credentials, &size);
    while (rc == 0 && (bytes = TEMP_FAILURE_RETRY(read(fd, input, sizeof(input)))) > 0)
        rc = take_input(&client, input, bytes, &error);
    if (rc == 0 && client.bytes)
        rc = fail(&error, RPC_PARSE_ERROR, "the input ends in the middle of a request");
    drop_request(&client);
    if (rc < 0 && rc != -EPIPE && rpc_refuse(&client.peer, &error))
        linger(fd, input);
}
