/*
 * PERSISTENT RESERVE OUT. It runs under a barrier across the disk, so that nobody has a command
 * under way: there is nothing left to abort, and no write of a loser's can land later. It works on
 * a copy of the state, which takes effect only once it has been saved.
 */
#include "vhost/scsi/reservation.h"

#include "base/log.h"
#include "vhost/scsi/command.h"
#include "vhost/scsi/store.h"

#define LIST_BYTES 24
#define LIST_FLAGS 20
#define FLAG_PERSIST 0x01
#define FLAG_OTHER_INITIATORS 0x08

/* Beside these, a change can result in an enum scsi_sense. */
enum {
    ACCEPTED = 0,
    CONFLICT = -1,
    BAD_TYPE = -2,
    BAD_KEY = -3
};

struct change {
    enum reservation_action action;
    unsigned type; /* with the scope, which must be 0, in its high bits */
    uint64_t key, action_key;
    const char *initiator;
    int self; /* the initiator's index, or -1 */
};

static int find(const struct reservations *state, const char *initiator)
{
    for (int i = 0; i < state->count; i++)
        if (strcmp(state->registrants[i].initiator, initiator) == 0)
            return i;
    return -1;
}

unsigned reservations_deny(const struct reservations *state, const char *initiator)
{
    int index = find(state, initiator);
    unsigned type = state->type;

    if (!type || (index >= 0 && (type >= WRITE_EXCLUSIVE_REGISTRANTS || index == state->holder)))
        return 0;
    if (type == WRITE_EXCLUSIVE || type == WRITE_EXCLUSIVE_REGISTRANTS ||
        type == WRITE_EXCLUSIVE_ALL)
        return ACCESS_WRITE;
    return ACCESS_READ | ACCESS_WRITE;
}

static void reserve(struct reservations *state, unsigned type, int holder)
{
    state->type = type;
    state->holder = type && type < WRITE_EXCLUSIVE_ALL ? holder : 0;
}

static void unregister(struct reservations *state, int index)
{
    if (state->type >= WRITE_EXCLUSIVE_ALL ? state->count == 1 : state->holder == index)
        reserve(state, UNRESERVED, 0);
    if (state->holder > index)
        state->holder--;
    state->count--;
    memmove(&state->registrants[index], &state->registrants[index + 1],
            (state->count - index) * sizeof(struct registrant));
}

static int set_key(struct reservations *state, const struct change *change)
{
    if (change->self >= 0 && change->action_key) {
        state->registrants[change->self].key = change->action_key;
    } else if (change->self >= 0) {
        unregister(state, change->self);
    } else if (change->action_key) {
        if (state->count == REGISTRANTS_MAX)
            return SENSE_TOO_MANY_REGISTRANTS;

        struct registrant *added = &state->registrants[state->count++];
        *added = (struct registrant){change->action_key};
        memcpy(added->initiator, change->initiator, strnlen(change->initiator, NAME_BYTES - 1));
    }
    return ACCEPTED;
}

/* 5.13.11.4. */
static int preempt(struct reservations *state, const struct change *change)
{
    uint64_t victim = change->action_key;
    bool takes_over = state->type >= WRITE_EXCLUSIVE_ALL
                          ? !victim
                          : state->type && state->registrants[state->holder].key == victim;
    bool found = false;

    if (!victim && !takes_over)
        return BAD_KEY;
    if (takes_over && !reservation_type_is_valid(change->type))
        return BAD_TYPE;
    for (int i = state->count; i-- > 0;) {
        if (victim && state->registrants[i].key != victim)
            continue;
        found = true;
        if (i != change->self || !takes_over)
            unregister(state, i);
    }
    if (takes_over)
        reserve(state, change->type, find(state, change->initiator));
    return found ? ACCEPTED : CONFLICT;
}

static int propose(struct reservations *state, const struct change *change)
{
    bool registers = change->action == ACTION_REGISTER || change->action == ACTION_REGISTER_ANYWAY;
    uint64_t own_key = change->self < 0 ? 0 : state->registrants[change->self].key;
    bool holds = reservation_is_held_by(state, change->self);

    if ((!own_key && !registers) ||
        (change->key != own_key && change->action != ACTION_REGISTER_ANYWAY))
        return CONFLICT;
    if (change->action == ACTION_RESERVE) {
        if (!reservation_type_is_valid(change->type))
            return BAD_TYPE;
        if (state->type && (!holds || state->type != change->type))
            return CONFLICT;
        reserve(state, change->type, change->self);
        return ACCEPTED;
    }
    if (change->action == ACTION_RELEASE) {
        if (holds && state->type != change->type)
            return SENSE_INVALID_RELEASE;
        if (holds)
            reserve(state, UNRESERVED, 0);
        return ACCEPTED;
    }
    state->generation++;
    if (change->action == ACTION_CLEAR) {
        state->count = 0;
        reserve(state, UNRESERVED, 0);
        return ACCEPTED;
    }
    return registers ? set_key(state, change) : preempt(state, change);
}

/* Tells another initiator what the change has cost it. */
static void notify(struct scsi_lun *lun, enum reservation_action action)
{
    const struct reservations *old = &lun->disk->reservations, *new = &lun->disk->proposed;

    if (find(old, lun->port->name) < 0)
        return;
    if (find(new, lun->port->name) < 0)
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
                  disk->bdev->name);
    LIST_FOREACH (lun, &disk->luns, link)
        if (lun != command->lun)
            notify(lun, command->cdb[1]);
    memcpy(&disk->reservations, &disk->proposed, reservations_bytes(&disk->proposed));
    scsi_disk_update_access(disk);
    scsi_end(command);
}

static void carry_out(struct scsi_command *command, const struct change *change)
{
    struct scsi_disk *disk = command->lun->disk;
    struct reservations *old = &disk->reservations, *new = &disk->proposed;
    const size_t skip = offsetof(struct reservations, type);

    memcpy(new, old, reservations_bytes(old));

    int result = propose(new, change);
    command->io.status = 0;
    if (result == CONFLICT)
        scsi_end_with(command, SCSI_RESERVATION_CONFLICT);
    else if (result == BAD_TYPE)
        scsi_fail_field(command, 2);
    else if (result == BAD_KEY)
        scsi_fail_parameter(command, 8);
    else if (result != ACCEPTED)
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
        carry_out(command,
                  &(struct change){cdb[1], cdb[2], get_be(list, 8), get_be(list + 8, 8), initiator,
                                   find(&command->lun->disk->reservations, initiator)});
}
