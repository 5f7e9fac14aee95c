#include "target/rpc/request.h"

#include <stdlib.h>
#include <string.h>

#include "base/control.h"
#include "target/rpc/budget.h"
#include "target/rpc/call.h"
#include "target/rpc/monitor.h"
#include "target/rpc/reasons.h"

#define BATCH_MAX 10000
#define GATHERED_BYTES_MAX (64 * KIB)

/* Responses that are yet to be sent. */
struct output {
    int fd;
    char *text;
    size_t bytes, capacity, held;
    bool closed;
};

static int append(const char *text, size_t bytes, void *argument)
{
    struct output *output = argument;
    struct error error;

    if (!bytes)
        return 0;
    if (output->bytes + bytes > output->capacity) {
        size_t capacity = output->bytes + bytes + MAX(output->capacity / 4, 4 * KIB);
        char *larger = rpc_budget_hold(&output->held, capacity, &error) < 0
                           ? NULL
                           : realloc(output->text, capacity);

        if (!larger)
            return -1;
        output->text = larger;
        output->capacity = capacity;
    }
    memcpy(output->text + output->bytes, text, bytes);
    output->bytes += bytes;
    return 0;
}

static void flush(struct output *output)
{
    for (size_t done = 0; done < output->bytes && !output->closed;) {
        ssize_t sent = TEMP_FAILURE_RETRY(
            send(output->fd, output->text + done, output->bytes - done, MSG_NOSIGNAL));

        output->closed = sent < 0;
        done += sent;
    }
    free(output->text);
    rpc_budget_hold(&output->held, 0, NULL);
    *output = (struct output){.fd = output->fd, .closed = output->closed};
}

static void put_text(struct output *output, const char *text)
{
    if (append(text, strlen(text), output) == 0)
        return;
    flush(output);
    output->closed |= append(text, strlen(text), output) < 0;
}

/* Takes over `response`. */
static bool put_json(struct output *output, json_t *response)
{
    size_t before = output->bytes;
    bool fits = json_dump_callback(response, append, output, JSON_COMPACT | JSON_ENSURE_ASCII) == 0;

    if (!fits)
        output->bytes = before;
    json_decref(response);
    return fits;
}

/* The one that the error names, or else the one that the call was about. */
static json_t *object_of(const struct error *error, json_t *params)
{
    static const char *const keys[][2] = {
        {"ctrlr", "controller"}, {"lvs_name", "store"}, {"base_bdev", "bdev"},
        {"bdev_name", "bdev"},   {"lvol_name", "bdev"}, {"name", NULL},
    };

    if (error->kind)
        return json_pack("{ss so}", "kind", error->kind, "name", text_to_json(error->object));
    for (size_t i = 0; i < ARRAY_SIZE(keys); i++) {
        json_t *name = json_object_get(params, keys[i][0]);

        if (json_is_string(name) && json_string_length(name) < NAME_BYTES)
            return json_pack("{ss? sO}", "kind", keys[i][1], "name", name);
    }
    return json_null();
}

static void put_error(struct output *output, json_t *id, json_t *params, const struct error *error)
{
    char text[sizeof(error->text) + 64];
    json_t *data = describe_reason(error);

    json_object_set_new(data, "object", object_of(error, params));
    output->closed |= !put_json(
        output, json_pack("{ss sO? s{si so so}}", "jsonrpc", "2.0", "id", id, "error", "code",
                          rpc_error_code(error), "message",
                          text_to_json(rpc_error_text(error, text, sizeof(text))), "data", data));
}

static bool end_output(struct output *output, const char *last)
{
    put_text(output, last);
    flush(output);
    return !output->closed;
}

bool rpc_refuse(const struct rpc_peer *peer, const struct error *error)
{
    struct output output = {peer->fd};

    put_error(&output, NULL, NULL, error);
    return end_output(&output, "\n");
}

static bool is_valid_id(json_t *id)
{
    return json_is_string(id) || json_is_number(id) || json_is_null(id);
}

static int check_request(json_t *request, struct error *error)
{
    json_t *version = json_object_get(request, "jsonrpc"), *id = json_object_get(request, "id");
    const char *key;
    json_t *value;

    if (!json_is_object(request))
        return fail(error, RPC_INVALID_REQUEST, "a request must be an object");
    json_object_foreach (request, key, value)
        if (strcmp(key, "jsonrpc") != 0 && strcmp(key, "id") != 0 && strcmp(key, "method") != 0 &&
            strcmp(key, "params") != 0)
            return fail(error, RPC_INVALID_REQUEST, "a request has no member '%.100s'", key);
    /* SPDK lets the version be left out. */
    if (version && (!json_is_string(version) || strcmp(json_string_value(version), "2.0") != 0))
        return fail(error, RPC_INVALID_REQUEST, "'jsonrpc' must be \"2.0\"");
    if (id && !is_valid_id(id))
        return fail(error, RPC_INVALID_REQUEST, "'id' must be a string or a number");
    if (!json_is_string(json_object_get(request, "method")))
        return fail(error, RPC_INVALID_REQUEST, "'method' must be a string");
    return 0;
}

/* `before` goes ahead of its response. Returns whether it has one. */
static bool serve_one(const struct rpc_peer *peer, json_t *request, const char *before,
                      struct output *output)
{
    json_t *id = json_object_get(request, "id"), *params = json_object_get(request, "params");
    struct error error;

    if (check_request(request, &error) < 0) {
        put_text(output, before);
        put_error(output, is_valid_id(id) ? id : NULL, NULL, &error);
        return true;
    }
    if (id) /* or else it is a notification */
        put_text(output, before);

    if (serving_monitor)
        monitor_begin_turn();
    /* A result takes many times the memory of its text, so there is only one at a time. */
    control_lock();
    json_t *result = call_for_client(json_string_value(json_object_get(request, "method")), params,
                                     peer->credentials, &error);
    if (id && result &&
        !put_json(output, json_pack("{ss sO sO}", "jsonrpc", "2.0", "id", id, "result", result))) {
        error_format(
            &error, -ENOBUFS,
            "the response does not fit: requests and unread responses have %llu MiB in all",
            RPC_BUDGET_BYTES / MIB);
        put_error(output, id, params, &error);
    } else if (id && !result) {
        put_error(output, id, params, &error);
    }
    json_decref(result);
    control_unlock();
    if (serving_monitor)
        monitor_end_turn();
    return id;
}

static bool serve_batch(const struct rpc_peer *peer, json_t *batch)
{
    struct output output = {peer->fd};
    bool answered = false;
    struct error error;
    json_t *request;
    size_t index;

    if (json_array_size(batch) == 0 || json_array_size(batch) > BATCH_MAX) {
        error_format(&error, RPC_INVALID_REQUEST, "a batch has from 1 to %d requests", BATCH_MAX);
        return rpc_refuse(peer, &error);
    }
    json_array_foreach (batch, index, request) {
        answered |= serve_one(peer, request, answered ? "," : "[", &output);
        if (output.bytes > GATHERED_BYTES_MAX)
            flush(&output);
        if (output.closed)
            break;
    }
    return !answered || end_output(&output, "]\n");
}

bool rpc_serve(const struct rpc_peer *peer, const char *text, size_t bytes)
{
    json_error_t fault;
    json_t *request = json_loadb(text, bytes, JSON_REJECT_DUPLICATES, &fault);
    struct output output = {peer->fd};
    struct error error;

    if (!request) {
        error_format(&error, RPC_PARSE_ERROR, "line %d, column %d: %s", fault.line, fault.column,
                     fault.text);
        return rpc_refuse(peer, &error);
    }

    bool open = json_is_array(request)
                    ? serve_batch(peer, request)
                    : !serve_one(peer, request, "", &output) || end_output(&output, "\n");
    json_decref(request);
    return open;
}
