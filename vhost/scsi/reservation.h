/* The persistent reservations of one disk (SPC-4, 5.13), as a plain value. Any thread. */
#pragma once

#include "base/name.h"

#define REGISTRANTS_MAX 64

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

/* `index` is a registrant's. */
static inline bool reservation_is_held_by(const struct reservations *state, int index)
{
    return state->type >= WRITE_EXCLUSIVE_ALL || (state->type && state->holder == index);
}

/* The kinds of access, as enum scsi_access, that conflict for this initiator. */
unsigned reservations_deny(const struct reservations *state, const char *initiator);
