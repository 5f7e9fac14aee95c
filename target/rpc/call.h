/* A call from outside: its claims, its record in the state and in the log, and its deadline. */
#pragma once

#include <sys/socket.h>

#include "target/rpc/method.h"

/*
 * Makes a client's call, with the control lock and outside a task. A change is saved before this
 * returns.
 */
json_t *call_for_client(const char *method, json_t *params, struct ucred caller,
                        struct error *error);
/*
 * Makes a call of the configuration file. The records follow, but are not saved yet. It runs in a
 * task.
 */
json_t *call_for_config(const char *method, json_t *params, struct error *error);
