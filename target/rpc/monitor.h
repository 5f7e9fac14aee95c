/*
 * The rules of the read-only socket. Its clients are not trusted: they may change nothing, learn no
 * secret, and take nothing that the clients of the main socket need.
 */
#pragma once

#include "target/rpc/method.h"

#define MONITOR_CLIENTS_MAX 32
#define MONITOR_REQUEST_BYTES_MAX (16 * KIB)

/* Whether this thread serves a client of the read-only socket. */
extern __thread bool serving_monitor;

/*
 * Around a call, outside the control lock. Such clients take turns, and after each call all of them
 * rest for as long as it took. So they have the control lock for half of the time at most.
 */
void monitor_begin_turn(void);
void monitor_end_turn(void);
/* Makes the call if it is allowed. It runs with the control lock. */
json_t *monitor_call(const char *method, json_t *params, struct error *error);
