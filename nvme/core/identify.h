/*
 * What a controller and its namespaces say about themselves, by any way of asking. These functions
 * block.
 */
#pragma once

#include "base/error.h"
#include "nvme/core/quirks.h"
#include "nvme/core/spec.h"

struct nvme_identifier {
    /* Fills a page. Returns 0, a status of the drive's, or a negative errno. */
    int (*identify)(void *context, enum nvme_identify_kind kind, uint32_t nsid, void *page);
    void *context;
    const char *name; /* for messages */
    unsigned quirks;  /* what they rule out is not reported */
};

struct nvme_identity {
    char serial[21], model[41], firmware[9]; /* printable ASCII */
    uint16_t id;
    uint32_t version, namespace_count, events, shutdown_us;
    uint32_t max_transfer_bytes; /* at most 1 GiB */
    uint32_t max_zeroes_bytes;   /* 0: there is no Write Zeroes */
    uint32_t max_discard_blocks; /* 0: there is no Dataset Management */
    bool volatile_cache, sgl, shadow_doorbells;
    bool has_siblings; /* other controllers may lead to the same namespaces */

    /* On a fabric. Each is 0 if it is not stated. */
    bool traffic_keeps_alive;
    uint16_t max_commands, quiesce_ms;
    uint32_t keep_alive_step_ms, capsule_data_bytes;
};

struct nvme_geometry {
    uint32_t nsid;
    uint8_t block_shift;
    bool read_only;
    bool zeroes_may_unmap;
    uint32_t physical_block_bytes;
    uint32_t boundary_blocks; /* 0, or a power of two that a command had better not cross */
    uint8_t uuid[16];         /* its NGUID, or else its UUID, or zeros */
    uint64_t eui64;
    char refusal[96]; /* why it cannot be served, or "" */
    uint64_t blocks;  /* 0: the namespace is not active. Last, as it alone can change */
};

int nvme_identify_controller(const struct nvme_identifier *source, struct nvme_identity *identity,
                             struct error *error);
int nvme_identify_namespace(const struct nvme_identifier *source,
                            const struct nvme_identity *identity, uint32_t nsid,
                            struct nvme_geometry *geometry, struct error *error);

/*
 * Returns whether `now` is still the namespace that `before` was, in the same format and no
 * smaller.
 */
bool nvme_geometry_continues(const struct nvme_geometry *before, const struct nvme_geometry *now);
