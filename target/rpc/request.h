/* JSON-RPC 2.0 requests and responses. Any thread that does not hold the control lock. */
#pragma once

#include "target/rpc/method.h"

/* Runs a request or a batch. Returns the response, or NULL when none is due. */
json_t *rpc_serve(const char *text, size_t bytes);
/* The response to text that cannot be read as a request. */
json_t *rpc_refusal(const struct error *error);
