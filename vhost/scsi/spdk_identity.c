#include "vhost/scsi/spdk_identity.h"

#include <string.h>

#include "vhost/scsi/disk.h"
#include "vhost/scsi/wire.h"

#define NAME_FIELD_BYTES 32

/* A caller that repeats the serial of a long name must not change the WWN, which is of all of it.
 */
static const char *name_of(const struct scsi_lun *lun)
{
    const char *serial = lun->options.serial, *name = lun->disk->name;
    bool is_repeat =
        strlen(serial) == NAME_FIELD_BYTES - 1 && !strncmp(serial, name, strlen(serial));

    return serial[0] && !is_repeat ? serial : name;
}

static void put_padded(uint8_t *field, size_t bytes, const char *text)
{
    memset(field, ' ', bytes);
    memcpy(field, text, strnlen(text, bytes));
}

static void put_vendor_and_product(const struct scsi_lun *lun, uint8_t *field)
{
    put_padded(field, 8, "INTEL");
    put_padded(field + 8, 16, lun_bdev(lun)->ops->product);
}

void spdk_identity_names(const struct scsi_lun *lun, uint8_t names[28])
{
    put_vendor_and_product(lun, names);
    put_padded(names + 24, 4, "0001");
}

size_t spdk_identity_serial(const struct scsi_lun *lun, char serial[SCSI_SERIAL_BYTES_MAX + 1])
{
    size_t length = strnlen(name_of(lun), NAME_FIELD_BYTES - 1);

    memcpy(serial, name_of(lun), length);
    serial[length] = '\0';
    return length;
}

/* NAA type 2, with Intel's company id between the two parts of a 36-bit hash of the name. */
static uint64_t world_wide_name(const char *name)
{
    uint64_t hash = 0;

    /* Bytes above 127 count as this machine's `char` has them, as they did in SPDK. */
    while (*name)
        hash = hash * 131 + (uint64_t)*name++;
    return 2ULL << 60 | (hash >> 24 & 0xfff) << 48 | 0x000347ULL << 24 | (hash & 0xffffff);
}

size_t spdk_identity_designators(const struct scsi_lun *lun, uint8_t *data)
{
    put_be(data, 4, 0x61830008); /* by NAA, over SAS */
    put_be(data + 4, 8, world_wide_name(name_of(lun)));
    put_be(data + 12, 4, 0x62810000 | (24 + NAME_FIELD_BYTES)); /* by vendor */
    put_vendor_and_product(lun, data + 16);
    put_padded(data + 40, NAME_FIELD_BYTES, name_of(lun));
    return 40 + NAME_FIELD_BYTES;
}
