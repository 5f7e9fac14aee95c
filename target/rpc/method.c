#include "target/rpc/method.h"

#include <stdio.h>
#include <string.h>

#include "base/log.h"

struct rpc_method *rpc_methods;

void rpc_register(struct rpc_method *method)
{
    struct rpc_method **link = &rpc_methods;

    while (*link && strcmp((*link)->name, method->name) < 0)
        link = &(*link)->next;
    ASSERT(!*link || strcmp((*link)->name, method->name) != 0);
    method->next = *link;
    *link = method;
}

const struct rpc_method *rpc_find(const char *name)
{
    const struct rpc_method *method = rpc_methods;

    while (method && strcmp(method->name, name) != 0)
        method = method->next;
    return method;
}

json_t *rpc_call(const char *name, json_t *params, struct error *error)
{
    const struct rpc_method *method = rpc_find(name);

    if (!method) {
        error_format(error, RPC_METHOD_NOT_FOUND,
                     "there is no method '%.100s'; rpc_get_methods lists them", name);
        return NULL;
    }
    if (json_is_null(params) || (json_is_array(params) && json_array_size(params) == 0))
        params = NULL;
    if (params && !json_is_object(params)) {
        error_format(error, -EINVAL, "params must be an object");
        return NULL;
    }
    if (!method->handler) {
        log_limited(LOG_LEVEL_INFO, "%s has no effect in Ringway", name);
        return json_true();
    }
    error_format(error, -ENOMEM, "the result could not be built");
    return method->handler(params, error);
}

int rpc_error_code(const struct error *error)
{
    return error->code == -EINVAL ? RPC_INVALID_PARAMS : error->code;
}

/* Scripts match the start, which is SPDK's whole message. */
const char *rpc_error_text(const struct error *error, char *text, size_t size)
{
    int code = rpc_error_code(error);
    const char *start = code == RPC_PARSE_ERROR        ? "Parse error"
                        : code == RPC_INVALID_REQUEST  ? "Invalid request"
                        : code == RPC_METHOD_NOT_FOUND ? "Method not found"
                        : code == RPC_INVALID_PARAMS   ? "Invalid parameters"
                                                       : strerror(-code);

    snprintf(text, size, "%s: %s", start, error->text);
    return text;
}
