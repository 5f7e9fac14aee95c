#include "target/objects/store_record.h"

#include <string.h>

#include "target/objects/record.h"

/* Release 0.1.0 saved no UUID. Such a record opens whatever it finds, and holds nothing. */
static const struct record *next_awaited(const struct record *record)
{
    do {
        enum role role = record ? record->kind->role : ROLE_STORE;

        record = record ? TAILQ_NEXT(record, awaited_link) : TAILQ_FIRST(&awaited[ROLE_STORE]);
        if (!record && role == ROLE_STORE)
            record = TAILQ_FIRST(&awaited[ROLE_SALVAGE]);
    } while (record && !*spec_text(record->spec, "uuid"));
    return record;
}

const char *awaited_store_name(void)
{
    const struct record *record = next_awaited(NULL);

    return record ? spec_text(record->spec, "lvs_name") : NULL;
}

static bool is_on(const json_t *record, const struct bdev *bdev)
{
    return bdev && bdev_find(spec_text(record, "name"), NULL) == bdev;
}

bool store_record_claims(const json_t *record, const struct bdev *bdev, const char *store_name)
{
    return is_on(record, bdev) ||
           (store_name && *store_name && strcmp(spec_text(record, "lvs_name"), store_name) == 0);
}

json_t *find_store_record(const struct bdev *bdev, const char *store_name)
{
    for (const struct record *record = NULL; (record = next_awaited(record));)
        if (store_record_claims(record->spec, bdev, store_name))
            return record->spec;
    return NULL;
}

bool is_spoken_for(const struct bdev *bdev)
{
    char lower[UUID_STR_LEN], upper[UUID_STR_LEN];

    uuid_unparse_lower(bdev->uuid, lower);
    uuid_unparse_upper(bdev->uuid, upper);
    return bdev_is_promised(bdev->name) || bdev_is_promised(lower) || bdev_is_promised(upper) ||
           !TAILQ_EMPTY(&bdev->users) || find_store_record(bdev, NULL);
}

int refuse_for_record(const json_t *record, int code, const char *advice, struct error *error)
{
    return fail_for(error, code, "store_recorded", "store", spec_text(record, "lvs_name"),
                    "store '%.64s' is recorded on bdev '%.140s', and is missing or damaged; %s",
                    spec_text(record, "lvs_name"), spec_text(record, "name"), advice);
}

int check_store_name_unrecorded(const char *name, struct error *error)
{
    const json_t *record = find_store_record(NULL, name);

    return record ? refuse_for_record(record, -EEXIST,
                                      "its name is taken until state_forget gives it up", error)
                  : 0;
}

int check_unrecorded_elsewhere(const struct bdev *bdev, const struct lvol_label *label,
                               struct error *error)
{
    bool is_recorded_here = false;

    for (const struct record *each = NULL; (each = next_awaited(each));) {
        const json_t *record = each->spec;

        if (strcasecmp(spec_text(record, "uuid"), label->uuid) != 0)
            continue;
        if (!is_on(record, bdev))
            return fail_for(
                error, -EEXIST, "store_copy", "bdev", bdev->name,
                "bdev '%s' holds a copy of store '%s', which is recorded on bdev '%.140s'; "
                "bdev_examine with copy_as makes it a store of its own. If the store has "
                "moved, give up the record with state_forget and lvs_name first",
                bdev->name, label->name, spec_text(record, "name"));
        is_recorded_here = true;
    }
    return is_recorded_here ? 0 : check_store_name_unrecorded(label->name, error);
}
