/* The calls to libcryptsetup. This runs only in the subprocess, and so frees nothing. */
#include <jansson.h>
#include <libcryptsetup.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/available_memory.h"
#include "target/luks/key_file.h"
#include "target/luks/subprocess.h"

#define LUKS_SECTOR 512
#define LUKS1_METADATA_BYTES (4 * KIB)
/* The most that cryptsetup chooses by itself. */
#define KDF_MEMORY_BYTES_MAX GIB
/* OWASP's advice for PBKDF2-HMAC-SHA256, and the second choice of RFC 9106 for Argon2id. */
#define PBKDF2_ITERATIONS 600000
#define ARGON2_PASSES 4 /* the RFC's 3 is less than the library allows */
#define ARGON2_KIB (64 * KIB)
#define ARGON2_LANES 4
/* The least that the library allows. Stretching adds nothing to a random key. */
#define PBKDF2_ITERATIONS_MIN 1000
/* "ring": by this start of its UUID, an import knows a header that no guest should be given. */
#define OWN_UUID_START "72696e67"

struct work {
    const struct luks_command *command;
    const char *title;
    struct crypt_device *device;
    struct luks_outcome *outcome;
    struct error *error;
};

static char complaint[200];

static void note_complaint(int level, const char *message, void *unused)
{
    if (level != CRYPT_LOG_ERROR)
        return;
    snprintf(complaint, sizeof(complaint), ": %s", message);
    /* It may quote the header, and goes into the log. */
    for (char *c = complaint; *c; c++)
        if (*c == '\n' && !c[1])
            *c = '\0';
        else if (*c < ' ' || *c > '~')
            *c = '?';
}

static int fail_in_library(const struct work *work, int rc, const char *doing)
{
    return fail(work->error, rc, "libcryptsetup cannot %s '%s'%s", doing, work->title, complaint);
}

static int refuse_header(const struct work *work, const char *why)
{
    return fail_for(work->error, -EMEDIUMTYPE, "not_luks", "bdev", work->title, "'%s' %s%s",
                    work->title, why, complaint);
}

static bool is_luks2(const struct work *work)
{
    return strcmp(crypt_get_type(work->device), CRYPT_LUKS2) == 0;
}

/* One that reaches to the device's end, whatever size that has. */
static bool has_one_open_segment(const struct work *work)
{
    const char *text;

    if (crypt_dump_json(work->device, &text, 0) < 0)
        return false;

    json_t *segments = json_object_get(json_loads(text, 0, NULL), "segments");
    const char *size = json_string_value(json_object_get(json_object_get(segments, "0"), "size"));
    return json_object_size(segments) == 1 && size && strcmp(size, "dynamic") == 0;
}

static int check_header(const struct work *work)
{
    struct crypt_device *device = work->device;
    const char *cipher = crypt_get_cipher(device), *mode = crypt_get_cipher_mode(device);
    struct crypt_params_integrity integrity = {0};
    int key_bytes = crypt_get_volume_key_size(device);
    uint32_t requirements = 0;

    if (is_luks2(work) &&
        (crypt_persistent_flags_get(device, CRYPT_FLAGS_REQUIREMENTS, &requirements) < 0 ||
         requirements || !has_one_open_segment(work)))
        return refuse_header(work, "is being reencrypted, or needs a feature that Ringway lacks; "
                                   "finish that with `cryptsetup reencrypt`");
    if (is_luks2(work) && crypt_get_integrity_info(device, &integrity) == 0 && integrity.integrity)
        return refuse_header(work, "has integrity tags, which Ringway does not keep");
    if (!cipher || !mode || strcmp(cipher, "aes") != 0 || strcmp(mode, "xts-plain64") != 0)
        return refuse_header(work, "has another cipher than aes-xts-plain64; `cryptsetup "
                                   "reencrypt --cipher` changes it");
    if (key_bytes != 32 && key_bytes != 64)
        return refuse_header(work, "has no key slot with a key of 256 or 512 bits");
    if (!crypt_get_data_offset(device))
        return refuse_header(work, "is a detached LUKS header, and has no data");
    return 0;
}

static int describe_header(const struct work *work)
{
    struct luks_outcome *outcome = work->outcome;
    struct crypt_device *device = work->device;
    uint64_t sectors = crypt_get_data_offset(device);

    outcome->geometry = (struct luks_geometry){sectors * LUKS_SECTOR, crypt_get_iv_offset(device),
                                               crypt_get_sector_size(device)};
    outcome->metadata_bytes = LUKS1_METADATA_BYTES;
    if (is_luks2(work))
        crypt_get_metadata_size(device, &outcome->metadata_bytes, NULL);
    if (sectors > BDEV_SIZE_MAX / LUKS_SECTOR || !is_power_of_two(outcome->geometry.sector_bytes) ||
        outcome->geometry.sector_bytes < LUKS_SECTOR || outcome->geometry.sector_bytes > 4 * KIB ||
        uuid_parse(crypt_get_uuid(device) ?: "", outcome->geometry.uuid) < 0)
        return refuse_header(work, "has a LUKS header with an impossible offset, sector or UUID");
    return 0;
}

static int slot_count(const struct work *work)
{
    return crypt_keyslot_max(crypt_get_type(work->device));
}

static bool is_active(const struct work *work, int slot)
{
    crypt_keyslot_info status = crypt_keyslot_status(work->device, slot);

    return status == CRYPT_SLOT_ACTIVE || status == CRYPT_SLOT_ACTIVE_LAST;
}

static bool is_within_copy(const struct work *work, int slot)
{
    uint64_t offset, length;

    return crypt_keyslot_area(work->device, slot, &offset, &length) == 0 &&
           range_fits(offset, length, LUKS_HEADER_BYTES_MAX);
}

static bool is_affordable(const struct work *work, int slot)
{
    struct crypt_pbkdf_type kdf = {0};

    return crypt_keyslot_get_pbkdf(work->device, slot, &kdf) == 0 && is_within_copy(work, slot) &&
           kdf.max_memory_kb * KIB <= MIN(KDF_MEMORY_BYTES_MAX, available_memory_bytes() / 2);
}

/* Editors add a line's end or a byte order mark, and take them away. Returns how many to try. */
static unsigned list_spellings(const struct passphrase *exact, struct passphrase spellings[4])
{
    static const char *const endings[] = {"", "\n", "\r\n"};
    struct passphrase bare = *exact;
    unsigned count = 1;

    spellings[0] = *exact;
    if (bare.length > 3 && memcmp(bare.bytes, "\xef\xbb\xbf", 3) == 0)
        bare = (struct passphrase){bare.bytes + 3, bare.length - 3};
    while (bare.length > 1 &&
           (bare.bytes[bare.length - 1] == '\r' || bare.bytes[bare.length - 1] == '\n'))
        bare.length--;
    for (size_t i = 0; i < ARRAY_SIZE(endings); i++) {
        struct passphrase other = {luks_secret_alloc(bare.length + 2),
                                   bare.length + strlen(endings[i])};

        memcpy(mempcpy(other.bytes, bare.bytes, bare.length), endings[i], strlen(endings[i]));
        if (other.length != exact->length || memcmp(other.bytes, exact->bytes, other.length) != 0)
            spellings[count++] = other;
        if (count == 4)
            break;
    }
    return count;
}

/* Takes the volume key from the first slot that opens, or with `all` finds each. Returns a mask. */
static int64_t open_slots(const struct work *work, const char *key_file, bool all)
{
    struct passphrase exact, spellings[4];
    struct luks_key *key = &work->outcome->key;
    int rc = key_file_read(key_file, work->title, &exact, work->error);
    int64_t opened = 0;
    bool has_skipped = false;

    if (rc < 0)
        return rc;
    for (unsigned i = 0, count = list_spellings(&exact, spellings); i < count; i++)
        for (int slot = 0; slot < slot_count(work) && (all || !opened); slot++) {
            size_t length = sizeof(key->bytes);

            if (!is_active(work, slot) || opened & BIT(slot))
                continue;
            if (!is_affordable(work, slot)) {
                has_skipped = true;
                continue;
            }
            rc = crypt_volume_key_get(work->device, slot, (char *)key->bytes, &length,
                                      spellings[i].bytes, spellings[i].length);
            if (rc >= 0) {
                opened |= (int64_t)BIT(slot);
                key->length = length;
            } else if (rc == -ENOMEM) {
                return fail_in_library(work, rc, "derive the key of");
            }
        }
    if (opened)
        return opened;
    if (has_skipped)
        return fail_for(
            work->error, -E2BIG, "key_costly", "bdev", work->title,
            "'%s' has a key slot that needs more than 1 GiB or half the free memory, or "
            "lies past 16 MiB, and '%s' opens no other; make that slot cheaper with "
            "`cryptsetup luksConvertKey --pbkdf-memory`",
            work->title, key_file);
    return fail_for(work->error, -EKEYREJECTED, "key_wrong", "bdev", work->title,
                    "the key in '%s' opens no key slot of '%s'", key_file, work->title);
}

/* The costs are fixed, since each restart pays them again, while guests wait. */
static int choose_kdf(const struct work *work, bool may_use_argon2, const struct passphrase *key)
{
    struct crypt_pbkdf_type kdf = {CRYPT_KDF_PBKDF2, "sha256", .iterations = PBKDF2_ITERATIONS,
                                   .flags = CRYPT_PBKDF_NO_BENCHMARK};

    if (passphrase_is_random(key))
        kdf.iterations = PBKDF2_ITERATIONS_MIN;
    else if (may_use_argon2)
        kdf = (struct crypt_pbkdf_type){CRYPT_KDF_ARGON2ID,
                                        "sha256",
                                        .iterations = ARGON2_PASSES,
                                        .max_memory_kb = ARGON2_KIB,
                                        .parallel_threads = ARGON2_LANES,
                                        .flags = CRYPT_PBKDF_NO_BENCHMARK};

    int rc = crypt_set_pbkdf_type(work->device, &kdf);
    return rc < 0 ? fail_in_library(work, rc, "choose a key derivation for") : 0;
}

/* With no `key`, it is that of a header which has just been made. */
static int add_slot(const struct work *work, const struct luks_key *key,
                    const struct passphrase *passphrase)
{
    int slot = crypt_keyslot_add_by_volume_key(
        work->device, CRYPT_ANY_SLOT, key ? (const char *)key->bytes : NULL, key ? key->length : 0,
        passphrase->bytes, passphrase->length);

    if (slot < 0 || !is_within_copy(work, slot))
        return fail_in_library(work, -ENOSPC, "add a key slot to");
    return 0;
}

static int format(const struct work *work)
{
    struct crypt_params_luks1 first = {"sha256"};
    struct crypt_params_luks2 second = {.sector_size = work->command->sector_bytes};
    bool is_second = work->command->version == 2;
    struct passphrase passphrase;
    char uuid_text[UUID_STR_LEN];
    uuid_t uuid;
    int rc;

    if ((rc = key_file_read(work->command->key_file, work->title, &passphrase, work->error)) < 0 ||
        (rc = choose_kdf(work, is_second, &passphrase)) < 0)
        return rc;
    uuid_generate_random(uuid);
    uuid_unparse_lower(uuid, uuid_text);
    memcpy(uuid_text, OWN_UUID_START, sizeof(OWN_UUID_START) - 1);
    if ((rc = crypt_set_data_offset(work->device, LUKS_OWN_HEADER_BYTES / LUKS_SECTOR)) < 0 ||
        (rc = crypt_format(work->device, is_second ? CRYPT_LUKS2 : CRYPT_LUKS1, "aes",
                           "xts-plain64", uuid_text, NULL, LUKS_KEY_BYTES_MAX,
                           is_second ? (void *)&second : (void *)&first)) < 0)
        return fail_in_library(work, rc, "format");
    return add_slot(work, NULL, &passphrase) ?: describe_header(work);
}

static int add_key(const struct work *work)
{
    const char *key_file = work->command->other_key_file;
    struct luks_key *key = luks_secret_alloc(sizeof(*key));
    struct passphrase passphrase;
    int64_t opened = open_slots(work, work->command->key_file, false);

    if (opened < 0)
        return (int)opened;
    *key = work->outcome->key;
    if (open_slots(work, key_file, false) > 0)
        return 0;
    return key_file_read(key_file, work->title, &passphrase, work->error)
               ?: choose_kdf(work, is_luks2(work), &passphrase) ?: add_slot(work, key, &passphrase);
}

static int remove_key(const struct work *work)
{
    const struct luks_command *command = work->command;
    int64_t kept = open_slots(work, command->key_file, false);
    int64_t going = kept < 0 ? kept : open_slots(work, command->other_key_file, true);
    int rc;

    if (going < 0)
        return (int)going;
    if (going & kept)
        return fail(work->error, -EBUSY,
                    "'%s' has the key that '%s' is unlocked with; give it another key first",
                    command->other_key_file, work->title);
    for (int slot = 0; slot < slot_count(work); slot++)
        if (going & BIT(slot) && (rc = crypt_keyslot_destroy(work->device, slot)) < 0)
            return fail_in_library(work, rc, "destroy a key slot of");
    return 0;
}

int luks_execute_command(const struct luks_command *command, int image,
                         struct luks_outcome *outcome, struct error *error)
{
    struct work work = {command, command->title, NULL, outcome, error};
    char path[32];
    int64_t rc;

    crypt_set_log_callback(NULL, note_complaint, NULL);
    crypt_metadata_locking(NULL, false); /* the copy is this process's alone */
    snprintf(path, sizeof(path), "/proc/self/fd/%d", image);
    if ((rc = crypt_init(&work.device, path)) < 0)
        return fail_in_library(&work, (int)rc, "open the header of");
    if (command->action == LUKS_FORMAT)
        return format(&work);
    if (crypt_load(work.device, CRYPT_LUKS, NULL) < 0)
        return refuse_header(&work, "has no valid LUKS header");
    if ((rc = check_header(&work)) < 0 || (rc = describe_header(&work)) < 0 ||
        command->action == LUKS_INSPECT)
        return (int)rc;
    if (command->action == LUKS_UNLOCK)
        return (rc = open_slots(&work, command->key_file, false)) < 0 ? (int)rc : 0;
    rc = command->action == LUKS_ADD_KEY ? add_key(&work) : remove_key(&work);
    explicit_bzero(&outcome->key, sizeof(outcome->key));
    return (int)rc;
}
