/* Sense data (SPC-4, 4.5), and unit attentions. */
#include "base/log.h"
#include "vhost/scsi/command.h"

#define FIXED_BYTES 18
#define POINTER_TO_CDB 0xc00000
#define POINTER_TO_DATA 0x800000

struct sense {
    enum scsi_sense code;
    uint32_t pointer; /* the three bytes that are specific to the key; 0: none */
    bool has_information;
    uint32_t information;
};

static unsigned format_fixed(uint8_t *data, struct sense sense)
{
    data[0] = sense.has_information ? 0xf0 : 0x70;
    data[2] = sense.code >> 16;
    put_be(data + 3, 4, sense.information);
    data[7] = FIXED_BYTES - 8;
    put_be(data + 12, 2, sense.code);
    put_be(data + 15, 3, sense.pointer);
    return FIXED_BYTES;
}

static unsigned format_descriptors(uint8_t *data, struct sense sense)
{
    unsigned bytes = 8;

    data[0] = 0x72;
    put_be(data + 1, 3, sense.code);
    if (sense.has_information) {
        put_be(data + bytes, 3, 0x000a80);
        put_be(data + bytes + 4, 8, sense.information);
        bytes += 12;
    }
    if (sense.pointer) {
        put_be(data + bytes, 2, 0x0206);
        put_be(data + bytes + 4, 3, sense.pointer);
        bytes += 8;
    }
    data[7] = bytes - 8;
    return bytes;
}

static unsigned format(uint8_t data[SCSI_SENSE_BYTES], struct sense sense, bool descriptors)
{
    memset(data, 0, SCSI_SENSE_BYTES);
    return descriptors ? format_descriptors(data, sense) : format_fixed(data, sense);
}

static void check_condition(struct scsi_command *command, struct sense sense)
{
    /* Resets, and changes of mode, are always told in the fixed format (4.5.1). */
    bool fixed = sense.code >> 8 == SENSE_POWER_ON >> 8 || sense.code == SENSE_MODE_CHANGED;

    log_detail(LOG_TOPIC_SCSI, "SCSI command 0x%02x to bdev '%s' ends with sense %06x",
               command->cdb[0], command->lun ? command->lun->disk->name : "", sense.code);
    command->result.sense_bytes =
        format(command->sense, sense,
               !fixed && command->lun && command->lun->disk->modes.descriptor_sense);
    scsi_end_with(command, SCSI_CHECK_CONDITION);
}

void scsi_fail(struct scsi_command *command, enum scsi_sense sense)
{
    check_condition(command, (struct sense){sense});
}

void scsi_fail_field(struct scsi_command *command, unsigned cdb_byte)
{
    check_condition(command, (struct sense){SENSE_INVALID_FIELD, POINTER_TO_CDB | cdb_byte});
}

void scsi_fail_length(struct scsi_command *command)
{
    unsigned size = cdb_bytes(command->cdb[0]);

    scsi_fail_field(command, size == 16 ? 10 : size == 12 ? 6 : 7);
}

void scsi_fail_parameter(struct scsi_command *command, unsigned data_byte)
{
    check_condition(command, (struct sense){SENSE_INVALID_PARAMETER, POINTER_TO_DATA | data_byte});
}

void scsi_fail_compare(struct scsi_command *command, uint32_t data_byte)
{
    check_condition(command, (struct sense){SENSE_MISCOMPARE, 0, true, data_byte});
}

COLD void scsi_fail_io(struct scsi_command *command)
{
    const struct bdev_io *io = &command->io;

    if (io->status == -ERANGE) {
        scsi_fail(command, SENSE_OUT_OF_RANGE);
        return;
    }
    /* Its write may yet land, and a second run would then report a miscompare. */
    if (io->status == -ECANCELED && io->op == BDEV_WRITE &&
        command->cdb[0] == OP_COMPARE_AND_WRITE) {
        scsi_fail(command, SENSE_ABORTED);
        return;
    }
    command->result.cancelled = io->status == -ECANCELED;
    if (!command->result.cancelled)
        log_input("controller '%s': a %s of bdev '%s' has failed: %s", command->lun->port->name,
                  bdev_op_name(io->op), command->lun->disk->name, strerror(-io->status));
    scsi_fail(command, io->op == BDEV_READ                              ? SENSE_READ_ERROR
                       : io->status == -ENOSPC || io->status == -EDQUOT ? SENSE_NO_SPACE
                       : io->status == -EROFS                           ? SENSE_WRITE_PROTECTED
                                                                        : SENSE_WRITE_ERROR);
}

enum scsi_sense scsi_take_attention(struct scsi_lun *lun, enum scsi_attention limit)
{
    static const enum scsi_sense senses[ATTENTIONS] = {
        [ATTENTION_POWER_ON] = SENSE_POWER_ON,
        [ATTENTION_LUN_RESET] = SENSE_LUN_RESET,
        [ATTENTION_NEXUS_LOST] = SENSE_NEXUS_LOST,
        [ATTENTION_RESERVATION_PREEMPTED] = SENSE_RESERVATION_PREEMPTED,
        [ATTENTION_RESERVATION_RELEASED] = SENSE_RESERVATION_RELEASED,
        [ATTENTION_REGISTRATION_PREEMPTED] = SENSE_REGISTRATION_PREEMPTED,
        [ATTENTION_MODE_CHANGED] = SENSE_MODE_CHANGED,
        [ATTENTION_CAPACITY_CHANGED] = SENSE_CAPACITY_CHANGED,
        [ATTENTION_LUNS_CHANGED] = SENSE_LUNS_CHANGED,
    };

    for (uint32_t pending; (pending = load_relaxed(&lun->attentions) & (BIT(limit) - 1));) {
        unsigned first = __builtin_ctz(pending);

        /* Another reactor may be taking it too. */
        if (__atomic_fetch_and(&lun->attentions, ~BIT(first), __ATOMIC_ACQUIRE) & BIT(first))
            return senses[first];
    }
    return SENSE_NONE;
}

/* Every failure carries its own sense data, so only a unit attention can be left to report. */
void scsi_request_sense(struct scsi_command *command)
{
    struct sense sense = {SENSE_NO_LUN};
    uint8_t data[SCSI_SENSE_BYTES];
    unsigned allocation = command->cdb[4];
    bool descriptors = command->cdb[1];

    /* Before an attention is taken, which would then be lost. */
    if (MIN(allocation, format(data, sense, descriptors)) > command->in_bytes) {
        scsi_overrun(command);
        return;
    }
    if (command->lun)
        sense.code = scsi_take_attention(command->lun, ATTENTIONS);
    scsi_reply(command, data, format(data, sense, descriptors), allocation);
}
