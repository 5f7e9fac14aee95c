/* The parts of the NVMe base and NVM command set specifications that the driver uses. */
#pragma once

#include "base/util.h"

#define NVME_PAGE 4096U
#define NVME_ALL_NAMESPACES UINT32_MAX
#define NVME_BLOCKS_MAX 65536U /* in one read, write or write-zeroes */

enum nvme_register {
    NVME_CAP = 0x00,
    NVME_VS = 0x08,
    NVME_INTMS = 0x0c,
    NVME_CC = 0x14,
    NVME_CSTS = 0x1c,
    NVME_AQA = 0x24,
    NVME_ASQ = 0x28,
    NVME_ACQ = 0x30,
    NVME_DOORBELLS = 0x1000,
};

#define NVME_CAP_ENTRIES(cap) (((cap)&0xffff) + 1)
#define NVME_CAP_TIMEOUT_MS(cap) (((cap) >> 24 & 0xff) * 500)
#define NVME_CAP_STRIDE(cap) (4ULL << ((cap) >> 32 & 0xf))
#define NVME_CAP_NVM_SET BIT(37)
#define NVME_CAP_PAGE_MIN(cap) (4096ULL << ((cap) >> 48 & 0xf))

#define NVME_VERSION(major, minor) ((major) << 16 | (minor) << 8)

#define NVME_CC_ENABLE 1U
#define NVME_CC_SHUTDOWN (1U << 14)
#define NVME_CC_ENTRY_SIZES (6U << 16 | 4U << 20)

#define NVME_CSTS_READY 1U
#define NVME_CSTS_FATAL 2U
#define NVME_CSTS_SHUTDOWN_MASK (3U << 2)
#define NVME_CSTS_SHUTDOWN_DONE (2U << 2)
#define NVME_ABSENT UINT32_MAX /* what a register of a removed device reads as */

enum nvme_admin_opcode {
    NVME_DELETE_SQ = 0x00,
    NVME_CREATE_SQ = 0x01,
    NVME_GET_LOG = 0x02,
    NVME_DELETE_CQ = 0x04,
    NVME_CREATE_CQ = 0x05,
    NVME_IDENTIFY = 0x06,
    NVME_ABORT = 0x08,
    NVME_SET_FEATURES = 0x09,
    NVME_GET_FEATURES = 0x0a,
    NVME_AWAIT_EVENT = 0x0c,
    NVME_KEEP_ALIVE = 0x18,
    NVME_SET_SHADOWS = 0x7c,
};

enum nvme_io_opcode {
    NVME_FLUSH = 0x00,
    NVME_WRITE = 0x01,
    NVME_READ = 0x02,
    NVME_WRITE_ZEROES = 0x08,
    NVME_MANAGE_DATASET = 0x09,
};

enum nvme_identify_kind {
    NVME_ID_NAMESPACE = 0,
    NVME_ID_CONTROLLER = 1,
    NVME_ID_ACTIVE_LIST = 2,
    NVME_ID_DESCRIPTORS = 3,
    NVME_ID_SET_LIMITS = 6,
};

enum nvme_feature {
    NVME_FEATURE_QUEUES = 0x07,
    NVME_FEATURE_EVENTS = 0x0b,
    NVME_FEATURE_KEEP_ALIVE = 0x0f,
};

enum nvme_log {
    NVME_LOG_ERRORS = 1,
    NVME_LOG_HEALTH = 2,
    NVME_LOG_CHANGED_NAMESPACES = 4,
    NVME_LOG_DISCOVERY = 0x70,
};

#define NVME_EVENTS_HEALTH 0x1fU
#define NVME_EVENTS_NAMESPACES (1U << 8)

#define NVME_FLAG_SGL 0x40
#define NVME_FUA (1U << 30)          /* dword 12 */
#define NVME_ZEROES_UNMAP (1U << 25) /* dword 12 */
#define NVME_DEALLOCATE (1U << 2)    /* dword 11 of Dataset Management */

/* A status is the completion's field without the phase bit: type in bits 8-10, code in 0-7. */
#define NVME_STATUS_CODE(status) ((status)&0x7ff)
#define NVME_STATUS_IS_PATH(status) (((status)&0x700) == 0x300)
#define NVME_STATUS_INVALID_OPCODE 0x001
#define NVME_STATUS_INVALID_FIELD 0x002
#define NVME_STATUS_QUEUE_DELETED 0x008
#define NVME_STATUS_FINAL 0x4000 /* "do not retry" */

#define NVME_SGL_DATA 0x00
#define NVME_SGL_LAST_SEGMENT 0x30

struct nvme_sgl {
    uint64_t address;
    uint32_t bytes;
    uint8_t reserved[3];
    uint8_t type;
};

union nvme_data_pointer {
    uint64_t prp[2];
    struct nvme_sgl sgl;
};

struct nvme_command {
    uint8_t opcode, flags;
    uint16_t id;
    uint32_t nsid;
    uint64_t reserved, metadata;
    union nvme_data_pointer data;
    uint32_t dword10, dword11, dword12, dword13, dword14, dword15;
};

struct nvme_completion {
    uint32_t result, reserved;
    uint16_t sq_head, sq_id;
    uint32_t tag; /* the command's id, the phase in bit 16, and the status above it */
};

struct nvme_range {
    uint32_t attributes, blocks;
    uint64_t first_block;
};

/* Places a field by its offset in the specification's figure. Only for use in a union. */
#define NVME_FIELD(offset, declaration)                                                            \
    struct __attribute__((packed)) {                                                               \
        uint8_t before_##offset[offset];                                                           \
        declaration; /* NOLINT(bugprone-macro-parentheses) */                                      \
    }

union nvme_id_controller {
    uint8_t bytes[NVME_PAGE];
    uint16_t vendor;
    NVME_FIELD(4, char serial[20]);
    NVME_FIELD(24, char model[40]);
    NVME_FIELD(64, char firmware[8]);
    NVME_FIELD(76, uint8_t cmic);
    NVME_FIELD(77, uint8_t mdts);
    NVME_FIELD(78, uint16_t cntlid);
    NVME_FIELD(80, uint32_t version);
    NVME_FIELD(88, uint32_t rtd3e); /* how long a shutdown takes, in microseconds */
    NVME_FIELD(92, uint32_t oaes);
    NVME_FIELD(96, uint32_t ctratt);
    NVME_FIELD(256, uint16_t oacs);
    NVME_FIELD(320, uint16_t kas); /* in units of 100 ms */
    NVME_FIELD(386, uint16_t cqt);
    NVME_FIELD(514, uint16_t maxcmd);
    NVME_FIELD(516, uint32_t nn);
    NVME_FIELD(520, uint16_t oncs);
    NVME_FIELD(525, uint8_t vwc);
    NVME_FIELD(536, uint32_t sgls);
    NVME_FIELD(1792, uint32_t ioccsz); /* in units of 16 bytes, with the command */
    NVME_FIELD(1800, uint16_t icdoff);
};

#define NVME_CMIC_CONTROLLERS (1U << 1)
#define NVME_CTRATT_TRAFFIC_KEEPS_ALIVE (1U << 6)
#define NVME_OACS_SHADOWS (1U << 8)
#define NVME_ONCS_DATASET (1U << 2)
#define NVME_ONCS_ZEROES (1U << 3)

union nvme_id_set_limits {
    uint8_t bytes[NVME_PAGE];
    NVME_FIELD(1, uint8_t wzsl);
    NVME_FIELD(4, uint32_t dmrsl);
    NVME_FIELD(8, uint64_t dmsl);
};

struct nvme_format {
    uint16_t metadata_bytes;
    uint8_t block_shift, performance;
};

union nvme_id_namespace {
    uint8_t bytes[NVME_PAGE];
    uint64_t nsze;
    NVME_FIELD(24, uint8_t nsfeat);
    NVME_FIELD(25, uint8_t nlbaf);
    NVME_FIELD(26, uint8_t flbas);
    NVME_FIELD(29, uint8_t dps);
    NVME_FIELD(33, uint8_t dlfeat);
    NVME_FIELD(46, uint16_t noiob);
    NVME_FIELD(64, uint16_t npwg);
    NVME_FIELD(99, uint8_t nsattr);
    NVME_FIELD(104, uint8_t nguid[16]);
    NVME_FIELD(120, uint64_t eui64);
    NVME_FIELD(128, struct nvme_format formats[64]);
};

enum nvme_descriptor_type {
    NVME_DESCRIPTOR_UUID = 3,
    NVME_DESCRIPTOR_COMMAND_SET = 4,
};

enum nvme_health_counter {
    NVME_UNITS_READ,
    NVME_UNITS_WRITTEN,
    NVME_READS,
    NVME_WRITES,
    NVME_BUSY_MINUTES,
    NVME_POWER_CYCLES,
    NVME_POWER_ON_HOURS,
    NVME_UNSAFE_SHUTDOWNS,
    NVME_MEDIA_ERRORS,
    NVME_LOGGED_ERRORS,
    NVME_HEALTH_COUNTERS,
};

union nvme_health {
    uint8_t bytes[512];
    uint8_t critical_warning;
    NVME_FIELD(1, uint16_t kelvin);
    NVME_FIELD(3, uint8_t spare_percent);
    NVME_FIELD(4, uint8_t spare_threshold_percent);
    NVME_FIELD(5, uint8_t used_percent);
    NVME_FIELD(32, unsigned __int128 counters[NVME_HEALTH_COUNTERS]);
    NVME_FIELD(192, uint32_t warning_minutes);
    NVME_FIELD(196, uint32_t critical_minutes);
    NVME_FIELD(200, uint16_t sensors_kelvin[8]);
};

_Static_assert(sizeof(struct nvme_command) == 64 && sizeof(struct nvme_completion) == 16 &&
                   sizeof(struct nvme_sgl) == 16 && sizeof(struct nvme_range) == 16,
               "the drive reads these in place");
