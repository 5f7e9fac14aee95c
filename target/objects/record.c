#include "target/objects/record.h"

#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/core/bdev.h"

/* A state file can describe a cycle. */
#define CHAIN_MAX (4 * BDEV_HEIGHTS)

struct record_list all_records = TAILQ_HEAD_INITIALIZER(all_records);
static uint64_t added;
struct record_list records[ROLES], awaited[ROLES];
unsigned records_with_identity;
uint64_t objects_epoch;
static void *subjects;            /* for tsearch() */
static json_t *needed, *promised; /* how many records, by the name of a bdev */

__attribute__((constructor)) static void init_lists(void)
{
    for (int role = 0; role < ROLES; role++) {
        TAILQ_INIT(&records[role]);
        TAILQ_INIT(&awaited[role]);
    }
}

static int compare_subjects(const void *left, const void *right)
{
    const struct subject *a = left, *b = right;

    return (int)a->type - (int)b->type ?: strcmp(a->name, b->name);
}

struct subject *subject_find(enum subject_type type, const char *name)
{
    struct subject **node = tfind(&(struct subject){type, name}, &subjects, compare_subjects);

    return node ? *node : NULL;
}

static struct subject *subject_for(enum subject_type type, const char *name)
{
    struct subject *subject = subject_find(type, name);

    if (subject)
        return subject;
    subject = must_alloc(sizeof(*subject) + strlen(name) + 1);
    *subject = (struct subject){type, memcpy(subject + 1, name, strlen(name))};
    TAILQ_INIT(&subject->records);
    ASSERT(tsearch(subject, &subjects, compare_subjects));
    return subject;
}

struct record *record_with_role(enum subject_type type, const char *name, enum role role)
{
    struct subject *subject = subject_find(type, name);
    struct record *record = NULL;

    if (subject)
        TAILQ_FOREACH (record, &subject->records, subject_link)
            if (record->kind->role == role)
                break;
    return record;
}

/* A number that is left out is 0. */
static bool same_member(const json_t *a, const json_t *b, const char *key)
{
    return !key || (json_integer_value(json_object_get(a, key)) ==
                        json_integer_value(json_object_get(b, key)) &&
                    strcasecmp(spec_text(a, key), spec_text(b, key)) == 0);
}

struct record *record_find(const struct record_kind *kind, const json_t *spec)
{
    struct subject *subject = subject_find(kind->subject, spec_text(spec, kind->subject_key));
    struct record *record = NULL;

    if (subject)
        TAILQ_FOREACH (record, &subject->records, subject_link)
            if (record->kind == kind && same_member(record->spec, spec, kind->keys[0]) &&
                same_member(record->spec, spec, kind->keys[1]))
                break;
    return record;
}

static void count(json_t **counts, const char *name, int change)
{
    json_int_t now = json_integer_value(json_object_get(*counts, name)) + change;

    *counts = *counts ?: json_object();
    if (now)
        json_object_set_new(*counts, name, json_integer(now));
    else
        json_object_del(*counts, name);
}

static void count_claims(const struct record *record, int change)
{
    const struct record_kind *kind = record->kind;

    if (record->status == RECORD_OPEN)
        return;
    if (kind_takes_bdev(kind) || kind->role == ROLE_CLOSED)
        count(&promised, record_bdev(record), change);
    /* A store's record opens only its own store, whatever its bdev's name comes to mean. */
    if (record->status == RECORD_MISSING && (kind_takes_bdev(kind) || kind->role == ROLE_LIMIT))
        count(&needed, record_bdev(record), change);
}

bool bdev_is_needed(const char *name)
{
    return json_object_get(needed, name);
}

bool bdev_is_promised(const char *name)
{
    return json_object_get(promised, name);
}

void record_set_status(struct record *record, enum record_status status)
{
    struct record_list *list = &awaited[record->kind->role];

    if (status == record->status)
        return;
    objects_epoch++;
    count_claims(record, -1);
    if (record->status != RECORD_OPEN)
        TAILQ_REMOVE(list, record, awaited_link);
    record->status = status;
    record->failure.code = 0;
    if (status != RECORD_OPEN)
        TAILQ_INSERT_TAIL(list, record, awaited_link);
    count_claims(record, 1);
}

void record_set_spec(struct record *record, json_t *spec)
{
    json_t *old = record->spec;

    count_claims(record, -1);
    record->spec = json_incref(spec);
    count_claims(record, 1);
    records_with_identity += !!*spec_text(spec, "identity") - !!*spec_text(old, "identity");
    json_decref(old);
}

struct record *record_add(const struct record_kind *kind, json_t *spec, enum record_status status)
{
    struct record *record = must_alloc(sizeof(*record));

    record->kind = kind;
    record->age = added++;
    record_set_spec(record, spec);
    if (status != RECORD_FORESEEN) {
        record->subject = subject_for(kind->subject, record_name(record));
        TAILQ_INSERT_TAIL(&record->subject->records, record, subject_link);
        TAILQ_INSERT_TAIL(&records[kind->role], record, role_link);
        TAILQ_INSERT_TAIL(&all_records, record, link);
    }
    record_set_status(record, status);
    return record;
}

void record_free(struct record *record)
{
    struct subject *subject = record->subject;

    ASSERT(!record->opening);
    objects_epoch++;
    record_set_status(record, RECORD_OPEN);
    if (subject) {
        TAILQ_REMOVE(&records[record->kind->role], record, role_link);
        TAILQ_REMOVE(&all_records, record, link);
        TAILQ_REMOVE(&subject->records, record, subject_link);
        if (TAILQ_EMPTY(&subject->records)) {
            tdelete(subject, &subjects, compare_subjects);
            free(subject);
        }
    }
    record_set_spec(record, NULL);
    free(record);
}

void records_clear(enum record_status status)
{
    bool open = status == RECORD_OPEN;

    for (int role = 0; role < ROLES; role++)
        for (struct record *record = TAILQ_FIRST(open ? &records[role] : &awaited[role]), *next;
             record; record = next) {
            next = open ? TAILQ_NEXT(record, role_link) : TAILQ_NEXT(record, awaited_link);
            if (record->status == status)
                record_free(record);
        }
}

const char *record_name(const struct record *record)
{
    return spec_text(record->spec, record->kind->subject_key);
}

const char *record_bdev(const struct record *record)
{
    return spec_text(record->spec, record->kind->bdev_key);
}

/* Parts are named BASEp0, BASEp1 and so on, and namespaces DRIVEn1. */
struct record *record_providing(const char *bdev_name)
{
    struct record *record = record_with_role(SUBJECT_BDEV, bdev_name, ROLE_PROVIDER);
    size_t end = strlen(bdev_name);
    char owner[NAME_BYTES];

    while (end && bdev_name[end - 1] >= '0' && bdev_name[end - 1] <= '9')
        end--;
    if (record || end < 2 || end > sizeof(owner) || !bdev_name[end] ||
        (bdev_name[end] == '0' && bdev_name[end + 1]))
        return record;
    snprintf(owner, sizeof(owner), "%.*s", (int)end - 1, bdev_name);
    if (bdev_name[end - 1] == 'n')
        return record_with_role(SUBJECT_DRIVE, owner, ROLE_PROVIDER);
    if (bdev_name[end - 1] != 'p' || !(record = record_with_role(SUBJECT_BDEV, owner, ROLE_SPLIT)))
        return NULL;

    json_int_t parts = json_integer_value(json_object_get(record->spec, "split_count"));
    return strtoll(bdev_name + end, NULL, 10) < parts ? record : NULL;
}

struct record *record_of_store(const char *uuid)
{
    static const enum role roles[] = {ROLE_SALVAGE, ROLE_STORE, ROLE_CLOSED};
    struct record *record;

    for (size_t i = 0; *uuid && i < ARRAY_SIZE(roles); i++)
        TAILQ_FOREACH (record, &records[roles[i]], role_link)
            if (strcasecmp(spec_text(record->spec, "uuid"), uuid) == 0)
                return record;
    return NULL;
}

/* While it has its bdev, it gets by without those of its children that are missing. */
static struct record *awaited_child(const struct record *record)
{
    struct record *absent = NULL;
    json_t *name;
    size_t index;

    if (bdev_find(record_name(record), NULL))
        return NULL;
    json_array_foreach (json_object_get(record->spec, record->kind->children_key), index, name)
        if (!absent && json_is_string(name) && !bdev_find(json_string_value(name), NULL))
            absent = record_providing(json_string_value(name));
    return absent;
}

struct record *record_below(const struct record *record)
{
    if (record->kind->children_key)
        return awaited_child(record);
    if (!record->kind->bdev_key)
        return NULL;
    return record_providing(record_bdev(record)) ?: record_of_store(record->store);
}

struct record *record_cause(const struct record *record)
{
    struct record *cause = NULL, *below = record_below(record);

    for (int steps = 0; below && steps < CHAIN_MAX; steps++, below = record_below(below))
        if (below->status == RECORD_MISSING)
            cause = below;
    return cause;
}

bool record_is_dormant(const struct record *record)
{
    enum role role = record->kind->role;

    if (record->status != RECORD_MISSING || role == ROLE_CLOSED)
        return record->status == RECORD_MISSING;

    const struct record *store = role < ROLE_BLK ? record_of_store(record->store) : NULL;
    return store && store->kind->role == ROLE_CLOSED;
}
