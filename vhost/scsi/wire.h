/* SCSI's numbers, and its big-endian fields. Any thread may use this. */
#pragma once

#include <endian.h>
#include <string.h>

#include "base/util.h"

/* A sense key, an additional sense code and its qualifier. */
enum scsi_sense {
    SENSE_NONE = 0x000000,
    SENSE_WRITE_ERROR = 0x030c00,
    SENSE_READ_ERROR = 0x031100,
    SENSE_INTERNAL_FAILURE = 0x044400,
    SENSE_LIST_LENGTH = 0x051a00,
    SENSE_INVALID_OPCODE = 0x052000,
    SENSE_OUT_OF_RANGE = 0x052100,
    SENSE_INVALID_FIELD = 0x052400,
    SENSE_NO_LUN = 0x052500,
    SENSE_INVALID_PARAMETER = 0x052600,
    SENSE_INVALID_RELEASE = 0x052604,
    SENSE_CANNOT_SAVE = 0x053900,
    SENSE_TOO_MANY_REGISTRANTS = 0x055504,
    SENSE_POWER_ON = 0x062900,
    SENSE_LUN_RESET = 0x062903,
    SENSE_NEXUS_LOST = 0x062907,
    SENSE_MODE_CHANGED = 0x062a01,
    SENSE_RESERVATION_PREEMPTED = 0x062a03,
    SENSE_RESERVATION_RELEASED = 0x062a04,
    SENSE_REGISTRATION_PREEMPTED = 0x062a05,
    SENSE_CAPACITY_CHANGED = 0x062a09,
    SENSE_LUNS_CHANGED = 0x063f0e,
    SENSE_WRITE_PROTECTED = 0x072700,
    SENSE_SOFTWARE_PROTECTED = 0x072702,
    SENSE_NO_SPACE = 0x072707,
    SENSE_ABORTED = 0x0b0000,
    SENSE_MISCOMPARE = 0x0e1d00,
};

/* The operation codes that are named outside the table of operations. */
enum {
    OP_REQUEST_SENSE = 0x03,
    OP_INQUIRY = 0x12,
    OP_READ_10 = 0x28,
    OP_WRITE_10 = 0x2a,
    OP_READ_16 = 0x88,
    OP_COMPARE_AND_WRITE = 0x89,
    OP_WRITE_16 = 0x8a,
};

/* In byte 1 of a read or a write. */
#define CDB_FUA 0x08
#define CDB_CACHE_HINTS 0x16
#define CDB_GROUP 0x1f

/* Returns a CDB's length by its operation code's group, or 0 if that is reserved or variable. */
static inline unsigned cdb_bytes(uint8_t opcode)
{
    static const uint8_t bytes[8] = {6, 10, 10, 0, 16, 12, 0, 0};

    return bytes[opcode >> 5];
}

static ALWAYS_INLINE uint64_t get_be(const uint8_t *field, unsigned bytes)
{
    uint64_t value = 0;

    memcpy(&value, field, bytes);
    return be64toh(value) >> (64 - 8 * bytes);
}

static inline void put_be(uint8_t *field, unsigned bytes, uint64_t value)
{
    for (; bytes--; value >>= 8)
        field[bytes] = value;
}
