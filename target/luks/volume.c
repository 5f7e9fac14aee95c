#include "target/luks/volume.h"

#include <string.h>

#include "target/luks/header.h"
#include "target/luks/key_file.h"
#include "target/methods/kinds.h"
#include "target/rpc/reasons.h"

/* One copy of LUKS2's, as cryptsetup makes it. */
#define USUAL_METADATA_BYTES (16 * KIB)

_Static_assert(sizeof(((struct lvol_encryption *)0)->key_file) == LUKS_KEY_FILE_BYTES, "one limit");

static int check_unclaimed(struct bdev *bdev, struct error *error)
{
    const struct bdev_user *user = TAILQ_FIRST(&bdev->users);

    if (!user || luks_cover_of(bdev) || (bdev->read_only && user->claim == BDEV_CLAIM_READ))
        return 0;
    return fail_for(error, -EBUSY, "in_use", "bdev", bdev->name,
                    "bdev '%s' is claimed by %s; delete that first", bdev_title(bdev), user->name);
}

static int cover(struct bdev *bdev, const struct luks_outcome *outcome, struct bdev **created,
                 struct error *error)
{
    const struct lvol_encryption *encryption = &lvol_of(bdev)->record.encryption;
    struct luks_options options = {.geometry = outcome->geometry,
                                   .settings.allow_discards = encryption->allow_discards};

    if (outcome->geometry.offset != encryption->header_bytes ||
        outcome->geometry.sector_bytes > bdev->block_size ||
        uuid_compare(outcome->geometry.uuid, encryption->uuid) != 0)
        return fail_for(error, -EMEDIUMTYPE, "not_luks", "bdev", bdev_title(bdev),
                        "volume '%s' has another LUKS header than it was encrypted with",
                        bdev_title(bdev));
    return luks_create(bdev, &options, &outcome->key, created, error);
}

struct bdev *find_bdev_to_serve(const char *name, const char *controller, struct error *error)
{
    struct luks_access access = {{LUKS_UNLOCK}, controller, check_unclaimed};
    struct bdev *bdev = bdev_find(name, error), *served = NULL;

    if (!bdev || !bdev->holds_ciphertext)
        return bdev;
    if (luks_cover_of(bdev))
        return luks_cover_of(bdev);
    memcpy(access.command.key_file, lvol_of(bdev)->record.encryption.key_file, LUKS_KEY_FILE_BYTES);

    struct luks_outcome *outcome = luks_secret_alloc(sizeof(*outcome));
    /* Another disk's task may have been faster. */
    if (luks_access(&bdev, &access, outcome, error) == 0 && !(served = luks_cover_of(bdev)))
        cover(bdev, outcome, &served, error);
    luks_secret_free(outcome);
    return served;
}

int rollback_keeping_keys(struct lvol *lvol, struct lvol *snapshot, struct error *error)
{
    const struct lvol_encryption *encryption = &lvol->record.encryption;
    struct luks_header header;
    int rc;

    if (uuid_compare(encryption->uuid, snapshot->record.encryption.uuid) != 0)
        return fail(error, -EINVAL, "'%s' and '%s' are not encrypted with one key",
                    lvol->bdev.alias, snapshot->bdev.alias);
    if (!lvol_is_encrypted(lvol))
        return lvol_rollback(lvol, snapshot, error);
    if ((rc = luks_header_read(&lvol->bdev, encryption->header_bytes, &header, error)) == 0 &&
        (rc = lvol_rollback(lvol, snapshot, error)) == 0 &&
        (rc = luks_header_write(&lvol->bdev, &header, USUAL_METADATA_BYTES, error)) < 0)
        error_format(error, rc,
                     "volume '%s' is rolled back, but its present key slots could not be written "
                     "again; roll it back once more, and give it the key of '%s'",
                     lvol->bdev.alias, snapshot->bdev.alias);
    luks_header_free(&header);
    return rc;
}

uint64_t bdev_shown_size(const struct bdev *bdev)
{
    return bdev->size -
           (bdev->holds_ciphertext ? lvol_of(bdev)->record.encryption.header_bytes : 0);
}

json_t *encryption_to_json(const struct lvol *lvol)
{
    const struct lvol_encryption *encryption = &lvol->record.encryption;

    if (!lvol_is_encrypted(lvol))
        return json_null();
    return json_pack("{so sb sI so}", "key_file", text_to_json(encryption->key_file),
                     "allow_discards", encryption->allow_discards != 0, "header_bytes",
                     (json_int_t)encryption->header_bytes, "uuid", uuid_to_json(encryption->uuid));
}

bool parse_encryption(json_t *json, struct lvol_encryption *encryption, struct error *error)
{
    const char *key_file, *uuid;
    bool allow_discards = false;

    *encryption = (struct lvol_encryption){0};
    if (!json)
        return true;
    if (!json_is_object(json))
        return fail(error, -EINVAL, "'encryption' is an object, as bdev_lvol_get_lvols gives it") ==
               0;
    if (!rpc_parse(json, error, REQUIRED("key_file", &key_file), REQUIRED("uuid", &uuid),
                   REQUIRED("header_bytes", &encryption->header_bytes),
                   OPTIONAL("allow_discards", &allow_discards)) ||
        !parse_uuid(uuid, encryption->uuid, error) ||
        key_file_parse(key_file, encryption->key_file, error) < 0)
        return false;
    encryption->allow_discards = allow_discards;
    if (!encryption->header_bytes || encryption->header_bytes > BDEV_SIZE_MAX)
        return fail(error, -EINVAL, "'header_bytes' is from 1 byte to 1 EiB") == 0;
    return true;
}
