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
    MSG_GET_CONFIG = 24,
    MSG_SET_CONFIG = 25,
    MSG_GET_INFLIGHT_FD = 31,
    MSG_SET_INFLIGHT_FD = 32,
    MSG_TYPES,
};

#define MSG_FLAG_VERSION 1U
#define MSG_FLAG_NEED_REPLY 8U
#define MSG_QUEUE_INDEX_MASK 0xffU /* in the payload of KICK, CALL and ERR */

#define FEATURE_LOG_ALL BIT(26)
#define FEATURE_PROTOCOL BIT(30)

#define PROTOCOL_MQ BIT(0)
#define PROTOCOL_LOG BIT(1)
#define PROTOCOL_REPLY_ACK BIT(3)
#define PROTOCOL_BACKEND_REQ BIT(5)
#define PROTOCOL_CONFIG BIT(9)
#define PROTOCOL_INFLIGHT BIT(12)

/* As many as librte_vhost allows, and reports. */
#define VHOST_QUEUES_MAX 128
#define VHOST_REGIONS_MAX 8
#define VHOST_CONFIG_BYTES 256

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
            struct {
                uint64_t guest_address, size, front_end_address, file_offset;
            } regions[VHOST_REGIONS_MAX];
        } memory;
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
