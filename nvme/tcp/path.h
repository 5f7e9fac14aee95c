/* Where a subsystem is, and who asks for it. Reactors must not call these functions. */
#pragma once

#include <netinet/in.h>

#include "base/error.h"
#include "nvme/tcp/pdu.h"

#define NVME_TCP_PATHS_MAX 8
#define NVME_TCP_HOST_BYTES 64 /* an IPv6 address with its zone */
#define NVME_TCP_KEEP_ALIVE_MS_DEFAULT 5000

union nvme_tcp_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

struct nvme_tcp_path {
    union nvme_tcp_address target, source; /* the latter is AF_UNSPEC if any will do */
    /* The same as text, in one spelling for each address. */
    char host[NVME_TCP_HOST_BYTES], port[6], source_host[NVME_TCP_HOST_BYTES];
    char title[NVME_TCP_HOST_BYTES + 8]; /* "192.0.2.1:4420" */
};

/* What the host says of itself, and asks for. */
struct nvme_tcp_terms {
    char subsystem_nqn[NVME_NQN_BYTES], host_nqn[NVME_NQN_BYTES];
    bool header_digest, data_digest;
    uint32_t keep_alive_ms; /* also how long any step of connecting may take */
};

/* Takes numeric addresses only, so it never waits. `family` and `source` may be NULL or "". */
int nvme_tcp_path_parse(const char *family, const char *host, const char *port, const char *source,
                        struct nvme_tcp_path *path, struct error *error);
bool nvme_tcp_path_equals(const struct nvme_tcp_path *a, const struct nvme_tcp_path *b);
/* Returns "IPv4" or "IPv6". */
const char *nvme_tcp_path_family(const struct nvme_tcp_path *path);

/* Checks an NQN, and copies it. `what` names the parameter. */
int nvme_nqn_parse(const char *what, const char *text, char nqn[NVME_NQN_BYTES],
                   struct error *error);
/* Gives the NQN that nvme-cli uses on this host, or else one that follows from base/host_id.h. */
void nvme_default_host_nqn(char nqn[NVME_NQN_BYTES]);
/* Gives the host identifier that goes with an NQN. */
void nvme_host_identifier(const char *nqn, uint8_t identifier[16]);
