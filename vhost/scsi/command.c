/* A command's way from the transport to its operation, and back. */
#include "vhost/scsi/command.h"

#include "base/iov.h"
#include "vhost/scsi/barrier.h"

static ALWAYS_INLINE void end(struct scsi_command *command)
{
    if (likely(command->lun)) {
        LIST_REMOVE(command, active);
        if (unlikely(command->role == ROLE_OWNER)) {
            barrier_lift(&command->barrier);
            return;
        }
        if (unlikely(command->role == ROLE_AWAITED))
            barrier_count_down(lane_of(command->lun));
    }
    command->done(command);
}

void scsi_end(struct scsi_command *command)
{
    if (command->lun && lane_of(command->lun)->borrower == command)
        scsi_return_buffer(lane_of(command->lun));
    end(command);
}

void scsi_end_with(struct scsi_command *command, enum scsi_status status)
{
    command->result.status = status;
    command->result.transferred = 0;
    scsi_end(command);
}

void scsi_overrun(struct scsi_command *command)
{
    command->result = (struct scsi_result){.response = SCSI_OVERRUN};
    scsi_end(command);
}

void scsi_reply(struct scsi_command *command, const void *data, size_t bytes, uint64_t allocation)
{
    bytes = MIN(bytes, allocation);
    if (bytes > command->in_bytes) {
        scsi_overrun(command);
        return;
    }
    command->result.transferred = iov_scatter(command->iov, command->iov_count, 0, data, bytes);
    scsi_end(command);
}

bool scsi_take_data(struct scsi_command *command, uint64_t bytes)
{
    if (bytes > command->out_bytes) {
        scsi_overrun(command);
        return false;
    }
    command->result.transferred = bytes;
    return true;
}

void scsi_copy_data(const struct scsi_command *command, void *to, size_t skip, size_t bytes)
{
    iov_gather(to, command->iov, command->iov_count, skip, bytes);
    compiler_barrier();
}

/* Returns whether a unit attention or a reservation has ended it. SAM-5 gives the order. */
static bool is_preempted(struct scsi_command *command)
{
    struct scsi_lun *lun = command->lun;
    bool conflicts = lun->denied & command->operation->traits & (ACCESS_READ | ACCESS_WRITE);
    enum scsi_sense attention =
        scsi_take_attention(lun, conflicts ? ATTENTION_RESERVATION_PREEMPTED : ATTENTIONS);

    if (attention)
        scsi_fail(command, attention);
    else if (conflicts)
        scsi_end_with(command, SCSI_RESERVATION_CONFLICT);
    return attention || conflicts;
}

/* Makes a decoded command active, checks it and runs it. */
static void admit(struct scsi_command *command)
{
    const struct scsi_operation *operation = command->operation;
    struct scsi_lun *lun = command->lun;

    if (lun)
        LIST_INSERT_HEAD(&lane_of(lun)->active, command, active);
    if (!(operation->traits & ALWAYS)) {
        if (!lun) {
            scsi_fail(command, SENSE_NO_LUN);
            return;
        }
        if (is_preempted(command))
            return;
    }

    unsigned reserved = scsi_find_reserved_bits(operation, command->cdb);
    if (!scsi_supports(lun, operation))
        scsi_fail(command, SENSE_INVALID_OPCODE);
    else if (reserved)
        scsi_fail_field(command, reserved);
    else if (lun && (lun->denied & operation->traits & ACCESS_MODIFY))
        scsi_fail(command, lun->disk->modes.write_protected ? SENSE_SOFTWARE_PROTECTED
                                                            : SENSE_WRITE_PROTECTED);
    else if (lun && (operation->traits & HAS_RANGE) &&
             (command->lba >= capacity_of(lun) ||
              !range_fits(command->lba, command->blocks, capacity_of(lun))))
        scsi_fail(command, SENSE_OUT_OF_RANGE);
    else
        operation->run(command);
}

static ALWAYS_INLINE void decode_range(struct scsi_command *command, unsigned bytes)
{
    const uint8_t *cdb = command->cdb;

    if (bytes == 6) {
        command->lba = get_be(cdb + 1, 3) & 0x1fffff;
        command->blocks = cdb[4] ?: 256;
    } else if (bytes == 16) {
        command->lba = get_be(cdb + 2, 8);
        command->blocks = get_be(cdb + 10, 4);
    } else {
        command->lba = get_be(cdb + 2, 4);
        command->blocks = bytes == 10 ? get_be(cdb + 7, 2) : get_be(cdb + 6, 4);
    }
}

static void admit_owner(struct scsi_barrier *barrier)
{
    admit(command_of_barrier(barrier));
}

static void end_owner(struct scsi_barrier *barrier)
{
    command_of_barrier(barrier)->done(command_of_barrier(barrier));
}

static void route(struct scsi_command *command)
{
    unsigned traits = command->operation->traits;
    struct scsi_lun *lun = command->lun;
    struct scsi_lane *lane = lane_of(lun);

    command->lba = 0;
    command->blocks = traits & ANY_RANGE ? UINT64_MAX : 0;
    if (traits & HAS_RANGE)
        decode_range(command, cdb_bytes(command->cdb[0]));
    if (traits & BYTE_LENGTH)
        command->blocks &= UINT8_MAX;
    if ((traits & ZERO_TO_END) && !command->blocks && command->lba < capacity_of(lun))
        command->blocks = capacity_of(lun) - command->lba;

    /* An isolated LUN can change nothing, so it has no cause to hold up the others. */
    if ((traits & (HOLDS_RANGE | HOLDS_DISK)) && !is_isolated(lun)) {
        command->role = ROLE_OWNER;
        command->barrier = (struct scsi_barrier){
            .lun = lun,
            .scope = traits & HOLDS_DISK ? SCOPE_DISK : SCOPE_RANGE,
            .lba = command->lba,
            .blocks = command->blocks,
            .unthrottle = command->io.unthrottle,
            .held = admit_owner,
            .lifted = end_owner,
        };
        barrier_raise(&command->barrier);
    } else if (lane->barrier && barrier_covers(lane->barrier, command)) {
        command->step = admit;
        STAILQ_INSERT_TAIL(&lane->blocked, command, waiting);
    } else {
        admit(command);
    }
}

static __attribute__((noinline)) void execute_fully(const struct scsi_target *target,
                                                    struct scsi_command *command)
{
    command->result = (struct scsi_result){.response = target ? SCSI_DELIVERED : SCSI_NO_TARGET};
    command->target = target;
    command->operation = scsi_find_operation(command->cdb);
    if (command->lun)
        route(command);
    else if (target)
        admit(command);
    else
        command->done(command);
}

static __attribute__((noinline)) void end_unusually(struct scsi_command *command)
{
    if (command->io.status)
        scsi_fail_io(command);
    else
        end(command);
}

static void plain_io_done(struct bdev_io *io)
{
    struct scsi_command *command = container_of(io, struct scsi_command, io);

    if (unlikely(io->status) || unlikely(command->role != ROLE_PLAIN)) {
        end_unusually(command);
        return;
    }
    LIST_REMOVE(command, active);
    command->done(command);
}

/* Starts a read or a write with nothing unusual about it, as execute_fully() would. */
static ALWAYS_INLINE bool start_plain(struct scsi_command *command, enum bdev_op op, unsigned size)
{
    const struct scsi_lun *lun = command->lun;
    struct scsi_lane *lane = lane_of(lun);
    const uint8_t *cdb = command->cdb;
    struct bdev_io *io = &command->io;
    bool writes = op == BDEV_WRITE;

    decode_range(command, size);

    uint64_t bytes = command->blocks << lun->block_shift;
    if (unlikely(lane->barrier || load_relaxed(&lun->attentions) ||
                 (lun->denied & (writes ? ACCESS_WRITE | ACCESS_MODIFY : ACCESS_READ)) ||
                 (cdb[1] & ~(writes ? CDB_FUA : 0)) || cdb[size == 10 ? 6 : 14] || cdb[size - 1] ||
                 bytes != (writes ? command->out_bytes : command->in_bytes) ||
                 bytes - 1 >= SCSI_TRANSFER_BYTES_MAX || command->lba >= capacity_of(lun)))
        return false;

    LIST_INSERT_HEAD(&lane->active, command, active);
    command->result = (struct scsi_result){.transferred = bytes};
    io->op = op;
    io->flags = writes ? lun->write_flags | (cdb[1] ? BDEV_FUA : 0) : 0;
    io->iov = command->iov;
    io->iov_count = command->iov_count;
    io->offset = command->lba << lun->block_shift;
    io->length = bytes; /* the bdev checks where it ends */
    io->done = plain_io_done;
    bdev_submit(lun_bdev(lun), io);
    return true;
}

void scsi_execute(const struct scsi_port *port, uint8_t target_number, unsigned lun,
                  struct scsi_command *command)
{
    const struct scsi_target *target = scsi_find_target(port, target_number);
    uint8_t opcode = command->cdb[0];

    command->lun = scsi_find_lun(target, lun);
    command->role = ROLE_PLAIN;
    if (likely(command->lun) &&
        (opcode == OP_READ_10    ? start_plain(command, BDEV_READ, 10)
         : opcode == OP_WRITE_10 ? start_plain(command, BDEV_WRITE, 10)
         : opcode == OP_READ_16  ? start_plain(command, BDEV_READ, 16)
                                 : opcode == OP_WRITE_16 && start_plain(command, BDEV_WRITE, 16)))
        return;
    execute_fully(target, command);
}
