/* What a disk says that it is: INQUIRY, REPORT LUNS, capacity and provisioning. */
#include "vhost/scsi/command.h"
#include "vhost/scsi/spdk_identity.h"

#define VENDOR "Ringway "
#define PRODUCT "Virtual disk    "
#define REVISION "0001"
#define SERIAL_BYTES 32
#define PAGE_BYTES_MAX 128
#define NO_DEVICE 0x7f

/* These fill in zeroed data, and return its length. A page's header is left to the caller. */
typedef size_t page_fn(const struct scsi_lun *lun, uint8_t *data);

static size_t standard_data(const struct scsi_lun *lun, uint8_t *data)
{
    static const char names[] = VENDOR PRODUCT REVISION;
    static const uint16_t standards[] = {0x00a0, 0x0460, 0x04c0}; /* SAM-5, SPC-4, SBC-3 */
    const size_t bytes = 96;

    data[2] = 0x06; /* SPC-4 */
    data[3] = 0x12; /* HISUP, and the format of this data */
    data[4] = bytes - 5;
    data[7] = 0x02; /* CMDQUE */
    memcpy(data + 8, names, sizeof(names) - 1);
    if (lun && lun->options.as_spdk)
        spdk_identity_names(lun, data + 8);
    for (size_t i = 0; i < ARRAY_SIZE(standards); i++)
        put_be(data + 58 + 2 * i, 2, standards[i]);
    return bytes;
}

size_t scsi_lun_serial(const struct scsi_lun *lun, char serial[SCSI_SERIAL_BYTES_MAX + 1])
{
    if (lun->options.as_spdk)
        return spdk_identity_serial(lun, serial);
    if (lun->options.serial[0])
        return stpcpy(serial, lun->options.serial) - serial;
    for (unsigned i = 0; i < SERIAL_BYTES; i++)
        serial[i] = "0123456789abcdef"[lun->disk->uuid[i / 2] >> (i % 2 ? 0 : 4) & 0x0f];
    serial[SERIAL_BYTES] = '\0';
    return SERIAL_BYTES;
}

static size_t serial_page(const struct scsi_lun *lun, uint8_t *data)
{
    /* SPDK counts the terminator. */
    return 4 + scsi_lun_serial(lun, (char *)data + 4) + lun->options.as_spdk;
}

void scsi_make_naa(uint8_t naa[8], const uuid_t space, const char *name)
{
    uuid_t hash;

    uuid_generate_sha1(hash, space, name, strlen(name));
    memcpy(naa, hash + 8, 8);
    naa[0] = 0x30 | (naa[0] & 0x0f);
}

static size_t unit_designators(const struct scsi_lun *lun, uint8_t *data)
{
    static const char vendor[8] = VENDOR;

    put_be(data, 4, 0x01030008); /* by NAA */
    scsi_make_naa(data + 4, lun->disk->uuid, "");

    size_t bytes = scsi_lun_serial(lun, (char *)data + 24);
    put_be(data + 12, 4, 0x02010000 | (sizeof(vendor) + bytes)); /* by vendor */
    memcpy(data + 16, vendor, sizeof(vendor));
    return 24 + bytes;
}

static size_t identification_page(const struct scsi_lun *lun, uint8_t *data)
{
    size_t bytes = 4 + (lun->options.as_spdk ? spdk_identity_designators(lun, data + 4)
                                             : unit_designators(lun, data + 4));

    put_be(data + bytes, 4, 0x01140004); /* the relative target port */
    put_be(data + bytes + 4, 4, 1);
    return bytes + 8;
}

static unsigned blocks_per_physical(const struct scsi_lun *lun)
{
    return lun_bdev(lun)->physical_block_size >> lun->block_shift;
}

static size_t limits_page(const struct scsi_lun *lun, uint8_t *data)
{
    data[5] = lun_bdev(lun)->shared ? 0 : compare_blocks_max(lun);
    put_be(data + 6, 2, blocks_per_physical(lun));
    put_be(data + 8, 4, SCSI_TRANSFER_BYTES_MAX >> lun->block_shift);
    put_be(data + 20, 4, UNMAP_BYTES_MAX >> lun->block_shift);
    put_be(data + 24, 4, UNMAP_RANGES_MAX);
    put_be(data + 28, 4, lun_bdev(lun)->discard_bytes >> lun->block_shift);
    put_be(data + 36, 8, SAME_BYTES_MAX >> lun->block_shift);
    return 64;
}

static size_t characteristics_page(const struct scsi_lun *lun, uint8_t *data)
{
    put_be(data + 4, 2, 1); /* it does not rotate */
    return 64;
}

/* No LBPRZ: a bdev's discard does not promise zeros. */
static size_t provisioning_page(const struct scsi_lun *lun, uint8_t *data)
{
    data[5] = 0xe0; /* UNMAP, and both sizes of WRITE SAME with the UNMAP bit */
    data[6] = 0x02; /* thin */
    return 8;
}

static page_fn list_page;

static const struct {
    uint8_t code;
    page_fn *fill;
} pages[] = {{0x00, list_page},   {0x80, serial_page},          {0x83, identification_page},
             {0xb0, limits_page}, {0xb1, characteristics_page}, {0xb2, provisioning_page}};

static size_t list_page(const struct scsi_lun *lun, uint8_t *data)
{
    size_t count = lun ? ARRAY_SIZE(pages) : 1;

    for (size_t i = 0; i < count; i++)
        data[4 + i] = pages[i].code;
    return 4 + count;
}

void scsi_inquiry(struct scsi_command *command)
{
    const struct scsi_lun *lun = command->lun;
    const uint8_t *cdb = command->cdb;
    uint8_t data[PAGE_BYTES_MAX] = {lun ? 0 : NO_DEVICE};
    size_t bytes = !cdb[1] && !cdb[2] ? standard_data(lun, data) : 0;

    for (size_t i = 0; cdb[1] && i < (lun ? ARRAY_SIZE(pages) : 1); i++)
        if (pages[i].code == cdb[2]) {
            bytes = pages[i].fill(lun, data);
            data[1] = cdb[2];
            put_be(data + 2, 2, bytes - 4);
        }
    if (bytes)
        scsi_reply(command, data, bytes, get_be(cdb + 3, 2));
    else
        scsi_fail_field(command, 2);
}

void scsi_report_luns(struct scsi_command *command)
{
    enum {
        ORDINARY,
        WELL_KNOWN,
        BOTH
    };
    uint8_t data[8 + 8 * SCSI_LUNS] = {0};
    size_t bytes = 8;

    if (command->cdb[2] > BOTH) {
        scsi_fail_field(command, 2);
        return;
    }
    for (unsigned i = 0; i < SCSI_LUNS && command->cdb[2] != WELL_KNOWN; i++) {
        struct scsi_lun *lun = scsi_find_lun(command->target, i);

        if (!lun)
            continue;
        __atomic_fetch_and(&lun->attentions, ~(1U << ATTENTION_LUNS_CHANGED), __ATOMIC_ACQUIRE);
        data[bytes + 1] = i;
        bytes += 8;
    }
    put_be(data, 4, bytes - 8);
    scsi_reply(command, data, bytes, get_be(command->cdb + 6, 4));
}

void scsi_read_capacity_10(struct scsi_command *command)
{
    uint8_t data[8];

    if (!command->cdb[8] && get_be(command->cdb + 2, 4)) {
        scsi_fail_field(command, 2);
        return;
    }
    put_be(data, 4, MIN(capacity_of(command->lun) - 1, UINT32_MAX));
    put_be(data + 4, 4, lun_bdev(command->lun)->block_size);
    scsi_reply(command, data, sizeof(data), sizeof(data));
}

void scsi_read_capacity_16(struct scsi_command *command)
{
    uint8_t data[32] = {0};

    put_be(data, 8, capacity_of(command->lun) - 1);
    put_be(data + 8, 4, lun_bdev(command->lun)->block_size);
    data[13] = __builtin_ctz(blocks_per_physical(command->lun));
    data[14] = 0x80; /* LBPME */
    scsi_reply(command, data, sizeof(data), get_be(command->cdb + 10, 4));
}

/* A bdev does not tell which of its blocks have space, so all are "mapped or unknown". */
void scsi_get_lba_status(struct scsi_command *command)
{
    uint64_t lba = get_be(command->cdb + 2, 8), capacity = capacity_of(command->lun);
    uint8_t data[24] = {0};

    if (lba >= capacity) {
        scsi_fail(command, SENSE_OUT_OF_RANGE);
        return;
    }
    put_be(data, 4, sizeof(data) - 4);
    put_be(data + 8, 8, lba);
    put_be(data + 16, 4, MIN(capacity - lba, BIT(31)));
    scsi_reply(command, data, sizeof(data), get_be(command->cdb + 10, 4));
}

/* The lists that were asked for, in that format, and empty. */
void scsi_read_defects(struct scsi_command *command)
{
    const uint8_t *cdb = command->cdb;
    bool is_short = cdb_bytes(cdb[0]) == 10;
    uint8_t data[8] = {0, cdb[is_short ? 2 : 1]};

    scsi_reply(command, data, is_short ? 4 : 8, is_short ? get_be(cdb + 7, 2) : get_be(cdb + 6, 4));
}
