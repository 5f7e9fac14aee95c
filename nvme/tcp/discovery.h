/* Asks a discovery controller which subsystems there are. Off the reactors; it blocks. */
#pragma once

#include "nvme/tcp/association.h"

#define NVME_TCP_OFFERS_MAX 1024

/* One path to one subsystem. */
struct nvme_tcp_offer {
    char nqn[NVME_NQN_BYTES];
    struct nvme_tcp_path path;
    bool needs_tls;
};

/*
 * Returns how many NVM subsystems' paths over TCP there are, in an array that is to be freed, or a
 * negative errno. Referrals are not followed. The terms' subsystem is not used.
 */
int nvme_tcp_discover(const struct nvme_tcp_path *path, const struct nvme_tcp_terms *terms,
                      struct nvme_tcp_waiter waiter, struct nvme_tcp_offer **offers,
                      struct error *error);
/*
 * Fills in an offer from a log entry that the path `asked` led to. It returns false for an entry of
 * another kind, or a malformed one.
 */
bool nvme_tcp_take_offer(const union nvme_discovery_entry *entry, const struct nvme_tcp_path *asked,
                         struct nvme_tcp_offer *offer);
