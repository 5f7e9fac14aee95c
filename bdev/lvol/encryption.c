/* The note in the catalog that a volume is a LUKS device. A store itself sees only ciphertext. */
#include "bdev/lvol/internal.h"

int lvol_set_encryption(struct lvol *lvol, const struct lvol_encryption *encryption,
                        struct error *error)
{
    struct lvol_record record = lvol->record;
    int rc = lvol_begin(lvol->store, error);

    if (rc < 0)
        return rc;
    record.encryption = *encryption;
    rc = lvol_commit_record(lvol, &record);
    lvol->bdev.holds_ciphertext = lvol_is_encrypted(lvol);
    return lvol_end(lvol->store, rc, error);
}

bool lvol_encryption_is_valid(const struct lvol_record *record)
{
    const struct lvol_encryption *encryption = &record->encryption;

    return !encryption->header_bytes ||
           (encryption->header_bytes < record->size && encryption->key_file[0] &&
            !encryption->key_file[sizeof(encryption->key_file) - 1]);
}
