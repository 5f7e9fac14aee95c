#include "vhost/scsi/reservation.h"

#include <string.h>

#include "vhost/scsi/wire.h"

int reservations_find(const struct reservations *state, const char *initiator)
{
    for (int i = 0; i < state->count; i++)
        if (strcmp(state->registrants[i].initiator, initiator) == 0)
            return i;
    return -1;
}

unsigned reservations_deny(const struct reservations *state, const char *initiator)
{
    int index = reservations_find(state, initiator);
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

static int set_key(struct reservations *state, const struct reservation_change *change)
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
    return CHANGE_ACCEPTED;
}

/* 5.13.11.4. */
static int preempt(struct reservations *state, const struct reservation_change *change)
{
    uint64_t victim = change->action_key;
    bool takes_over = state->type >= WRITE_EXCLUSIVE_ALL
                          ? !victim
                          : state->type && state->registrants[state->holder].key == victim;
    bool found = false;

    if (!victim && !takes_over)
        return CHANGE_BAD_KEY;
    if (takes_over && !reservation_type_is_valid(change->type))
        return CHANGE_BAD_TYPE;
    for (int i = state->count; i-- > 0;) {
        if (victim && state->registrants[i].key != victim)
            continue;
        found = true;
        if (i != change->self || !takes_over)
            unregister(state, i);
    }
    if (takes_over)
        reserve(state, change->type, reservations_find(state, change->initiator));
    return found ? CHANGE_ACCEPTED : CHANGE_CONFLICT;
}

int reservations_change(struct reservations *state, const struct reservation_change *change)
{
    bool registers = change->action == ACTION_REGISTER || change->action == ACTION_REGISTER_ANYWAY;
    uint64_t own_key = change->self < 0 ? 0 : state->registrants[change->self].key;
    bool holds = reservation_is_held_by(state, change->self);

    if ((!own_key && !registers) ||
        (change->key != own_key && change->action != ACTION_REGISTER_ANYWAY))
        return CHANGE_CONFLICT;
    if (change->action == ACTION_RESERVE) {
        if (!reservation_type_is_valid(change->type))
            return CHANGE_BAD_TYPE;
        if (state->type && (!holds || state->type != change->type))
            return CHANGE_CONFLICT;
        reserve(state, change->type, change->self);
        return CHANGE_ACCEPTED;
    }
    if (change->action == ACTION_RELEASE) {
        if (holds && state->type != change->type)
            return SENSE_INVALID_RELEASE;
        if (holds)
            reserve(state, UNRESERVED, 0);
        return CHANGE_ACCEPTED;
    }
    state->generation++;
    if (change->action == ACTION_CLEAR) {
        state->count = 0;
        reserve(state, UNRESERVED, 0);
        return CHANGE_ACCEPTED;
    }
    return registers ? set_key(state, change) : preempt(state, change);
}
