/* Messages of the vhost-user specification, as far as Ringway uses them. */
#pragma once

#include "base/util.h"

enum vhost_message_type {
    MSG_GET_FEATURES = 1,
    MSG_SET_FEATURES = 2,
    MSG_SET_OWNER = 3,
    MSG_RESET_OWNER = 4,
    MSG_SET_MEM_TABLE = 5,
    MSG_SET_LOG_BASE = 6,
    MSG_SET_LOG_FD = 7,
    MSG_SET_VRING_NUM = 8,
    MSG_SET_VRING_ADDR = 9,
    MSG_SET_VRING_BASE = 10,
    MSG_GET_VRING_BASE = 11,
    MSG_SET_VRING_KICK = 12,
    MSG_SET_VRING_CALL = 13,
    MSG_SET_VRING_ERR = 14,
    MSG_GET_PROTOCOL_FEATURES = 15,
    MSG_SET_PROTOCOL_FEATURES = 16,
    MSG_GET_QUEUE_NUM = 17,
    MSG_SET_VRING_ENABLE = 18,
    MSG_SET_BACKEND_REQ_FD = 21,
    MSG_IOTLB = 22,
    MSG_GET_CONFIG = 24,
    MSG_SET_CONFIG = 25,
    MSG_GET_INFLIGHT_FD = 31,
    MSG_SET_INFLIGHT_FD = 32,
    MSG_RESET_DEVICE = 34,
    MSG_GET_MAX_MEM_SLOTS = 36,
    MSG_ADD_MEM_REG = 37,
    MSG_REM_MEM_REG = 38,
    MSG_SET_STATUS = 39,
    MSG_GET_STATUS = 40,
    MSG_TYPES,
};

/* What a back end sends, on a channel of its own. */
enum vhost_backend_message_type {
    BACKEND_IOTLB = 1,
    BACKEND_CONFIG_CHANGE = 2,
};

#define MSG_VERSION_MASK 3U
#define MSG_FLAG_VERSION 1U
#define MSG_FLAG_REPLY 4U
#define MSG_FLAG_NEED_REPLY 8U
/* In the payload of KICK, CALL and ERR. */
#define MSG_QUEUE_INDEX_MASK 0xffU
#define MSG_NO_FD 0x100U

enum iotlb_message_type {
    IOTLB_MISS = 1,
    IOTLB_UPDATE = 2,
    IOTLB_INVALIDATE = 3,
};

#define IOTLB_READ 1U
#define IOTLB_WRITE 2U

#define FEATURE_LOG_ALL BIT(26)
#define FEATURE_PROTOCOL BIT(30)

#define PROTOCOL_MQ BIT(0)
#define PROTOCOL_LOG BIT(1)
#define PROTOCOL_REPLY_ACK BIT(3)
#define PROTOCOL_BACKEND_REQ BIT(5)
#define PROTOCOL_CONFIG BIT(9)
#define PROTOCOL_INFLIGHT BIT(12)
#define PROTOCOL_RESET_DEVICE BIT(13)
#define PROTOCOL_MEM_SLOTS BIT(15)
#define PROTOCOL_STATUS BIT(16)

#define VHOST_QUEUES_MAX 256  /* a message has one byte for the index */
#define VHOST_REGIONS_MAX 509 /* as many as QEMU can use with KVM */
#define MSG_FDS_MAX 8         /* and so the regions of SET_MEM_TABLE */
#define VHOST_CONFIG_BYTES 256

struct message_region {
    uint64_t guest_address, size, front_end_address, file_offset;
} __attribute__((packed));

struct vhost_message {
    uint32_t type, flags, size;
    union {
        uint64_t u64;
        struct {
            uint32_t index, value;
        } state;
        struct {
            uint32_t index, flags;
            uint64_t descriptors, device_area, driver_area, log;
        } addresses;
        struct {
            uint32_t count, padding;
            struct message_region regions[MSG_FDS_MAX];
        } memory;
        struct {
            uint64_t padding;
            struct message_region region;
        } slot;
        struct {
            uint64_t address, size, front_end_address;
            uint8_t permissions, type;
        } iotlb;
        struct {
            uint32_t offset, size, flags;
            uint8_t bytes[VHOST_CONFIG_BYTES];
        } config;
        struct {
            uint64_t size, file_offset;
            uint16_t queue_count, queue_size;
        } inflight;
        struct {
            uint64_t size, file_offset;
        } log;
    };
} __attribute__((packed));

#define MSG_HEADER_BYTES offsetof(struct vhost_message, u64)
/* The size of a payload that ends where `member` starts. */
#define MSG_BYTES_BEFORE(member) (offsetof(struct vhost_message, member) - MSG_HEADER_BYTES)

/* A message with its descriptors. Whoever takes one over leaves -1 in its place. */
struct envelope {
    struct vhost_message message;
    int fds[MSG_FDS_MAX];
    unsigned fd_count;
};

static inline int envelope_take_fd(struct envelope *envelope)
{
    int fd = envelope->fd_count ? envelope->fds[0] : -1;

    envelope->fds[0] = -1;
    return fd;
}

static inline void envelope_close_fds(struct envelope *envelope)
{
    while (envelope->fd_count)
        close_fd(&envelope->fds[--envelope->fd_count]);
}
