/* The RPC sockets. Each client has a thread, so that a slow one holds up no other. */
#pragma once

#include "base/socket.h"

/* The main thread calls these in this order. Clients that come before the start wait for it. */
int rpc_server_listen(const char *path, gid_t group, struct error *error);
/* Adds the read-only socket (target/rpc/monitor.h), unless `path` is NULL. */
int rpc_server_listen_monitor(const char *path, gid_t group, struct error *error);
int rpc_server_start(struct error *error);
/* These two are fine after a failed step too. The first lets the calls under way end. */
void rpc_server_stop_clients(void);
void rpc_server_close(void);
