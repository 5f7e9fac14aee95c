#include "target/rpc/request.h"

#include <string.h>

#include "base/control.h"
#include "target/state/state.h"

#define BATCH_MAX 10000

static json_t *error_response(json_t *id, const struct error *error)
{
    char text[sizeof(error->text) + 64];
    json_t *message = json_string(rpc_error_text(error, text, sizeof(text)));

    /* A name or a path may have been cut in the middle of a character. */
    if (!message) {
        for (char *c = text; *c; c++)
            if (*c & 0x80)
                *c = '?';
        message = json_string(text);
    }
    return json_pack("{ss sO? s{si so}}", "jsonrpc", "2.0", "id", id, "error", "code",
                     rpc_error_code(error), "message", message);
}

json_t *rpc_refusal(const struct error *error)
{
    return error_response(NULL, error);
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

static json_t *serve_one(json_t *request)
{
    json_t *id = json_object_get(request, "id");
    struct error error;

    if (check_request(request, &error) < 0)
        return error_response(is_valid_id(id) ? id : NULL, &error);

    control_lock();
    json_t *result = state_call(json_string_value(json_object_get(request, "method")),
                                json_object_get(request, "params"), &error);
    control_unlock();
    if (!id) { /* a notification */
        json_decref(result);
        return NULL;
    }
    if (!result)
        return error_response(id, &error);
    return json_pack("{ss sO so}", "jsonrpc", "2.0", "id", id, "result", result);
}

static json_t *serve_batch(json_t *batch)
{
    struct error error;
    json_t *request;
    size_t index;

    if (json_array_size(batch) == 0 || json_array_size(batch) > BATCH_MAX) {
        error_format(&error, RPC_INVALID_REQUEST, "a batch has from 1 to %d requests", BATCH_MAX);
        return rpc_refusal(&error);
    }
    json_t *responses = json_array();
    json_array_foreach (batch, index, request) {
        json_t *response = serve_one(request);

        if (response)
            json_array_append_new(responses, response);
    }
    if (json_array_size(responses))
        return responses;
    json_decref(responses);
    return NULL;
}

json_t *rpc_serve(const char *text, size_t bytes)
{
    json_error_t fault;
    json_t *request = json_loadb(text, bytes, JSON_REJECT_DUPLICATES, &fault);
    struct error error;

    if (!request) {
        error_format(&error, RPC_PARSE_ERROR, "line %d, column %d: %s", fault.line, fault.column,
                     fault.text);
        return rpc_refusal(&error);
    }
    json_t *response = json_is_array(request) ? serve_batch(request) : serve_one(request);
    json_decref(request);
    return response;
}
