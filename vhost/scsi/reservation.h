/*
 * The persistent reservations of one disk (SPC-4, 5.13), as a plain value. Any thread may use this.
 */
#pragma once

#include "base/name.h"

#define REGISTRANTS_MAX 64

enum scsi_access {
    ACCESS_READ = 1,   /* conflicts with another's exclusive-access reservation */
    ACCESS_WRITE = 2,  /* conflicts with any reservation of another's */
    ACCESS_MODIFY = 4, /* changes blocks, so write protection applies */
};

enum reservation_action {
    ACTION_REGISTER,
    ACTION_RESERVE,
    ACTION_RELEASE,
    ACTION_CLEAR,
    ACTION_PREEMPT,
    ACTION_PREEMPT_AND_ABORT,
    ACTION_REGISTER_ANYWAY,
};

enum reservation_type {
    UNRESERVED = 0,
    WRITE_EXCLUSIVE = 1,
    EXCLUSIVE_ACCESS = 3,
    WRITE_EXCLUSIVE_REGISTRANTS = 5,
    EXCLUSIVE_ACCESS_REGISTRANTS = 6,
    WRITE_EXCLUSIVE_ALL = 7,
    EXCLUSIVE_ACCESS_ALL = 8,
};

/* These two are stored as they lie in memory, so their layout is fixed. Unused bytes are 0. */
struct registrant {
    uint64_t key; /* never 0 */
    char initiator[NAME_BYTES];
};

struct reservations {
    uint32_t generation;
    uint8_t type;
    uint8_t holder; /* an index, for a type that has one holder; else 0 */
    uint16_t count;
    struct registrant registrants[REGISTRANTS_MAX];
};

static inline size_t reservations_bytes(const struct reservations *state)
{
    return offsetof(struct reservations, registrants) + state->count * sizeof(struct registrant);
}

static inline bool reservation_type_is_valid(unsigned type)
{
    return type == WRITE_EXCLUSIVE || type == EXCLUSIVE_ACCESS ||
           (type >= WRITE_EXCLUSIVE_REGISTRANTS && type <= EXCLUSIVE_ACCESS_ALL);
}

/* Returns whether the registrant with this index holds the reservation. */
static inline bool reservation_is_held_by(const struct reservations *state, int index)
{
    return state->type >= WRITE_EXCLUSIVE_ALL || (state->type && state->holder == index);
}

/* Returns the kinds of access, as enum scsi_access, that conflict for this initiator. */
unsigned reservations_deny(const struct reservations *state, const char *initiator);
/* Returns the initiator's index among the registrants, or -1. */
int reservations_find(const struct reservations *state, const char *initiator);

/* Beside these, a change can result in an enum scsi_sense. */
enum {
    CHANGE_ACCEPTED = 0,
    CHANGE_CONFLICT = -1,
    CHANGE_BAD_TYPE = -2,
    CHANGE_BAD_KEY = -3
};

struct reservation_change {
    enum reservation_action action;
    unsigned type; /* with the scope, which must be 0, in its high bits */
    uint64_t key, action_key;
    const char *initiator;
    int self; /* the initiator's index, or -1 */
};

/* Applies a change, and returns one of those results. After a refusal, `state` is to be dropped. */
int reservations_change(struct reservations *state, const struct reservation_change *change);
