/* The parts of the NVMe/TCP transport specification, and of the fabrics commands, that we use. */
#pragma once

#include "nvme/core/spec.h"

#define NVME_TCP_PORT "4420"
#define NVME_TCP_DISCOVERY_PORT "8009"
#define NVME_DISCOVERY_NQN "nqn.2014-08.org.nvmexpress.discovery"
#define NVME_NQN_BYTES 224 /* with the terminator */

#define PDU_DIGEST_BYTES 4
#define PDU_ALIGNMENT_MAX 128
#define PDU_DATA_BYTES_MIN 4096      /* that a controller must take in one H2CData */
#define PDU_ADMIN_CAPSULE_BYTES 8192 /* of data that an admin or fabrics command may carry */

enum pdu_type {
    PDU_IC_REQUEST = 0,
    PDU_IC_RESPONSE = 1,
    PDU_C2H_TERMINATE = 3,
    PDU_COMMAND = 4,
    PDU_RESPONSE = 5,
    PDU_H2C_DATA = 6,
    PDU_C2H_DATA = 7,
    PDU_R2T = 9,
};

enum pdu_flag {
    PDU_HEADER_DIGEST = 1,
    PDU_DATA_DIGEST = 2,
    PDU_LAST = 4,
    PDU_SUCCESS = 8, /* no response follows this C2HData */
};

struct pdu_common {
    uint8_t type, flags;
    uint8_t header_bytes; /* without the digest */
    uint8_t data_offset;
    uint32_t bytes;
};

/* ICReq and ICResp. */
struct pdu_greeting {
    struct pdu_common common;
    uint16_t version;
    uint8_t alignment; /* in dwords, less one */
    uint8_t digests;   /* as in enum pdu_flag */
    uint32_t limit;    /* the host's R2Ts a command, less one; the controller's bytes a PDU */
    uint8_t reserved[112];
};

/* H2CData, C2HData and R2T. */
struct pdu_transfer {
    struct pdu_common common;
    uint16_t command_id, tag;
    uint32_t offset, bytes, reserved;
};

struct pdu_command {
    struct pdu_common common;
    struct nvme_command command;
};

/* All that a controller may send after its greeting have headers of one size. */
union pdu_incoming {
    struct pdu_common common;
    struct pdu_transfer transfer;
    NVME_FIELD(8, struct nvme_completion completion);
    struct {
        struct pdu_common common;
        uint16_t status;
    } terminate;
};

#define NVME_SGL_IN_CAPSULE 0x01
#define NVME_SGL_TRANSPORT 0x5a

#define NVME_FABRICS 0x7f /* an opcode. The command's type is in the place of the namespace id */

enum nvme_fabrics_type {
    NVME_SET_PROPERTY = 0,
    NVME_CONNECT = 1,
    NVME_GET_PROPERTY = 4,
};

#define NVME_ANY_CONTROLLER 0xffff
#define NVME_CONNECT_NEEDS_AUTHENTICATION (3U << 17)
#define NVME_STATUS_TRANSIENT_TRANSPORT 0x022
#define NVME_STATUS_CONNECT_BUSY 0x181
#define NVME_STATUS_CONNECT_PARAMETERS 0x182
#define NVME_STATUS_CONNECT_HOST 0x184

union nvme_connect_data {
    uint8_t bytes[1024];
    uint8_t host_id[16];
    NVME_FIELD(16, uint16_t controller_id);
    NVME_FIELD(256, char subsystem_nqn[256]);
    NVME_FIELD(512, char host_nqn[256]);
};

union nvme_discovery_header {
    uint8_t bytes[1024];
    uint64_t generation;
    NVME_FIELD(8, uint64_t count);
    NVME_FIELD(16, uint16_t format);
};

#define NVME_TRANSPORT_TCP 3
#define NVME_SUBSYSTEM_NVM 2
#define NVME_SECURE_CHANNEL_REQUIRED(requirements) (((requirements)&3) == 1)

union nvme_discovery_entry {
    uint8_t bytes[1024];
    uint8_t transport;
    NVME_FIELD(2, uint8_t subsystem_type);
    NVME_FIELD(3, uint8_t requirements);
    NVME_FIELD(32, char port[32]);
    NVME_FIELD(256, char nqn[256]);
    NVME_FIELD(512, char address[256]);
};

_Static_assert(sizeof(struct pdu_greeting) == 128 && sizeof(struct pdu_command) == 72 &&
                   sizeof(struct pdu_transfer) == 24 && sizeof(union pdu_incoming) == 24,
               "these are sent and received as they lie");
