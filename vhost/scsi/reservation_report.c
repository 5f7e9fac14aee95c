/* PERSISTENT RESERVE IN. */
#include "vhost/scsi/command.h"
#include "vhost/scsi/store.h"

#define HEADER_BYTES 8
#define STATUS_BYTES 48

static const struct reservations *state_of(const struct scsi_command *command)
{
    return &command->lun->disk->reservations;
}

static void reply(struct scsi_command *command, uint8_t *data, size_t list_bytes)
{
    put_be(data, 4, state_of(command)->generation);
    put_be(data + 4, 4, list_bytes);
    scsi_reply(command, data, HEADER_BYTES + list_bytes, get_be(command->cdb + 7, 2));
}

void scsi_read_keys(struct scsi_command *command)
{
    const struct reservations *state = state_of(command);
    uint8_t data[HEADER_BYTES + 8 * REGISTRANTS_MAX];

    for (unsigned i = 0; i < state->count; i++)
        put_be(data + HEADER_BYTES + 8 * i, 8, state->registrants[i].key);
    reply(command, data, 8 * state->count);
}

void scsi_read_reservation(struct scsi_command *command)
{
    const struct reservations *state = state_of(command);
    uint8_t data[HEADER_BYTES + 16] = {0};

    if (state->type < WRITE_EXCLUSIVE_ALL)
        put_be(data + HEADER_BYTES, 8, state->registrants[state->holder].key);
    data[HEADER_BYTES + 13] = state->type;
    reply(command, data, state->type ? 16 : 0);
}

void scsi_report_capabilities(struct scsi_command *command)
{
    bool persists = scsi_store_is_open(); /* then always, whatever APTPL said */
    const uint8_t data[8] = {
        [1] = 8,
        [2] = 0x04 | persists, /* ALL_TG_PT, there being one; PTPL_C */
        [3] = 0xb0 | persists, /* TMV; commands that only read pass write exclusion; PTPL_A */
        [4] = 0xea,            /* all six types */
        [5] = 0x01,
    };

    scsi_reply(command, data, sizeof(data), get_be(command->cdb + 7, 2));
}

void scsi_read_full_status(struct scsi_command *command)
{
    static const uuid_t no_space;
    const struct reservations *state = state_of(command);
    uint8_t data[HEADER_BYTES + STATUS_BYTES * REGISTRANTS_MAX] = {0};

    for (int i = 0; i < state->count; i++) {
        uint8_t *entry = data + HEADER_BYTES + STATUS_BYTES * i;

        put_be(entry, 8, state->registrants[i].key);
        if (reservation_is_held_by(state, i))
            put_be(entry + 12, 2, 0x0100 | state->type);
        put_be(entry + 18, 2, 1); /* the relative target port */
        put_be(entry + 20, 4, 24);
        entry[24] = 0x06; /* virtio has no kind of TransportID, so this is SAS's */
        scsi_make_naa(entry + 28, no_space, state->registrants[i].initiator);
    }
    reply(command, data, STATUS_BYTES * state->count);
}
