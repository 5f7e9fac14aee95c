/*
 * What the code of a SCSI operation is given, and how it ends a command. All of this runs on
 * reactors.
 */
#pragma once

#include "vhost/scsi/disk.h"
#include "vhost/scsi/wire.h"

enum scsi_trait {
    /* The low bits are an enum scsi_access. */
    HAS_ACTION = 1 << 3,  /* byte 1 has a service action */
    HAS_RANGE = 1 << 4,   /* `lba` and `blocks` are decoded, and lie within the disk */
    ZERO_TO_END = 1 << 5, /* a length of 0 means the rest of the disk */
    ANY_RANGE = 1 << 6,   /* its ranges are in its data */
    ALWAYS = 1 << 7,      /* is served despite a unit attention, and with no LUN */
    HOLDS_RANGE = 1 << 8, /* runs under a barrier */
    HOLDS_DISK = 1 << 9,
    BYTE_LENGTH = 1 << 10, /* the range's length is the last byte of the usual field */
    /* It holds only among one daemon's initiators, so it is refused on a bdev that others write. */
    ONE_DAEMON = 1 << 11,
    UNDOES_RESERVING = 1 << 12, /* allowed even there, while earlier registrations remain */
};

typedef void scsi_step(struct scsi_command *command);

struct scsi_operation {
    scsi_step *run;
    unsigned traits;
    /* The operation code, any service action, and the other bits of the CDB that may be set. */
    uint8_t usage[SCSI_CDB_BYTES];
};

/* Returns the operation for a CDB. An unsupported one gets an operation that refuses it. */
const struct scsi_operation *scsi_find_operation(const uint8_t *cdb);
/*
 * Returns whether the LUN supports an operation, for a command that is active. `lun` may be NULL.
 */
bool scsi_supports(const struct scsi_lun *lun, const struct scsi_operation *operation);
/* Returns the index of the first CDB byte that has a reserved or unsupported bit set, or 0. */
unsigned scsi_find_reserved_bits(const struct scsi_operation *operation, const uint8_t *cdb);

/* Each of these ends the command. */
void scsi_end(struct scsi_command *command);
void scsi_end_with(struct scsi_command *command, enum scsi_status status);
void scsi_overrun(struct scsi_command *command);
void scsi_fail(struct scsi_command *command, enum scsi_sense sense);
void scsi_fail_field(struct scsi_command *command, unsigned cdb_byte);
/* This one blames the field that has the length of the range. */
void scsi_fail_length(struct scsi_command *command);
void scsi_fail_parameter(struct scsi_command *command, unsigned data_byte);
void scsi_fail_compare(struct scsi_command *command, uint32_t data_byte);
void scsi_fail_io(struct scsi_command *command);
void scsi_reply(struct scsi_command *command, const void *data, size_t bytes, uint64_t allocation);

/* Counts `bytes` of data as taken from the initiator, or ends the command and returns false. */
bool scsi_take_data(struct scsi_command *command, uint64_t bytes);
/* Copies a part of that data, once. */
void scsi_copy_data(const struct scsi_command *command, void *to, size_t skip, size_t bytes);

/* Clears and returns the first pending attention of those before `limit`, or SENSE_NONE. */
enum scsi_sense scsi_take_attention(struct scsi_lun *lun, enum scsi_attention limit);

/* Starts I/O, with io.iov as it stands. `next` follows if it succeeds; else the command fails. */
void scsi_submit(struct scsi_command *command, enum bdev_op op, unsigned flags, uint64_t lba,
                 uint64_t blocks, scsi_step *next);
/* Points io.iov at the data for the command's range, or ends the command and returns false. */
bool scsi_map_data(struct scsi_command *command, enum bdev_op op);
unsigned scsi_write_flags(const struct scsi_command *command);

/* `next` follows once the command has its lane's buffer, which it keeps until it ends. */
void scsi_borrow_buffer(struct scsi_command *command, scsi_step *next);
void scsi_return_buffer(struct scsi_lane *lane);

scsi_step scsi_request_sense;
scsi_step scsi_inquiry, scsi_report_luns;
scsi_step scsi_mode_sense, scsi_mode_select;
scsi_step scsi_read_capacity_10, scsi_read_capacity_16, scsi_get_lba_status, scsi_read_defects;
scsi_step scsi_read, scsi_write, scsi_synchronize, scsi_start_stop, scsi_prevent_removal;
scsi_step scsi_unmap;
scsi_step scsi_verify, scsi_write_and_verify, scsi_compare_and_write, scsi_or_write;
scsi_step scsi_write_same;
scsi_step scsi_read_keys, scsi_read_reservation, scsi_report_capabilities, scsi_read_full_status;
scsi_step scsi_reserve_out;
