/*
 * The operations whose data the daemon must look at. They go through their range in pieces the
 * size of their lane's buffer, and `progress` counts the blocks that are done.
 */
#include "vhost/scsi/command.h"

#define SAME_UNMAP 0x08
#define SAME_NO_DATA 0x01
#define SLICE_BYTES 512 /* of the initiator's data, on the stack; it divides any block */

enum byte_check {
    CHECK_MEDIUM,
    CHECK_DATA,
    CHECK_RESERVED,
    CHECK_ONE_BLOCK
};

/* A loop, since a borrower can return the buffer from within its step. */
static void lend(struct scsi_lane *lane)
{
    if (lane->lending)
        return;
    lane->lending = true;
    while (!lane->borrower && (lane->borrower = STAILQ_FIRST(&lane->borrowers))) {
        STAILQ_REMOVE_HEAD(&lane->borrowers, waiting);
        lane->borrower->step(lane->borrower);
    }
    lane->lending = false;
    lane_watch(lane);
}

void scsi_borrow_buffer(struct scsi_command *command, scsi_step *next)
{
    struct scsi_lane *lane = lane_of(command->lun);

    command->step = next;
    command->progress = 0;
    STAILQ_INSERT_TAIL(&lane->borrowers, command, waiting);
    lend(lane);
}

void scsi_return_buffer(struct scsi_lane *lane)
{
    lane->borrower = NULL;
    lend(lane);
}

static uint64_t bytes_of(const struct scsi_command *command, uint64_t blocks)
{
    return blocks << command->lun->block_shift;
}

/* Reads or writes the piece at `progress`, or ends the command when there is none. */
static void move_piece(struct scsi_command *command, enum bdev_op op, unsigned flags,
                       scsi_step *next)
{
    uint64_t blocks = MIN(command->blocks - command->progress, compare_blocks_max(command->lun));

    if (!blocks) {
        scsi_end(command);
        return;
    }
    command->piece = (struct iovec){lane_of(command->lun)->buffer, bytes_of(command, blocks)};
    command->io.iov = &command->piece;
    command->io.iov_count = 1;
    scsi_submit(command, op, flags, command->lba + command->progress, blocks, next);
}

static void advance(struct scsi_command *command)
{
    command->progress += command->piece.iov_len >> command->lun->block_shift;
}

/* Ends the command unless the piece equals its data, which repeats every `period` bytes. */
static bool piece_matches(struct scsi_command *command, uint64_t period)
{
    const uint8_t *piece = command->piece.iov_base;
    uint8_t slice[SLICE_BYTES];

    for (size_t at = 0; at < command->piece.iov_len; at += sizeof(slice)) {
        size_t skip = (bytes_of(command, command->progress) + at) % period, same = 0;

        scsi_copy_data(command, slice, skip, sizeof(slice));
        if (memcmp(slice, piece + at, sizeof(slice)) == 0)
            continue;
        while (slice[same] == piece[at + same])
            same++;
        scsi_fail_compare(command, skip + same);
        return false;
    }
    return true;
}

static enum byte_check byte_check_of(const struct scsi_command *command)
{
    return command->cdb[1] >> 1 & 0x03;
}

static scsi_step verify_next;

static void verify_piece(struct scsi_command *command)
{
    enum byte_check check = byte_check_of(command);

    if (check != CHECK_MEDIUM &&
        !piece_matches(command, bytes_of(command, check == CHECK_DATA ? command->blocks : 1)))
        return;
    advance(command);
    verify_next(command);
}

static void verify_next(struct scsi_command *command)
{
    move_piece(command, BDEV_READ, 0, verify_piece);
}

static void verify_range(struct scsi_command *command)
{
    scsi_borrow_buffer(command, verify_next);
}

void scsi_verify(struct scsi_command *command)
{
    enum byte_check check = byte_check_of(command);
    uint64_t sent = check == CHECK_DATA ? command->blocks : check && command->blocks;

    if (check == CHECK_RESERVED)
        scsi_fail_field(command, 1);
    else if (bytes_of(command, command->blocks) > SCSI_TRANSFER_BYTES_MAX)
        scsi_fail_length(command);
    else if (scsi_take_data(command, bytes_of(command, sent)))
        verify_range(command);
}

void scsi_write_and_verify(struct scsi_command *command)
{
    if (scsi_map_data(command, BDEV_WRITE))
        scsi_submit(command, BDEV_WRITE, BDEV_FUA, command->lba, command->blocks, verify_range);
}

static void write_if_equal(struct scsi_command *command)
{
    size_t bytes = command->piece.iov_len;

    if (!piece_matches(command, bytes))
        return;
    scsi_copy_data(command, command->piece.iov_base, bytes, bytes);
    move_piece(command, BDEV_WRITE, scsi_write_flags(command), scsi_end);
}

static void read_to_compare(struct scsi_command *command)
{
    move_piece(command, BDEV_READ, 0, write_if_equal);
}

void scsi_compare_and_write(struct scsi_command *command)
{
    /* With any other amount of data, it is unclear where its second half starts. */
    if (command->blocks > compare_blocks_max(command->lun) ||
        command->out_bytes != 2 * bytes_of(command, command->blocks))
        scsi_fail_field(command, 13);
    else if (scsi_take_data(command, command->out_bytes))
        scsi_borrow_buffer(command, read_to_compare);
}

static scsi_step or_next;

static void or_written(struct scsi_command *command)
{
    advance(command);
    or_next(command);
}

static void or_piece(struct scsi_command *command)
{
    uint8_t *piece = command->piece.iov_base, slice[SLICE_BYTES];

    for (size_t at = 0; at < command->piece.iov_len; at += sizeof(slice)) {
        scsi_copy_data(command, slice, bytes_of(command, command->progress) + at, sizeof(slice));
        for (size_t i = 0; i < sizeof(slice); i++)
            piece[at + i] |= slice[i];
    }
    move_piece(command, BDEV_WRITE, scsi_write_flags(command), or_written);
}

static void or_next(struct scsi_command *command)
{
    move_piece(command, BDEV_READ, 0, or_piece);
}

void scsi_or_write(struct scsi_command *command)
{
    if (scsi_map_data(command, BDEV_WRITE))
        scsi_borrow_buffer(command, or_next);
}

static void write_zeroes(struct scsi_command *command)
{
    unsigned flags =
        command->lun->write_flags | (command->cdb[1] & SAME_UNMAP ? BDEV_MAY_UNMAP : 0);

    scsi_submit(command, BDEV_WRITE_ZEROES, flags, command->lba, command->blocks, scsi_end);
}

static void same_written(struct scsi_command *command)
{
    advance(command);
    move_piece(command, BDEV_WRITE, command->lun->write_flags, same_written);
}

/* The range must read as the block afterwards, so only zeros can be unmapped. */
static void spread_block(struct scsi_command *command)
{
    struct scsi_lane *lane = lane_of(command->lun);
    size_t block = bytes_of(command, 1);
    uint8_t *buffer = lane->buffer;

    scsi_copy_data(command, buffer, 0, block);
    if (!buffer[0] && memcmp(buffer, buffer + 1, block - 1) == 0) {
        scsi_return_buffer(lane);
        write_zeroes(command);
        return;
    }
    for (size_t at = block; at < MIN(LANE_BUFFER_BYTES, bytes_of(command, command->blocks));
         at += block)
        memcpy(buffer + at, buffer, block);
    move_piece(command, BDEV_WRITE, command->lun->write_flags, same_written);
}

void scsi_write_same(struct scsi_command *command)
{
    uint64_t sent = command->cdb[1] & SAME_NO_DATA ? 0 : bytes_of(command, 1);

    if (bytes_of(command, command->blocks) > SAME_BYTES_MAX)
        scsi_fail_length(command);
    else if (command->out_bytes > sent)
        scsi_fail_field(command, 1);
    else if (!sent)
        write_zeroes(command);
    else if (scsi_take_data(command, sent))
        scsi_borrow_buffer(command, spread_block);
}
