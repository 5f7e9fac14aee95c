/* Methods for LUKS bdevs, for encrypted volumes, and for the keys of both. */
#include <string.h>

#include "bdev/core/blank.h"
#include "bdev/lvol/transit.h"
#include "target/luks/header.h"
#include "target/luks/key_file.h"
#include "target/methods/bdev_lvol.h"
#include "target/objects/guard.h"

/** @section Encryption (encryption.md) */

static int check_unused(struct bdev *bdev, struct error *error)
{
    const struct bdev_user *user = TAILQ_FIRST(&bdev->users) ?: TAILQ_FIRST(&bdev->passive_users);

    return user ? fail_for(error, -EBUSY, "in_use", "bdev", bdev_title(bdev),
                           "bdev '%s' is claimed by %s; delete that first", bdev_title(bdev),
                           user->name)
                : 0;
}

static int check_writable(struct bdev *bdev, struct error *error)
{
    if (bdev->read_only)
        return fail(error, -EROFS, "'%s' is read-only, and so is its LUKS header",
                    bdev_title(bdev));
    return bdev->ops == &lvol_ops ? lvol_check_whole(lvol_of(bdev), error) : 0;
}

static int check_may_format(struct bdev *bdev, struct error *error)
{
    if (bdev->holds_ciphertext)
        return fail_for(error, -EEXIST, "encrypted", "bdev", bdev_title(bdev),
                        "volume '%s' is encrypted already", bdev_title(bdev));
    return check_writable(bdev, error) ?: check_unused(bdev, error);
}

static int check_may_format_blank(struct bdev *bdev, struct error *error)
{
    return check_may_format(bdev, error) ?: bdev_check_blank(bdev, error);
}

/* LUKS1 is what QEMU reads too, and only LUKS2 has larger sectors. */
static int plan_format(struct luks_command *command, const struct bdev *bdev, struct error *error)
{
    uint32_t usual = MIN(bdev->block_size, 4 * KIB);

    command->version = command->version ?: (command->sector_bytes ?: usual) == 512 ? 1 : 2;
    command->sector_bytes = command->sector_bytes ?: command->version == 1 ? 512 : usual;
    if (command->version > 2)
        return fail(error, -EINVAL, "'version' is 1 or 2");
    if (!is_power_of_two(command->sector_bytes) || command->sector_bytes < 512 ||
        command->sector_bytes > (command->version == 1 ? 512 : 4 * KIB))
        return fail(error, -EINVAL, "'sector_size' is 512, or for LUKS2 1024, 2048 or 4096");
    return 0;
}

/**
 * Write a new LUKS header, which takes the first 2 MiB. bdev_luks_create then opens it.
 *
 * @param key_file: An absolute path, or the name of a systemd credential
 * @param version: 1 or 2. By default 1, unless the sectors are larger than 512 bytes
 * @param sector_size: By default the bdev's block size
 * @param force: Even if the bdev holds data
 * @returns str: the header's UUID
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_luks_format)
{
    struct luks_access access = {{LUKS_FORMAT}};
    struct luks_geometry geometry;
    const char *name, *key_file;
    struct bdev *bdev;
    bool force = false;

    if (!rpc_parse(params, error, REQUIRED("base_bdev", &name), REQUIRED("key_file", &key_file),
                   OPTIONAL("version", &access.command.version),
                   OPTIONAL("sector_size", &access.command.sector_bytes),
                   OPTIONAL("force", &force)) ||
        key_file_parse(key_file, access.command.key_file, error) < 0 ||
        !(bdev = bdev_find(name, error)) || check_not_recorded_store(bdev, error) < 0 ||
        plan_format(&access.command, bdev, error) < 0)
        return NULL;
    if (bdev->size < LUKS_OWN_HEADER_BYTES + MAX(access.command.sector_bytes, bdev->block_size))
        return rpc_true_unless(fail(
            error, -EINVAL, "bdev '%s' has no room behind a header of 2 MiB", bdev_title(bdev)));
    access.check = force ? check_may_format : check_may_format_blank;
    return luks_access_keyless(&bdev, &access, &geometry, error) < 0 ? NULL
                                                                     : uuid_to_json(geometry.uuid);
}

/**
 * Open a LUKS1 or LUKS2 device. The new bdev shows its plaintext.
 *
 * @param key_file: An absolute path, or the name of a systemd credential
 * @param allow_discards: Pass discards on, which [shows what is unused](encryption.md#discard)
 * @returns str: the name
 */
RPC_METHOD(bdev_luks_create)
{
    struct luks_access access = {{LUKS_UNLOCK}, .check = check_unused};
    const char *base_name, *key_file, *uuid = NULL;
    struct luks_options options = {0};
    struct bdev *base, *bdev = NULL;

    if (!rpc_parse(params, error, REQUIRED("name", &options.name),
                   REQUIRED("base_bdev", &base_name), REQUIRED("key_file", &key_file),
                   OPTIONAL("allow_discards", &options.settings.allow_discards),
                   OPTIONAL("uuid", &uuid)) ||
        !parse_uuid(uuid, options.uuid, error) ||
        key_file_parse(key_file, options.settings.key_file, error) < 0 ||
        bdev_check_name(options.name, error) < 0 || !(base = bdev_find(base_name, error)))
        return NULL;
    memcpy(access.command.key_file, options.settings.key_file, LUKS_KEY_FILE_BYTES);

    struct luks_outcome *outcome = luks_secret_alloc(sizeof(*outcome));
    if (luks_access(&base, &access, outcome, error) == 0 &&
        bdev_check_name(options.name, error) == 0) {
        options.geometry = outcome->geometry;
        luks_create(base, &options, &outcome->key, &bdev, error);
    }
    luks_secret_free(outcome);
    return bdev ? announce_bdev(bdev) : NULL;
}

/**
 * Close a LUKS bdev, and wipe its key from memory. The data stays on its base.
 *
 * @param force: Even under a connected VM
 */
RPC_METHOD(bdev_luks_delete)
{
    return delete_bdev_of_kind(params, &luks_ops, error);
}

/* All layers of a chain share one key, so only a volume that stands alone can get one. */
static int check_alone(struct bdev *bdev, struct error *error)
{
    const struct lvol *lvol = lvol_of(bdev);

    if (lvol_is_encrypted(lvol))
        return check_may_format(bdev, error);
    if (lvol->parent || lvol->children)
        return fail(error, -EINVAL,
                    "volume '%s' shares its data with a snapshot, a clone or a source, and so "
                    "cannot become an encrypted one; copy it into a new volume",
                    bdev->alias);
    if (lvol->record.flags & LVOL_IMPORTING)
        return 0;
    return lvol_check_still(lvol, error) ?: check_unused(bdev, error);
}

static int check_new(struct bdev *bdev, struct error *error)
{
    int rc = check_alone(bdev, error) ?: check_may_format(bdev, error);

    if (rc == 0 && load_relaxed(&lvol_of(bdev)->owned))
        return fail_for(error, -EEXIST, "encrypted", "bdev", bdev->alias,
                        "volume '%s' has been written to, and only a new one can be encrypted; "
                        "copy it into one",
                        bdev->alias);
    return rc;
}

struct encrypting {
    struct luks_access access;
    struct lvol_encryption encryption;
};

static int mark(struct bdev *bdev, const struct luks_access *access,
                const struct luks_geometry *geometry, struct error *error)
{
    struct lvol_encryption encryption = container_of(access, struct encrypting, access)->encryption;

    if (geometry->sector_bytes > bdev->block_size || geometry->offset % bdev->block_size)
        return fail(error, -EINVAL,
                    "volume '%s' has blocks of %u bytes, and its LUKS device needs %u", bdev->alias,
                    bdev->block_size, geometry->sector_bytes);
    if (geometry->offset >= bdev->size)
        return fail(error, -EINVAL, "volume '%s' has no data behind its LUKS header", bdev->alias);
    encryption.header_bytes = geometry->offset;
    uuid_copy(encryption.uuid, geometry->uuid);
    return lvol_set_encryption(lvol_of(bdev), &encryption, error);
}

/* The mark comes before the header: after a crash between them, no guest is given the volume. */
static int grow_and_mark(struct bdev *bdev, const struct luks_access *access,
                         const struct luks_geometry *geometry, struct error *error)
{
    return lvol_resize(lvol_of(bdev), bdev->size + geometry->offset, error)
               ?: mark(bdev, access, geometry, error);
}

static int check_opens(struct bdev *bdev, const char key_file[LUKS_KEY_FILE_BYTES],
                       struct error *error)
{
    struct luks_access access = {{LUKS_UNLOCK}};

    memcpy(access.command.key_file, key_file, LUKS_KEY_FILE_BYTES);
    return luks_access_keyless(&bdev, &access, &(struct luks_geometry){0}, error);
}

/**
 * Make a volume that has never been written an [encrypted one](encryption.md#volumes). Its header
 * takes further space, so its size stays.
 *
 * @param key_file: An absolute path, or the name of a systemd credential
 * @param version: Of LUKS. By default 1 for blocks of 512 bytes, and otherwise 2
 * @param allow_discards: Pass discards on, which [shows what is unused](encryption.md#discard)
 * @param existing: The volume holds a LUKS image already. It may be an unfinished import
 * @param exist_ok: Succeed if it is encrypted already, with this key file, which opens it
 * @param check_key: With `existing`, false takes the key file on trust
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_encrypt)
{
    struct encrypting work = {{{LUKS_FORMAT}, .check = check_new, .make_room = grow_and_mark}};
    bool existing = false, check_key = true, allow_discards = false, exist_ok = false;
    struct luks_command *command = &work.access.command;
    struct luks_geometry geometry;
    const char *name, *key_file;
    struct lvol *lvol;

    if (!rpc_parse(params, error, REQUIRED("name", &name), REQUIRED("key_file", &key_file),
                   OPTIONAL("version", &command->version),
                   OPTIONAL("allow_discards", &allow_discards), OPTIONAL("existing", &existing),
                   OPTIONAL("check_key", &check_key), OPTIONAL("exist_ok", &exist_ok)) ||
        key_file_parse(key_file, command->key_file, error) < 0 ||
        !(lvol = find_volume(name, error)) || plan_format(command, &lvol->bdev, error) < 0)
        return NULL;
    memcpy(work.encryption.key_file, command->key_file, LUKS_KEY_FILE_BYTES);
    work.encryption.allow_discards = allow_discards;
    if (exist_ok && strcmp(lvol->record.encryption.key_file, key_file) == 0)
        return rpc_true_unless(check_opens(&lvol->bdev, command->key_file, error));
    if (existing) {
        command->action = check_key ? LUKS_UNLOCK : LUKS_INSPECT;
        work.access.check = check_alone;
    }

    struct bdev *bdev = &lvol->bdev;
    return rpc_true_unless(luks_access_keyless(&bdev, &work.access, &geometry, error)
                               ?: existing ? mark(bdev, &work.access, &geometry, error)
                                           : 0);
}

/* Returns the bdev that has the header, and what it is opened with. */
static struct bdev *find_header(const char *name, struct luks_settings *settings,
                                struct error *error)
{
    struct bdev *bdev = bdev_find(name, error);

    if (!bdev)
        return NULL;
    bdev = (struct bdev *)bdev_shown(bdev);
    if (bdev->ops == &luks_ops) {
        *settings = *luks_settings(bdev);
        return (struct bdev *)bdev->base;
    }
    if (!bdev->holds_ciphertext) {
        error_format(error, -EINVAL, "'%s' is neither an encrypted volume nor a LUKS bdev",
                     bdev_title(bdev));
        return NULL;
    }
    memcpy(settings->key_file, lvol_of(bdev)->record.encryption.key_file, LUKS_KEY_FILE_BYTES);
    settings->allow_discards = lvol_of(bdev)->record.encryption.allow_discards;
    return bdev;
}

/* Both ends of a move must have the same record and the same header. */
static int check_still(struct bdev *bdev, struct error *error)
{
    return bdev->holds_ciphertext ? lvol_check_still(lvol_of(bdev), error) : 0;
}

static int check_header_may_change(struct bdev *bdev, struct error *error)
{
    const struct bdev_user *user = TAILQ_FIRST(&bdev->users);

    return check_writable(bdev, error)
               ?: check_still(bdev, error) ?: user && !luks_on(bdev) ? check_unused(bdev, error) : 0;
}

static int apply_settings(const char *name, struct bdev *base, const struct luks_settings *settings,
                          struct error *error)
{
    struct bdev *bdev = bdev_find(name, error);

    if (!bdev)
        return error->code;
    bdev = (struct bdev *)bdev_shown(bdev);
    if (bdev->ops == &luks_ops && bdev->base == base) {
        luks_change_settings(bdev, settings);
        return 0;
    }
    if (bdev != base)
        return fail_for(error, -EBUSY, "busy", "bdev", name, "'%s' has been replaced meanwhile",
                        name);

    struct lvol_encryption encryption = lvol_of(bdev)->record.encryption;
    memcpy(encryption.key_file, settings->key_file, LUKS_KEY_FILE_BYTES);
    encryption.allow_discards = settings->allow_discards;

    int rc = lvol_set_encryption(lvol_of(bdev), &encryption, error);
    if (rc == 0 && luks_cover_of(bdev))
        luks_change_settings(luks_cover_of(bdev), settings);
    return rc;
}

/**
 * Change how an encrypted volume, a snapshot or a LUKS bdev is opened. No header is changed.
 *
 * @param key_file: The key file from now on. It must open a key slot
 */
RPC_METHOD(bdev_luks_set_key)
{
    struct luks_access access = {{LUKS_UNLOCK}, .check = check_still};
    const char *name, *key_file = NULL;
    struct luks_settings settings;
    struct luks_geometry geometry;
    bool allow_discards = false;
    struct bdev *base;

    if (!rpc_parse(params, error, REQUIRED("name", &name), OPTIONAL("key_file", &key_file),
                   OPTIONAL("allow_discards", &allow_discards)) ||
        !(base = find_header(name, &settings, error)) || check_still(base, error) < 0)
        return NULL;
    if (key_file && (key_file_parse(key_file, access.command.key_file, error) < 0 ||
                     luks_access_keyless(&base, &access, &geometry, error) < 0 ||
                     !find_header(name, &settings, error)))
        return NULL;
    if (key_file)
        memcpy(settings.key_file, access.command.key_file, LUKS_KEY_FILE_BYTES);
    if (json_is_boolean(json_object_get(params, "allow_discards")))
        settings.allow_discards = allow_discards;
    return rpc_true_unless(apply_settings(name, base, &settings, error));
}

static json_t *change_slots(json_t *params, enum luks_action action, struct error *error)
{
    struct luks_access access = {{action}, .check = check_header_may_change};
    struct luks_settings settings;
    struct luks_geometry geometry;
    const char *name, *key_file;
    struct bdev *base;

    if (!rpc_parse(params, error, REQUIRED("name", &name), REQUIRED("key_file", &key_file)) ||
        key_file_parse(key_file, access.command.other_key_file, error) < 0 ||
        !(base = find_header(name, &settings, error)))
        return NULL;
    memcpy(access.command.key_file, settings.key_file, LUKS_KEY_FILE_BYTES);
    return rpc_true_unless(luks_access_keyless(&base, &access, &geometry, error));
}

/** Give a further key a slot in an encrypted volume or a LUKS bdev, unless it has one. */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_luks_add_key)
{
    return change_slots(params, LUKS_ADD_KEY, error);
}

/** Destroy the slots that this key opens. The key that it is opened with is refused. */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_luks_remove_key)
{
    return change_slots(params, LUKS_REMOVE_KEY, error);
}

static json_t *describe(const struct bdev *bdev)
{
    const struct luks_geometry *geometry = luks_geometry(bdev);

    return json_pack("{ss ss sb sI si so}", "base_bdev", bdev->base->name, "key_file",
                     luks_settings(bdev)->key_file, "allow_discards",
                     luks_settings(bdev)->allow_discards, "header_bytes",
                     (json_int_t)geometry->offset, "sector_size", geometry->sector_bytes, "uuid",
                     uuid_to_json(geometry->uuid));
}

static void save(const struct bdev *bdev, json_t *calls)
{
    const struct luks_settings *settings = luks_settings(bdev);

    if (!bdev->is_cover)
        save_call(calls, "bdev_luks_create",
                  json_pack("{ss ss ss sb so}", "name", bdev->name, "base_bdev", bdev->base->name,
                            "key_file", settings->key_file, "allow_discards",
                            settings->allow_discards, "uuid", uuid_to_json(bdev->uuid)));
}

__attribute__((constructor)) static void register_kind(void)
{
    static struct bdev_kind kind = {&luks_ops, describe, save,
                                    BDEV_RECORD("luks", .bdev_key = "base_bdev")};

    bdev_kind_register(&kind);
}
