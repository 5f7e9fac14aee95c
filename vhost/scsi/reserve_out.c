/*
 * PERSISTENT RESERVE OUT. It runs under a barrier across the disk, so that nobody has a command
 * under way: there is nothing left to abort, and no write of a loser's can land later. It works on
 * a copy of the state, which takes effect only once it has been saved.
 */
#include "base/log.h"
#include "vhost/scsi/command.h"
#include "vhost/scsi/store.h"

#define LIST_BYTES 24
#define LIST_FLAGS 20
#define FLAG_PERSIST 0x01
#define FLAG_OTHER_INITIATORS 0x08

/* Tells another initiator what the change has cost it. */
static void notify(struct scsi_lun *lun, enum reservation_action action)
{
    const struct reservations *old = &lun->disk->reservations, *new = &lun->disk->proposed;

    if (reservations_find(old, lun->port->name) < 0)
        return;
    if (reservations_find(new, lun->port->name) < 0)
        scsi_raise(lun, action == ACTION_CLEAR ? ATTENTION_RESERVATION_PREEMPTED
                                               : ATTENTION_REGISTRATION_PREEMPTED);
    else if (old->type && old->type != new->type &&
             (new->type || old->type >= WRITE_EXCLUSIVE_REGISTRANTS))
        scsi_raise(lun, ATTENTION_RESERVATION_RELEASED);
}

static void commit(struct scsi_command *command)
{
    struct scsi_disk *disk = command->lun->disk;
    struct scsi_lun *lun;

    if (command->io.status < 0) {
        scsi_fail(command, SENSE_INTERNAL_FAILURE);
        return;
    }
    if (!scsi_store_is_open() && !disk->reservations.count && disk->proposed.count)
        log_input("bdev '%s' has a SCSI registration, which a restart will lose, and any fence "
                  "with it; start the daemon with --state-dir",
                  disk->name);
    LIST_FOREACH (lun, &disk->luns, link)
        if (lun != command->lun)
            notify(lun, command->cdb[1]);
    memcpy(&disk->reservations, &disk->proposed, reservations_bytes(&disk->proposed));
    scsi_disk_update_access(disk);
    scsi_end(command);
}

static void carry_out(struct scsi_command *command, const struct reservation_change *change)
{
    struct scsi_disk *disk = command->lun->disk;
    struct reservations *old = &disk->reservations, *new = &disk->proposed;
    const size_t skip = offsetof(struct reservations, type);

    memcpy(new, old, reservations_bytes(old));

    int result = reservations_change(new, change);
    command->io.status = 0;
    if (result == CHANGE_CONFLICT)
        scsi_end_with(command, SCSI_RESERVATION_CONFLICT);
    else if (result == CHANGE_BAD_TYPE)
        scsi_fail_field(command, 2);
    else if (result == CHANGE_BAD_KEY)
        scsi_fail_parameter(command, 8);
    else if (result != CHANGE_ACCEPTED)
        scsi_fail(command, result);
    /* Clusters repeat their registrations every few seconds. The generation need not be kept. */
    else if (!scsi_store_is_open() ||
             memcmp((char *)old + skip, (char *)new + skip, reservations_bytes(new) - skip) == 0)
        commit(command);
    else
        scsi_store_save(command, commit);
}

void scsi_reserve_out(struct scsi_command *command)
{
    const uint8_t *cdb = command->cdb;
    const char *initiator = command->lun->port->name;
    bool registers = cdb[1] == ACTION_REGISTER || cdb[1] == ACTION_REGISTER_ANYWAY;
    uint64_t bytes = get_be(cdb + 5, 4);
    uint8_t list[LIST_BYTES] = {0};

    if (command->lun->port->migratable || is_isolated(command->lun)) {
        scsi_fail(command, SENSE_INVALID_OPCODE);
        return;
    }
    if (!scsi_take_data(command, bytes))
        return;
    scsi_copy_data(command, list, 0, MIN(bytes, sizeof(list)));
    if ((list[LIST_FLAGS] & FLAG_OTHER_INITIATORS) ||
        (registers && (list[LIST_FLAGS] & FLAG_PERSIST) && !scsi_store_is_open()))
        scsi_fail_parameter(command, LIST_FLAGS);
    else if (bytes != sizeof(list))
        scsi_fail(command, SENSE_LIST_LENGTH);
    else
        carry_out(command, &(struct reservation_change){
                               cdb[1], cdb[2], get_be(list, 8), get_be(list + 8, 8), initiator,
                               reservations_find(&command->lun->disk->reservations, initiator)});
}
