/* One connection to the RPC socket, on a thread of its own. */
#pragma once

/* Answers requests until the client leaves, or sends what cannot be followed. */
void rpc_client_serve(int fd);
