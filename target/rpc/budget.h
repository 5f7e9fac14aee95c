/*
 * The memory that all clients of one RPC socket together may hold in requests and responses. On the
 * thread that serves the client.
 */
#pragma once

#include "base/error.h"

#define RPC_BUDGET_BYTES (192 * MIB)
/* Each request and each response may have this much besides, so small calls always get through. */
#define RPC_ALLOWANCE_BYTES (128 * KIB)

/* Changes what `*held`, which starts as 0, stands for to `bytes`. To lower it never fails. */
int rpc_budget_hold(size_t *held, size_t bytes, struct error *error);
