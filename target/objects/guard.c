#include "target/objects/guard.h"

#include <stdlib.h>
#include <string.h>

#include "base/control.h"
#include "base/log.h"
#include "bdev/layers/raid.h"
#include "bdev/layers/split.h"
#include "target/methods/kinds.h"
#include "target/objects/failure.h"
#include "target/objects/save.h"
#include "target/objects/store_record.h"
#include "target/objects/sync.h"

static int refuse(const struct record *record, struct error *error)
{
    if (record_is_dormant(record))
        return fail_for(error, -EBUSY, "reserved", "bdev", record_name(record),
                        "the %s of '%.140s', which is in a closed store, needs that name; open the "
                        "store, or give it up with state_forget",
                        record->kind->name, record_name(record));
    return fail_for(error, -EBUSY, "reserved", subject_names[record->kind->subject],
                    record_name(record),
                    "the saved %s '%.140s' needs that name, and is waiting for a missing device; "
                    "see state_get_missing, and give it up with state_forget",
                    record->kind->name, record_name(record));
}

static const struct record *if_missing(const struct record *record)
{
    return record && record->status == RECORD_MISSING ? record : NULL;
}

static const struct record *first_missing(enum subject_type type, const char *name)
{
    const struct subject *subject = subject_find(type, name);
    const struct record *record = NULL;

    if (subject)
        TAILQ_FOREACH (record, &subject->records, subject_link)
            if (record->status == RECORD_MISSING)
                break;
    return record;
}

static const struct record *first_needing(const char *bdev_name)
{
    const struct record *record;

    if (bdev_is_needed(bdev_name))
        missing_foreach (record)
            if (strcmp(record_bdev(record), bdev_name) == 0)
                return record;
    return NULL;
}

/* As BASEp0 is, and BASEp0p1. */
static bool is_named_as_part(const char *name, const char *base_name)
{
    size_t length = strlen(base_name), digits;

    if (strncmp(name, base_name, length) != 0 || !name[length])
        return false;
    for (name += length; *name == 'p' && (digits = strspn(name + 1, "0123456789"));)
        name += 1 + digits;
    return !*name;
}

/* A part of another split, or of another base, would have the same name and other data. */
static const struct record *first_needing_part(const char *base_name)
{
    const struct record *record;

    missing_foreach (record)
        if (is_named_as_part(record_bdev(record), base_name) &&
            bdev_is_needed(record_bdev(record)) &&
            !record_with_role(SUBJECT_BDEV, record_bdev(record), ROLE_PROVIDER))
            return record;
    return NULL;
}

/* A split that waits for a bdev of this name would be made of the new one. */
static const struct record *first_needing_split(const char *name)
{
    return record_with_role(SUBJECT_BDEV, name, ROLE_SPLIT) ? first_needing_part(name) : NULL;
}

static const struct record *find_holder(const char *name, const struct bdev *bdev)
{
    const struct record *provider = record_providing(name);
    char uuid[UUID_STR_LEN];

    /* A part, a volume or a namespace is the very thing that those who need its name wait for. */
    if (bdev && (bdev->base || (provider && provider->kind->subject == SUBJECT_DRIVE)))
        return if_missing(record_with_role(SUBJECT_BDEV, name, ROLE_PROVIDER));
    if (bdev)
        uuid_unparse_lower(bdev->uuid, uuid);
    return if_missing(provider)
               ?: (provider ? record_cause(provider) : NULL)
                      ?: first_needing(name) ?: first_needing_split(name) ?: bdev ? first_needing(uuid) : NULL;
}

static int guard_bdev_name(const char *name, const struct bdev *bdev, struct error *error)
{
    const struct raid *raid = raid_find(name, NULL);

    /* An array keeps its name while it has no bdev, and is what those who need that wait for. */
    if (raid && bdev && (bdev->ops == &raid_mirror_ops || bdev->ops == &raid_stripe_ops))
        return 0;
    if (raid)
        return fail_for(error, -EEXIST, "exists", "bdev", name,
                        "there is already an array '%s', which is not online", name);

    const struct record *holder = restoring_state ? NULL : find_holder(name, bdev);
    if (!holder)
        return 0;
    if (state_folder())
        return refuse(holder, error);

    int count = forget_bdev(name, error);
    return MIN(count, 0);
}

__attribute__((constructor)) static void guard_bdev_names(void)
{
    bdev_observer.check_name = guard_bdev_name;
}

bool bdev_name_is_free(const char *name)
{
    return !bdev_find(name, NULL) && !raid_find(name, NULL) && !find_holder(name, NULL) &&
           !control_is_claimed("bdev", name);
}

static const struct record *find_sharer(enum subject_type type, const char *name)
{
    const struct record *record;

    missing_foreach (record)
        if (record->kind->shared_key && record->kind->shared == type &&
            strcmp(spec_text(record->spec, record->kind->shared_key), name) == 0)
            return record;
    return NULL;
}

static const char *subject_of(const struct record_kind *kind, json_t *params)
{
    const char *name = spec_text(params, kind->subject_key);
    const struct vhost_controller *controller =
        kind->subject == SUBJECT_CONTROLLER ? vhost_controller_find(name, &(struct error){0})
                                            : NULL;

    return controller ? controller->name : name;
}

/* A second split of one base is left for the method to refuse. */
static const struct record *find_split_obstacle(const char *name)
{
    const struct bdev *base = bdev_find(name, NULL);
    const struct record *split = record_with_role(SUBJECT_BDEV, name, ROLE_SPLIT);

    if (base)
        return bdev_split_part(base, 0) ? NULL : first_needing_part(base->name);
    return split && split->status == RECORD_OPEN ? NULL : first_needing_part(name);
}

static const struct record *find_obstacle(const struct record_kind *kind, json_t *params,
                                          bool closes)
{
    const char *name = subject_of(kind, params);

    if (kind->role == ROLE_BLK || kind->role == ROLE_SCSI ||
        (kind->subject == SUBJECT_DRIVE && !closes))
        return first_missing(kind->subject, name);
    if (closes)
        return kind->role == ROLE_SETTING ? find_sharer(kind->subject, name) : NULL;
    if (kind->role == ROLE_SPLIT)
        return find_split_obstacle(name);
    if (kind->role != ROLE_LUN)
        return NULL;

    json_t *address = json_copy(params);
    json_object_set_new(address, kind->subject_key, json_string(name));
    const struct record *record = if_missing(record_find(kind, address));
    json_decref(address);
    return record;
}

static int give_way(const struct record *record, struct error *error)
{
    json_t *spec = json_incref(record->spec); /* which holds the name */
    int count = record->kind->subject == SUBJECT_CONTROLLER
                    ? forget_controller(record_name(record), error)
                    : forget_bdev(record_name(record), error);

    json_decref(spec);
    return count;
}

int guard_call(const char *method, json_t *params, struct error *error)
{
    const struct record_kind *opens = kind_opened_by(method, params);
    const struct record_kind *kind = opens ?: kind_closed_by(method);
    const struct record *record;

    while (kind && json_is_object(params) && (record = find_obstacle(kind, params, !opens))) {
        int count = state_folder() ? 0 : give_way(record, error);

        if (count <= 0)
            return count ?: refuse(record, error);
    }
    return opens && kind_takes_bdev(opens)
               ? check_not_recorded_store(bdev_find(spec_text(params, kind->bdev_key), NULL), error)
               : 0;
}

int check_not_recorded_store(const struct bdev *bdev, struct error *error)
{
    const json_t *store = find_store_record(bdev, NULL);
    const struct record *layer;

    /* The base of a LUKS bdev that waits for its key. */
    TAILQ_FOREACH (layer, &awaited[ROLE_PROVIDER], awaited_link)
        if (bdev && layer->status == RECORD_MISSING && layer->kind->bdev_key &&
            strcmp(record_bdev(layer), bdev->name) == 0)
            return refuse(layer, error);
    return store ? refuse_for_record(store, -EBUSY,
                                     "its bdev is kept from other uses until state_forget gives it "
                                     "up",
                                     error)
                 : 0;
}

bool missing_has_target(const char *controller, int target)
{
    const struct record *record;

    TAILQ_FOREACH (record, &awaited[ROLE_LUN], awaited_link)
        if (record->status == RECORD_MISSING && strcmp(record_name(record), controller) == 0 &&
            json_integer_value(json_object_get(record->spec, "scsi_target_num")) == target)
            return true;
    return false;
}

struct choice {
    const char *name;
    const struct bdev *bdev;
};

typedef bool chooser(const struct record *record, struct choice choice);

/* All are chosen before any is dropped, since the choice follows what they depend on. */
static int forget(chooser *chosen, struct choice choice, struct error *error)
{
    struct record *record, **list;
    size_t total = 0, count = 0;

    missing_foreach (record) {
        total++;
        if (record->opening && chosen(record, choice))
            return refuse_while_opening(record, error);
    }
    list = must_alloc((total + 1) * sizeof(struct record *));
    missing_foreach (record)
        if (chosen(record, choice))
            list[count++] = record;
    for (size_t i = 0; i < count; i++) {
        log_info("the missing %s '%s' is given up", list[i]->kind->name, record_name(list[i]));
        objects_drop(list[i]);
    }
    free(list);
    drop_forgotten_openings();
    return count;
}

static bool is_built_on(const struct record *record, const char *name)
{
    for (; record && record->kind->bdev_key; record = record_providing(record_bdev(record)))
        if (strcmp(record_bdev(record), name) == 0 ||
            (record->kind->role == ROLE_PROVIDER && strcmp(record_name(record), name) == 0))
            return true;
    return record && record->kind->role == ROLE_PROVIDER && strcmp(record_name(record), name) == 0;
}

static bool goes_with_bdev(const struct record *record, struct choice choice)
{
    /* The rest of a blk controller could never be made. */
    if (record->kind->role == ROLE_COALESCING)
        record = if_missing(record_with_role(SUBJECT_CONTROLLER, record_name(record), ROLE_BLK));
    return is_built_on(record, choice.name);
}

int forget_bdev(const char *name, struct error *error)
{
    json_t *bases = json_array(), *base;
    const struct record *record;
    size_t index;

    TAILQ_FOREACH (record, &records[ROLE_SPLIT], role_link)
        if (is_built_on(record, name))
            json_array_append_new(bases, json_string(record_bdev(record)));

    int count = forget(goes_with_bdev, (struct choice){name}, error);
    json_array_foreach (bases, index, base)
        if (count > 0)
            forget_pending_split(json_string_value(base));
    json_decref(bases);
    return count;
}

static bool is_of_controller(const struct record *record, struct choice choice)
{
    return record->kind->subject == SUBJECT_CONTROLLER &&
           strcmp(record_name(record), choice.name) == 0;
}

int forget_controller(const char *name, struct error *error)
{
    return forget(is_of_controller, (struct choice){name}, error);
}

static bool is_that_store(const struct record *record, struct choice choice)
{
    return (record->kind->role == ROLE_STORE || record->kind->role == ROLE_SALVAGE) &&
           store_record_claims(record->spec, choice.bdev, choice.name);
}

int forget_stores(const struct bdev *bdev, const char *store_name, struct error *error)
{
    return forget(is_that_store, (struct choice){store_name, bdev}, error);
}
