/* The one table of operations. It dispatches, checks CDBs, and describes itself to initiators. */
#include "vhost/scsi/command.h"

#define ACTION_MASK 0x1f
#define TIMEOUTS_BYTES 12

#define READS (ACCESS_READ | HAS_RANGE)
#define WRITES (ACCESS_WRITE | ACCESS_MODIFY | HAS_RANGE)
#define RESERVES (HAS_ACTION | HOLDS_DISK | ONE_DAEMON)
#define RELEASES (RESERVES | UNDOES_RESERVING)
#define SHOWS_KEYS (HAS_ACTION | ONE_DAEMON | UNDOES_RESERVING)

#define FF2 0xff, 0xff
#define FF4 FF2, FF2
#define FF8 FF4, FF4
#define RANGE_10 FF4, CDB_GROUP, FF2
#define RANGE_12 FF4, FF4, CDB_GROUP
#define RANGE_16 FF8, FF4, CDB_GROUP
#define CACHING (CDB_FUA | CDB_CACHE_HINTS)

static scsi_step report_operations;

static const struct scsi_operation operations[] = {
    {scsi_end, 0, {0x00}}, /* TEST UNIT READY */
    {scsi_request_sense, ALWAYS, {OP_REQUEST_SENSE, 0x01, 0, 0, 0xff}},
    {scsi_read, READS, {0x08, 0x1f, FF2, 0xff}},
    {scsi_write, WRITES, {0x0a, 0x1f, FF2, 0xff}},
    {scsi_inquiry, ALWAYS, {OP_INQUIRY, 0x01, 0xff, FF2}},
    {scsi_mode_select, ACCESS_WRITE | HOLDS_DISK, {0x15, 0x10, 0, 0, 0xff}},
    {scsi_mode_sense, ACCESS_READ, {0x1a, 0x08, FF2, 0xff}},
    {scsi_start_stop, 0, {0x1b, 0x01, 0, 0x0f, 0xf7}},
    {scsi_end, ACCESS_WRITE, {0x1d, 0x17}}, /* SEND DIAGNOSTIC: the default self-test */
    {scsi_prevent_removal, 0, {0x1e, 0, 0, 0, 0x03}},
    {scsi_read_capacity_10, 0, {0x25, 0, FF4, 0, 0, 0x01}},
    {scsi_read, READS, {OP_READ_10, CACHING, RANGE_10}},
    {scsi_write, WRITES, {OP_WRITE_10, CACHING, RANGE_10}},
    {scsi_write_and_verify, WRITES, {0x2e, 0x12, RANGE_10}},
    {scsi_verify, READS, {0x2f, 0x16, RANGE_10}},
    {scsi_end, READS, {0x34, 0x02, RANGE_10}}, /* PRE-FETCH: GOOD says that no cache took it */
    {scsi_synchronize, ACCESS_WRITE | HAS_RANGE, {0x35, 0x06, RANGE_10}},
    {scsi_read_defects, ACCESS_READ, {0x37, 0, 0x1f, 0, 0, 0, 0, FF2}},
    {scsi_write_same, WRITES | ZERO_TO_END, {0x41, 0x08, RANGE_10}},
    {scsi_unmap, ACCESS_WRITE | ACCESS_MODIFY | ANY_RANGE, {0x42, 0, 0, 0, 0, 0, CDB_GROUP, FF2}},
    {scsi_mode_select, ACCESS_WRITE | HOLDS_DISK, {0x55, 0x10, 0, 0, 0, 0, 0, FF2}},
    {scsi_mode_sense, ACCESS_READ, {0x5a, 0x18, FF2, 0, 0, 0, FF2}},
    {scsi_read_keys, SHOWS_KEYS, {0x5e, 0, 0, 0, 0, 0, 0, FF2}},
    {scsi_read_reservation, SHOWS_KEYS, {0x5e, 1, 0, 0, 0, 0, 0, FF2}},
    {scsi_report_capabilities, SHOWS_KEYS, {0x5e, 2, 0, 0, 0, 0, 0, FF2}},
    {scsi_read_full_status, SHOWS_KEYS, {0x5e, 3, 0, 0, 0, 0, 0, FF2}},
    {scsi_reserve_out, RESERVES, {0x5f, ACTION_REGISTER, 0xff, 0, 0, FF4}},
    {scsi_reserve_out, RESERVES, {0x5f, ACTION_RESERVE, 0xff, 0, 0, FF4}},
    {scsi_reserve_out, RELEASES, {0x5f, ACTION_RELEASE, 0xff, 0, 0, FF4}},
    {scsi_reserve_out, RELEASES, {0x5f, ACTION_CLEAR, 0xff, 0, 0, FF4}},
    {scsi_reserve_out, RESERVES, {0x5f, ACTION_PREEMPT, 0xff, 0, 0, FF4}},
    {scsi_reserve_out, RESERVES, {0x5f, ACTION_PREEMPT_AND_ABORT, 0xff, 0, 0, FF4}},
    {scsi_reserve_out, RESERVES, {0x5f, ACTION_REGISTER_ANYWAY, 0xff, 0, 0, FF4}},
    {scsi_read, READS, {OP_READ_16, CACHING, RANGE_16}},
    {scsi_compare_and_write,
     WRITES | HOLDS_RANGE | ONE_DAEMON | BYTE_LENGTH,
     {0x89, 0x1a, FF8, 0, 0, 0, 0xff, CDB_GROUP}},
    {scsi_write, WRITES, {OP_WRITE_16, CACHING, RANGE_16}},
    {scsi_or_write, WRITES | HOLDS_RANGE | ONE_DAEMON, {0x8b, 0x1a, RANGE_16}},
    {scsi_write_and_verify, WRITES, {0x8e, 0x12, RANGE_16}},
    {scsi_verify, READS, {0x8f, 0x16, RANGE_16}},
    {scsi_end, READS, {0x90, 0x02, RANGE_16}}, /* PRE-FETCH */
    {scsi_synchronize, ACCESS_WRITE | HAS_RANGE, {0x91, 0x06, RANGE_16}},
    {scsi_write_same, WRITES | ZERO_TO_END, {0x93, 0x09, RANGE_16}},
    {scsi_read_capacity_16, HAS_ACTION, {0x9e, 0x10, FF8, FF4, 0x01}},
    {scsi_get_lba_status, HAS_ACTION | ACCESS_READ, {0x9e, 0x12, FF8, FF4}},
    {scsi_report_luns, ALWAYS, {0xa0, 0, 0xff, 0, 0, 0, FF4}},
    {report_operations, HAS_ACTION | ACCESS_READ, {0xa3, 0x0c, 0x87, 0xff, FF2, FF4}},
    {scsi_read, READS, {0xa8, CACHING, RANGE_12}},
    {scsi_write, WRITES, {0xaa, CACHING, RANGE_12}},
    {scsi_write_and_verify, WRITES, {0xae, 0x12, RANGE_12}},
    {scsi_verify, READS, {0xaf, 0x16, RANGE_12}},
    {scsi_read_defects, ACCESS_READ, {0xb7, 0x1f, FF4, FF4}},
};

static const struct scsi_operation *const table_end = operations + ARRAY_SIZE(operations);

/* With a negative `action`, any will do. */
static const struct scsi_operation *look_up(uint8_t opcode, int action)
{
    const struct scsi_operation *operation;

    for (operation = operations; operation < table_end; operation++)
        if (operation->usage[0] == opcode &&
            (action < 0 || !(operation->traits & HAS_ACTION) || operation->usage[1] == action))
            return operation;
    return NULL;
}

static void refuse(struct scsi_command *command)
{
    if (look_up(command->cdb[0], -1))
        scsi_fail_field(command, 1);
    else
        scsi_fail(command, SENSE_INVALID_OPCODE);
}

static const struct scsi_operation unsupported = {refuse};

const struct scsi_operation *scsi_find_operation(const uint8_t *cdb)
{
    return look_up(cdb[0], cdb[1] & ACTION_MASK) ?: &unsupported;
}

bool scsi_supports(const struct scsi_lun *lun, const struct scsi_operation *operation)
{
    return !(operation->traits & ONE_DAEMON) || !lun || !lun_bdev(lun)->shared ||
           (operation->traits & UNDOES_RESERVING && lun->disk->reservations.count);
}

unsigned scsi_find_reserved_bits(const struct scsi_operation *operation, const uint8_t *cdb)
{
    for (unsigned i = 1; operation != &unsupported && i < cdb_bytes(cdb[0]); i++)
        if (cdb[i] & ~operation->usage[i])
            return i;
    return 0;
}

/* A descriptor that specifies no time-outs. */
static size_t put_timeouts(uint8_t *data)
{
    put_be(data, 2, TIMEOUTS_BYTES - 2);
    return TIMEOUTS_BYTES;
}

static size_t describe_all(const struct scsi_lun *lun, uint8_t *data, bool timeouts)
{
    const struct scsi_operation *operation;
    size_t bytes = 4;

    for (operation = operations; operation < table_end; operation++) {
        uint8_t *entry = data + bytes;
        bool has_action = operation->traits & HAS_ACTION;

        if (!scsi_supports(lun, operation))
            continue;
        entry[0] = operation->usage[0];
        entry[3] = has_action ? operation->usage[1] : 0;
        entry[5] = (timeouts ? 0x02 : 0) | has_action;
        entry[7] = cdb_bytes(entry[0]);
        bytes += 8 + (timeouts ? put_timeouts(entry + 8) : 0);
    }
    put_be(data, 4, bytes - 4);
    return bytes;
}

static size_t describe_one(const struct scsi_lun *lun, uint8_t *data,
                           const struct scsi_operation *operation, bool timeouts)
{
    if (!operation || !scsi_supports(lun, operation)) {
        data[1] = 0x01; /* not supported */
        return 4;
    }
    data[1] = (timeouts ? 0x80 : 0) | 0x03; /* supported, as the standard says */
    data[3] = cdb_bytes(operation->usage[0]);
    memcpy(data + 4, operation->usage, data[3]);
    return 4 + data[3] + (timeouts ? put_timeouts(data + 4 + data[3]) : 0);
}

static void report_operations(struct scsi_command *command)
{
    enum {
        ALL,
        BY_OPCODE,
        BY_ACTION,
        BY_EITHER
    };
    uint8_t data[4 + ARRAY_SIZE(operations) * (8 + TIMEOUTS_BYTES)] = {0};
    const uint8_t *cdb = command->cdb;
    const struct scsi_operation *any = look_up(cdb[3], -1);
    unsigned option = cdb[2] & 0x07;
    bool timeouts = cdb[2] & 0x80;

    if (option > BY_EITHER || (any && option == (any->traits & HAS_ACTION ? BY_OPCODE : BY_ACTION)))
        scsi_fail_field(command, 2);
    else
        scsi_reply(command, data,
                   option == ALL ? describe_all(command->lun, data, timeouts)
                                 : describe_one(command->lun, data,
                                                look_up(cdb[3], get_be(cdb + 4, 2)), timeouts),
                   get_be(cdb + 6, 4));
}
