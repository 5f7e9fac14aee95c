/* What makes a call that creates or deletes a volume safe to repeat, after its reply was lost. */
#include <stdio.h>
#include <string.h>

#include "bdev/lvol/transit.h"
#include "target/methods/bdev_lvol.h"
#include "target/methods/examine.h"
#include "target/objects/store_record.h"

bool parse_newcomer(const struct newcomer *given, uuid_t uuid, struct labels *labels,
                    struct error *error)
{
    if (!parse_uuid(given->uuid, uuid, error) || !parse_labels(given->labels, labels, error))
        return false;
    if (!given->uuid || !uuid_is_null(uuid))
        return true;
    error_format(error, -EINVAL, "'lvol_uuid' cannot be all zeros");
    return false;
}

/* By its name or its UUID. It may be no bdev. */
static struct lvol *find_in_store(const struct lvol_store *store, const char *name,
                                  const uuid_t uuid)
{
    lvol_foreach (store, lvol)
        if (!(lvol->record.flags & LVOL_HIDDEN) &&
            (strcmp(lvol->record.name, name) == 0 || uuid_compare(lvol->record.uuid, uuid) == 0))
            return lvol;
    return NULL;
}

static int check_uuid_is_free(const uuid_t uuid, struct error *error)
{
    char text[UUID_STR_LEN];

    uuid_unparse_lower(uuid, text);

    const struct bdev *other = bdev_find(text, NULL);
    if (uuid_is_null(uuid) || (!other && !lvol_find_in_transit(uuid)))
        return 0;
    return fail_for(error, -EEXIST, "exists", "bdev", text, "%s is already the UUID of '%s'", text,
                    other ? bdev_title(other) : "a volume in transit");
}

int find_earlier(const struct lvol_store *store, const char *name, const struct newcomer *given,
                 struct lvol **earlier, struct error *error)
{
    struct labels labels = {0};
    uuid_t uuid;

    *earlier = NULL;
    if (!parse_newcomer(given, uuid, &labels, error))
        return error->code;
    if (!given->uuid && !given->exist_ok)
        return 0;
    if (!(*earlier = find_in_store(store, name, uuid)))
        return check_uuid_is_free(uuid, error);

    const struct lvol_record *record = &(*earlier)->record;
    if (lvol_check_whole(*earlier, error) < 0 ||
        (!(*earlier)->registered && lvol_check_still(*earlier, error) < 0))
        return error->code;
    return check_alike(*earlier, strcmp(record->name, name) == 0, "name", error)
               ?: check_alike(*earlier, !given->uuid || !uuid_compare(record->uuid, uuid), "UUID", error)
               ?: check_alike(*earlier, labels_include(&record->labels, &labels), "set of labels", error);
}

int check_alike(const struct lvol *earlier, bool is_alike, const char *what, struct error *error)
{
    return is_alike ? 0
                    : fail_for(error, -EEXIST, "exists", "bdev", earlier->bdev.alias,
                               "there is already a volume '%s', and it has another %s",
                               earlier->bdev.alias, what);
}

/* The claim waits for a deletion that is under way, which may yet fail. */
static int check_not_in(struct lvol_store *store, const char *name, struct error *error)
{
    const char *slash = strchr(name, '/');
    uuid_t uuid = {0};

    if (claim_store(store, error) < 0)
        return error->code;
    if (load_relaxed(&store->failed))
        return fail_for(error, -EIO, "store_failed", "store", store->catalog.name,
                        "store '%s' has failed, and may still hold '%.140s'; open it again",
                        store->catalog.name, name);
    uuid_parse(name, uuid);

    const struct lvol *lvol = find_in_store(store, slash ? slash + 1 : "", uuid);
    return lvol ? fail_for(error, -EBUSY, "in_transit", "bdev", name,
                           "volume '%s/%s' is in a move that has not been resolved; "
                           "bdev_lvol_get_transits shows it",
                           store->catalog.name, lvol->record.name)
                : 0;
}

int check_surely_gone(const char *name, const char *store_name, struct error *error)
{
    char prefix[NAME_BYTES];
    struct lvol_store *store;
    uuid_t uuid;

    if (strchr(name, '/')) {
        snprintf(prefix, sizeof(prefix), "%.*s", (int)strcspn(name, "/"), name);
        store_name = prefix;
    } else if (uuid_parse(name, uuid) < 0) {
        return fail(error, -EINVAL, "'%.140s' is neither STORE/VOLUME nor a UUID", name);
    }
    if (store_name && (store = lvol_store_named(store_name)))
        return check_not_in(store, name, error);

    /* The code is not -ENODEV, which scripts take to mean that the volume has gone. */
    const char *absent = store_name ?: awaited_store_name() ?: unopened_store_name();
    if (absent)
        return fail_for(error, -EAGAIN, "store_not_open", "store", absent,
                        "store '%.64s' is not open, and may hold '%.140s'", absent, name);
    TAILQ_FOREACH (store, &lvol_stores, link)
        if (check_not_in(store, name, error) < 0)
            return error->code;
    return 0;
}
