/* A call from outside: its claims, its record in the state and in the log, and its deadline. */
#pragma once

#include <sys/socket.h>

#include "target/rpc/method.h"

/* With the control lock, outside a task. A change is saved before this returns. */
json_t *call_for_client(const char *method, json_t *params, struct ucred caller,
                        struct error *error);
/* In a task. Makes a call of the configuration file. The records follow, but are not saved yet. */
json_t *call_for_config(const char *method, json_t *params, struct error *error);
