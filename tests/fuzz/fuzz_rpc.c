/* A client's bytes, through the framer, the dispatcher and the methods. */
#include <sys/socket.h>
#include <unistd.h>

#include "target/rpc/client.h"
#include "target/rpc/method.h"
#include "tests/fuzz/support/json.h"
#include "tests/fuzz/support/methods.h"

FUZZ_AS_JSON

static void check_response(json_t *response)
{
    json_t *error = json_object_get(response, "error");

    CHECK(json_object_size(response) == 3 && json_object_get(response, "id") &&
          json_object_get(response, "jsonrpc"));
    CHECK(json_object_get(response, "result") ||
          (json_integer_value(json_object_get(error, "code")) < 0 &&
           json_string_length(json_object_get(error, "message")) > 0));
}

static void check_line(const char *text, size_t bytes)
{
    json_t *value = json_loadb(text, bytes, JSON_REJECT_DUPLICATES, NULL), *response;
    size_t index;

    CHECK(value && text[bytes - 1] == '\n');
    if (json_array_size(value) == 0)
        check_response(value);
    json_array_foreach (value, index, response)
        check_response(response);
    json_decref(value);
}

/* Packets keep the pieces apart. When the socket is full, the server takes the client for gone. */
void fuzz_one(struct input *input)
{
    static char line[MIB];
    size_t piece = MIN(input->left / (1 + input->left % 5) + 1, 32 * KIB);
    int ends[2];

    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends) == 0);
    for (size_t sent = 0; sent < input->left; sent += piece)
        if (write(ends[0], input->data + sent, MIN(piece, input->left - sent)) < 0)
            break;
    shutdown(ends[0], SHUT_WR);
    rpc_client_serve(ends[1]);
    for (ssize_t bytes; (bytes = read(ends[0], line, sizeof(line))) > 0;)
        check_line(line, bytes);
    close(ends[0]);
    close(ends[1]);
    methods_finish();
}
