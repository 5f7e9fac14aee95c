/*
 * The records: one for each bdev, drive, split, store, limit, controller, LUN and setting that the
 * daemon is meant to have, whether or not it has it now. They are what is saved, restored, retried
 * and forgotten. With the control lock; a pointer is good until that is next given up, or for as
 * long as the record is `opening`.
 *
 * A volume is in its store's catalog, and has no record.
 */
#pragma once

#include <uuid/uuid.h>

#include "base/error.h"
#include "target/objects/kind.h"

enum record_status {
    RECORD_OPEN,
    RECORD_MISSING,
    RECORD_FORESEEN, /* a call of the configuration file that is yet to be made. It is not saved */
};

struct record {
    const struct record_kind *kind;
    json_t *spec;             /* never changed in place */
    char store[UUID_STR_LEN]; /* that which its bdev is a volume of, or is built on one of; or "" */
    enum record_status status;

    /* While it is missing. */
    struct error failure; /* its code is 0 before the first try */
    bool opening;         /* a try is under way */
    uint64_t rest_until_ns, tried_in_pass;

    uint64_t age; /* the older, the lower */
    uint64_t seen_in_sync;
    struct subject *subject;
    TAILQ_ENTRY(record) link, role_link, awaited_link, subject_link;
};

TAILQ_HEAD(record_list, record);

struct subject {
    enum subject_type type;
    const char *name;
    struct record_list records;
};

/*
 * These list all saved records, the oldest first; the same by role; and the missing or foreseen
 * ones by role.
 */
extern struct record_list all_records, records[ROLES], awaited[ROLES];

/* This counts the records that name a block device by its identity. */
extern unsigned records_with_identity;

/* This grows whenever an object goes, goes missing or comes back. */
extern uint64_t objects_epoch;

#define records_foreach(record) TAILQ_FOREACH (record, &all_records, link)
#define missing_foreach(record)                                                                    \
    for (int role_ = 0; role_ < ROLES; role_++)                                                    \
        TAILQ_FOREACH (record, &awaited[role_], awaited_link)                                      \
            if ((record)->status == RECORD_MISSING)

/* Returns the subject, or NULL if it has no records. */
struct subject *subject_find(enum subject_type type, const char *name);
struct record *record_with_role(enum subject_type type, const char *name, enum role role);
/* Returns the one that a record with this spec would replace, or NULL. */
struct record *record_find(const struct record_kind *kind, const json_t *spec);

struct record *record_add(const struct record_kind *kind, json_t *spec, enum record_status status);
void record_set_status(struct record *record, enum record_status status);
void record_set_spec(struct record *record, json_t *spec);
void record_free(struct record *record);
/* Frees all that have this status. */
void records_clear(enum record_status status);

const char *record_name(const struct record *record);
/* Returns the name of the bdev that it is on, or "". */
const char *record_bdev(const struct record *record);
/* Returns whether a missing record, other than a store's, is on the bdev of this name. */
bool bdev_is_needed(const char *name);
/*
 * Returns whether a missing or foreseen record would export or split it, or keeps its store closed.
 */
bool bdev_is_promised(const char *name);

/*
 * Returns the record that makes the bdev of this name: its own, its split's or its drive's. With
 * none, it returns NULL.
 */
struct record *record_providing(const char *bdev_name);
/* Returns the record of the store with this UUID, open or closed, or NULL. */
struct record *record_of_store(const char *uuid);
/* Returns the record that `record` directly depends on for its bdev, or NULL. */
struct record *record_below(const struct record *record);
/* Returns the lowest missing record that it depends on, or NULL. */
struct record *record_cause(const struct record *record);
/* Returns whether it is missing only as a store that was closed is. Nobody is told of those. */
bool record_is_dormant(const struct record *record);
