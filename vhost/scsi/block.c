/* The operations that a bdev serves as they are: read, write, flush and unmap. */
#include "base/iov.h"
#include "vhost/scsi/command.h"

#define UNMAP_HEADER_BYTES 8
#define UNMAP_RANGE_BYTES 16

static void step_done(struct bdev_io *io)
{
    struct scsi_command *command = container_of(io, struct scsi_command, io);

    if (io->status < 0)
        scsi_fail_io(command);
    else
        command->step(command);
}

void scsi_submit(struct scsi_command *command, enum bdev_op op, unsigned flags, uint64_t lba,
                 uint64_t blocks, scsi_step *next)
{
    struct bdev_io *io = &command->io;

    if (op != BDEV_READ && op != BDEV_WRITE)
        io->iov_count = 0;
    io->op = op;
    io->flags = flags;
    io->offset = lba << command->lun->block_shift;
    io->length = blocks << command->lun->block_shift;
    io->done = step_done;
    command->step = next;
    bdev_submit(lun_bdev(command->lun), io);
}

bool scsi_map_data(struct scsi_command *command, enum bdev_op op)
{
    uint64_t bytes = command->blocks << command->lun->block_shift;
    uint32_t room = op == BDEV_READ ? command->in_bytes : command->out_bytes;

    if (bytes > SCSI_TRANSFER_BYTES_MAX) {
        scsi_fail_length(command);
        return false;
    }
    if (bytes > room) {
        scsi_overrun(command);
        return false;
    }
    iov_drop_back(command->iov, &command->iov_count, room - bytes);
    command->io.iov = command->iov;
    command->io.iov_count = bytes ? command->iov_count : 0;
    command->result.transferred = bytes;
    return true;
}

static bool forces_access(const struct scsi_command *command)
{
    return cdb_bytes(command->cdb[0]) > 6 && (command->cdb[1] & CDB_FUA);
}

unsigned scsi_write_flags(const struct scsi_command *command)
{
    return command->lun->write_flags | (forces_access(command) ? BDEV_FUA : 0);
}

static void read_range(struct scsi_command *command)
{
    if (scsi_map_data(command, BDEV_READ))
        scsi_submit(command, BDEV_READ, 0, command->lba, command->blocks, scsi_end);
}

void scsi_read(struct scsi_command *command)
{
    /* What a read with FUA returns must be on the medium. */
    if (forces_access(command))
        scsi_submit(command, BDEV_FLUSH, 0, 0, 0, read_range);
    else
        read_range(command);
}

void scsi_write(struct scsi_command *command)
{
    if (scsi_map_data(command, BDEV_WRITE))
        scsi_submit(command, BDEV_WRITE, scsi_write_flags(command), command->lba, command->blocks,
                    scsi_end);
}

void scsi_synchronize(struct scsi_command *command)
{
    scsi_submit(command, BDEV_FLUSH, 0, 0, 0, scsi_end);
}

/* The disk stays ready, since others may share it. A stop only makes it durable. */
void scsi_start_stop(struct scsi_command *command)
{
    enum {
        START = 0x01,
        LOAD_OR_EJECT = 0x02,
        NO_FLUSH = 0x04,
        POWER_CONDITION = 0xf0
    };
    uint8_t bits = command->cdb[4];
    bool starts = (bits & (POWER_CONDITION | START)) == START;

    if (!starts && (command->lun->denied & ACCESS_WRITE))
        scsi_end_with(command, SCSI_RESERVATION_CONFLICT);
    else if ((bits & (POWER_CONDITION | LOAD_OR_EJECT)) == LOAD_OR_EJECT)
        scsi_fail_field(command, 4);
    else if (starts || (bits & NO_FLUSH))
        scsi_end(command);
    else
        scsi_synchronize(command);
}

/* The medium cannot be removed anyway. */
void scsi_prevent_removal(struct scsi_command *command)
{
    bool conflicts = command->cdb[4] && (command->lun->denied & ACCESS_WRITE);

    scsi_end_with(command, conflicts ? SCSI_RESERVATION_CONFLICT : SCSI_GOOD);
}

struct unmap_range {
    uint64_t lba, blocks;
};

/* Takes the range from the command's budget of blocks, or ends the command and returns false. */
static bool take_range(struct scsi_command *command, unsigned index, struct unmap_range *range)
{
    size_t at = UNMAP_HEADER_BYTES + index * UNMAP_RANGE_BYTES;
    uint8_t data[UNMAP_RANGE_BYTES];

    scsi_copy_data(command, data, at, sizeof(data));
    *range = (struct unmap_range){get_be(data, 8), get_be(data + 8, 4)};
    if (!range_fits(range->lba, range->blocks, capacity_of(command->lun))) {
        scsi_fail(command, SENSE_OUT_OF_RANGE);
        return false;
    }
    if (range->blocks > command->budget) {
        scsi_fail_parameter(command, at + 8);
        return false;
    }
    command->budget -= range->blocks;
    return true;
}

/* Each range is checked again as it is used, since the guest can change the list. */
static void unmap_next(struct scsi_command *command)
{
    struct unmap_range range = {0};

    while (command->progress && !range.blocks)
        if (!take_range(command, --command->progress, &range))
            return;
    if (range.blocks)
        scsi_submit(command, BDEV_DISCARD, 0, range.lba, range.blocks, unmap_next);
    else
        scsi_end(command);
}

void scsi_unmap(struct scsi_command *command)
{
    uint64_t bytes = get_be(command->cdb + 7, 2);
    uint64_t budget = UNMAP_BYTES_MAX >> command->lun->block_shift;
    uint8_t header[UNMAP_HEADER_BYTES];
    struct unmap_range range;

    if (!scsi_take_data(command, bytes))
        return;
    if (bytes < sizeof(header)) {
        if (bytes)
            scsi_fail(command, SENSE_LIST_LENGTH);
        else
            scsi_end(command);
        return;
    }
    scsi_copy_data(command, header, 0, sizeof(header));
    command->progress = MIN(get_be(header + 2, 2), bytes - sizeof(header)) / UNMAP_RANGE_BYTES;
    if (command->progress > UNMAP_RANGES_MAX) {
        scsi_fail_parameter(command, 2);
        return;
    }
    command->budget = budget;
    for (unsigned i = 0; i < command->progress; i++)
        if (!take_range(command, i, &range))
            return;
    command->budget = budget;
    unmap_next(command);
}
