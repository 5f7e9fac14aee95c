/*
 * A simulated NVMe controller behind a simulated IOMMU. It is strict: whatever the specification
 * forbids a host to do, and any access to an address that is not mapped, counts as a violation.
 * It uses the specification's numbers, not the driver's names, so that each checks the other.
 *
 * Any thread may touch a simulator's fields while it holds sim_lock().
 */
#pragma once

#include <pthread.h>

#include "nvme/pcie/device.h"

#define SIM_QUEUES 9 /* with the admin queue */
#define SIM_NAMESPACES 4
#define SIM_HELD_MAX 4096

#define SIM_SETTINGS(X)                                                                            \
    X(entries, 1024) /* of a queue, at most */                                                     \
    X(io_queues, 8)                                                                                \
    X(stride, 0) /* CAP.DSTRD */                                                                   \
    X(mdts, 5)                                                                                     \
    X(version, 0x10400)                                                                            \
    X(sgl, 1)                                                                                      \
    X(cache, 1)                                                                                    \
    X(oncs, 0xc) /* Dataset Management and Write Zeroes */                                         \
    X(shadows, 0)                                                                                  \
    X(serial, 0)                                                                                   \
    X(lose, 0) /* the next so many I/O commands are held, and never complete */                    \
    X(fail, 0) /* the next so many end with `status` */                                            \
    X(status, 0)                                                                                   \
    X(misname, 0) /* the next so many complete under another id */                                 \
    X(abort_works, 1)                                                                              \
    X(deaf_admin, 0) /* admin commands get no answer until a reset */                              \
    X(fatal, 0)      /* until a reset */                                                           \
    X(never_ready, 0)                                                                              \
    X(never_stops, 0)    /* CC.EN is ignored, and held commands stay alive */                      \
    X(function_reset, 0) /* a reset of the PCI function works, and ends `never_stops` */           \
    X(keeps_bus, 0)      /* bus mastering cannot be turned off */                                  \
    X(absent, 0)                                                                                   \
    X(recalled, 0)                                                                                 \
    X(critical_warning, 0)                                                                         \
    X(moves_data, 1)                                                                               \
    X(vendor_id, 0x1234)                                                                           \
    X(device_id, 1)                                                                                \
    X(cmic, 0)                                                                                     \
    X(power_cycles, 1)                                                                             \
    X(unsafe_shutdowns, 0)                                                                         \
    X(binding, 1)      /* as in struct nvme_slot; 0: it is not on the bus */                       \
    X(zeroes_fault, 0) /* 1: Write Zeroes does nothing. Any other: the status that it ends with */ \
    X(sgl_fault, 0)    /* the segments of an SGL are all taken to start where the first does */    \
    X(forgetful, 0)    /* a reset of the PCI function wipes the first namespace */                 \
    X(rest_after_disable_ms, 0) /* during which no register may be touched */                      \
    X(rest_after_reset_ms, 0)   /* likewise, for a reset of the PCI function */                    \
    X(hates_descriptors, 0)     /* that page of Identify must not be asked for */

#define SIM_COUNTERS(X)                                                                            \
    X(commands)                                                                                    \
    X(flushes)                                                                                     \
    X(fua_writes)                                                                                  \
    X(deallocations)                                                                               \
    X(zeroings)                                                                                    \
    X(unmapping_zeroings)                                                                          \
    X(sgl_commands)                                                                                \
    X(prp_lists) X(doorbell_writes) X(enables) X(shutdowns) X(held_count) X(is_open) X(opens)

struct sim_queue {
    uint64_t address;
    uint32_t entries; /* 0: it does not exist */
    uint32_t head, tail, phase;
    uint16_t cq;
};

struct sim_namespace {
    uint64_t blocks; /* 0: not active */
    uint32_t block_shift, metadata_bytes, protection, zoned, guid;
    char *data;
};

/* A command, as sixteen dwords. */
struct sim_command {
    uint32_t dword[16];
    uint16_t queue;
};

struct sim {
    struct nvme_device device;
#define SIM_FIELD(name, ...) uint64_t name;
    SIM_SETTINGS(SIM_FIELD)
    SIM_COUNTERS(SIM_FIELD)
    struct sim_namespace namespaces[SIM_NAMESPACES];

    uint32_t registers[16];
    bool ready, bus_master;
    struct sim_queue sqs[SIM_QUEUES], cqs[SIM_QUEUES];
    uint64_t shadow_address, event_address;
    struct sim_command held[SIM_HELD_MAX];
    int event_request;   /* the id of the waiting command, or -1 */
    uint32_t event_mask; /* as set by the host */
    uint32_t events[2];  /* results to report: health, namespaces */
    bool event_unread[2];

    uint64_t rested_ns;
    pthread_t thread;
    bool stopping;
};

/* One lock serves all simulators and the IOMMU. */
void sim_lock(void);
void sim_unlock(void);

/* Without the lock. A new one has no namespace. From sim_open() on it runs in its own thread. */
struct sim *sim_new(const char *address);
void sim_free(struct sim *sim);
struct nvme_device *sim_open(struct sim *sim);

/* With the lock. */
void sim_set_namespace(struct sim *sim, uint32_t nsid, struct sim_namespace shape);
void sim_warn(struct sim *sim);
/* Looks at the doorbells, and serves up to `batch` commands of each queue. */
unsigned sim_step(struct sim *sim, unsigned batch);

/* The IOMMU, which all simulators share. */
extern struct sim_iommu {
    uint64_t limit_bytes; /* as the locked-memory limit */
    uint64_t pinned_bytes, mappings;
    uint64_t stalls, stalled; /* whether a mapping of shared memory is to wait, and how many do */
    uint64_t violations;
    char first_violation[200];
} sim_iommu;

/* For tests/nvme/sim/ only. */
void sim_violation(const char *format, ...) PRINTF(1);
void sim_iommu_join(void);
void sim_iommu_leave(void);
/* NULL, and a violation, unless the device may reach all of the range. */
void *sim_memory(const struct sim *sim, uint64_t address, uint64_t bytes);
void sim_complete(struct sim *sim, unsigned queue, uint16_t id, unsigned status, uint32_t result);
/* Returns a status. */
unsigned sim_transfer(struct sim *sim, const struct sim_command *command, void *data,
                      uint64_t bytes, bool to_host);
void sim_execute_admin(struct sim *sim, const struct sim_command *command);
void sim_execute_io(struct sim *sim, const struct sim_command *command);
void sim_report_events(struct sim *sim);

static inline uint64_t sim_qword(const struct sim_command *command, unsigned first_dword)
{
    return command->dword[first_dword] | (uint64_t)command->dword[first_dword + 1] << 32;
}
