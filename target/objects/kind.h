/*
 * The kinds of record. A spec has the parameters of the method that makes the object, so the kinds
 * are also all that turns SPDK's lists of calls into records, and back. Any thread may use this.
 */
#pragma once

#include <jansson.h>

#include "base/util.h"

/* What a record is, or is part of. Records of one subject are brought up to date together. */
enum subject_type {
    SUBJECT_DAEMON,
    SUBJECT_CLUSTER,
    SUBJECT_GROUP,
    SUBJECT_DRIVE,
    SUBJECT_BDEV,
    SUBJECT_CONTROLLER,
};

extern const char *const subject_names[];

/* Records are restored by role, in this order, but those from PROVIDER to CLOSED together. */
enum role {
    ROLE_SETTING,
    ROLE_PROVIDER, /* it is its subject, and has under it only a cluster or its children */
    ROLE_SPLIT,
    ROLE_STORE,
    ROLE_SALVAGE,
    ROLE_CLOSED, /* a store that is to stay closed */
    ROLE_LIMIT,
    ROLE_BLK,
    ROLE_SCSI,
    ROLE_LUN,
    ROLE_SOCKET, /* of a SCSI controller */
    ROLE_COALESCING,
    ROLES,
};

struct record_kind {
    const char *name; /* in the state file: it must never change */
    enum role role;
    enum subject_type subject;
    const char *subject_key; /* the member of the spec that names the subject */
    const char *open;        /* the method that makes it from a spec; NULL for ROLE_CLOSED */
    const char *close;       /* the method that removes it, given `subject_key` and `keys` */
    const char *bdev_key;    /* the member that names the bdev which it is on */
    const char *keys[2];     /* the members that tell it from others of its kind and subject */
    const char *defaults;    /* JSON. For a kind that is set, not made: what takes it back */
    /* Optional. The member that names a group or a cluster that it needs. */
    const char *shared_key;
    enum subject_type shared;
    /* Optional. The member that lists the bdevs which a provider is made of, and waits for. */
    const char *children_key;
    const struct record_kind *next;
};

/* A constructor calls this to add a kind. */
void kind_register(struct record_kind *kind);

/* These return NULL when there is none. */
const struct record_kind *kind_named(const char *name);
const struct record_kind *kind_opened_by(const char *method, const json_t *params);
const struct record_kind *kind_closed_by(const char *method);

/* Returns the subsystem under which SPDK's configuration has the kind. */
const char *kind_subsystem(const struct record_kind *kind);
/* Returns whether its bdev can then hold no store that is open. */
bool kind_takes_bdev(const struct record_kind *kind);

/* Returns a member of a spec, or "" unless that is a string. `key` may be NULL. */
static inline const char *spec_text(const json_t *spec, const char *key)
{
    return (key ? json_string_value(json_object_get(spec, key)) : NULL) ?: "";
}
