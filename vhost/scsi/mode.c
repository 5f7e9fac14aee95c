/*
 * Mode pages. The write cache cannot be switched: a guest that had turned it off would send no
 * flushes, and would not repeat its choice after a restart of the daemon.
 */
#include "vhost/scsi/command.h"

#define PAGE_BYTES_MAX 20
#define DATA_BYTES_MAX 256
#define ALL_PAGES 0x3f
#define ALL_SUBPAGES 0xff
#define D_SENSE 0x04 /* in byte 2 of the control page */
#define SWP 0x08     /* in its byte 4 */

enum {
    PAGE_RECOVERY = 0x01,
    PAGE_CACHING = 0x08,
    PAGE_CONTROL = 0x0a
};
enum values {
    CURRENT,
    CHANGEABLE,
    DEFAULT,
    SAVED
};

/* Fills in zeroed data. Returns the page's length, or 0 when there is no such page. */
static size_t fill_page(const struct scsi_lun *lun, unsigned code, enum values values,
                        uint8_t *page)
{
    struct scsi_modes modes = lun->disk->modes;
    bool mask = values == CHANGEABLE, settable = mask && !is_isolated(lun);

    if (values != CURRENT)
        modes = (struct scsi_modes){settable, settable};
    if (code == PAGE_RECOVERY) {
        page[1] = 10;
        page[2] = mask ? 0 : 0xc0; /* it reallocates by itself */
    } else if (code == PAGE_CACHING) {
        page[1] = 18;
        page[2] = mask || lun->options.write_through ? 0 : 0x04; /* WCE */
    } else if (code == PAGE_CONTROL) {
        page[1] = 10;
        page[2] = modes.descriptor_sense ? D_SENSE : 0;
        page[3] = mask ? 0 : 0x10; /* commands may be reordered freely */
        page[4] = modes.write_protected ? SWP : 0;
        put_be(page + 8, 2, mask ? 0 : UINT16_MAX); /* no limit on being busy */
    } else {
        return 0;
    }
    page[0] = code;
    return 2 + page[1];
}

static size_t fill_block_descriptor(const struct scsi_lun *lun, bool is_long, uint8_t *data)
{
    if (is_long) {
        put_be(data, 8, capacity_of(lun));
        put_be(data + 12, 4, lun_bdev(lun)->block_size);
        return 16;
    }
    put_be(data, 4, MIN(capacity_of(lun), UINT32_MAX));
    put_be(data + 5, 3, lun_bdev(lun)->block_size);
    return 8;
}

void scsi_mode_sense(struct scsi_command *command)
{
    const struct scsi_lun *lun = command->lun;
    const uint8_t *cdb = command->cdb;
    bool is_short = cdb_bytes(cdb[0]) == 6, long_descriptor = cdb[1] & 0x10;
    unsigned wanted = cdb[2] & ALL_PAGES, width = is_short ? 1 : 2, header = 4 * width;
    enum values values = cdb[2] >> 6;
    uint8_t data[DATA_BYTES_MAX] = {0};
    size_t descriptor =
        cdb[1] & 0x08 ? 0 : fill_block_descriptor(lun, long_descriptor, data + header);
    size_t bytes = header + descriptor;

    if (values == CHANGEABLE)
        memset(data + header, 0, descriptor);
    for (unsigned code = 0; code < ALL_PAGES; code++)
        if (wanted == code || wanted == ALL_PAGES)
            bytes += fill_page(lun, code, values, data + bytes);
    put_be(data, width, bytes - width);
    data[width + 1] = (lun->denied & ACCESS_MODIFY ? 0x80 : 0) | 0x10; /* WP, DPOFUA */
    if (descriptor == 16)
        data[4] = 0x01;
    put_be(data + header - width, width, descriptor);

    if (values == SAVED)
        scsi_fail(command, SENSE_CANNOT_SAVE);
    else if (bytes == header + descriptor)
        scsi_fail_field(command, 2);
    else if (cdb[3] && cdb[3] != ALL_SUBPAGES)
        scsi_fail_field(command, 3);
    else
        scsi_reply(command, data, bytes, is_short ? cdb[4] : get_be(cdb + 7, 2));
}

/* These return 0, the place of a byte that is wrong plus 1, or CUT_SHORT. */
#define CUT_SHORT (-1)

static int parse_pages(const struct scsi_lun *lun, const uint8_t *data, size_t at, size_t bytes,
                       struct scsi_modes *modes)
{
    while (at < bytes) {
        uint8_t current[PAGE_BYTES_MAX] = {0}, mask[PAGE_BYTES_MAX] = {0};
        const uint8_t *page = data + at;
        unsigned code = page[0] & 0x7f; /* with the bit for a subpage, of which there are none */
        size_t length = fill_page(lun, code, CURRENT, current);

        if (!length)
            return at + 1;
        if (at + 1 < bytes && page[1] != current[1])
            return at + 2;
        if (at + length > bytes)
            return CUT_SHORT;
        fill_page(lun, code, CHANGEABLE, mask);
        for (size_t i = 2; i < length; i++)
            if ((page[i] ^ current[i]) & ~mask[i])
                return at + i + 1;
        if (code == PAGE_CONTROL)
            *modes = (struct scsi_modes){page[2] & D_SENSE, page[4] & SWP};
        at += length;
    }
    return 0;
}

static int parse_list(const struct scsi_lun *lun, const uint8_t *data, size_t bytes, unsigned width,
                      struct scsi_modes *modes)
{
    size_t header = 4 * width, descriptor = get_be(data + header - width, width);
    bool is_long = width == 2 && (data[4] & 0x01);
    uint8_t current[16] = {0};

    if (header + descriptor > bytes)
        return CUT_SHORT;
    if (descriptor) {
        unsigned count_bytes = is_long ? 8 : 4;
        /* A number of blocks of 0 leaves it as it is. */
        unsigned skip = get_be(data + header, count_bytes) ? 0 : count_bytes;

        if (descriptor != fill_block_descriptor(lun, is_long, current))
            return header - width + 1;
        if (memcmp(data + header + skip, current + skip, descriptor - skip) != 0)
            return header + 1;
    }
    return parse_pages(lun, data, header + descriptor, bytes, modes);
}

static void apply(struct scsi_lun *lun, struct scsi_modes modes)
{
    struct scsi_disk *disk = lun->disk;
    struct scsi_lun *other;

    if (memcmp(&modes, &disk->modes, sizeof(modes)) == 0)
        return;
    disk->modes = modes;
    scsi_disk_update_access(disk);
    LIST_FOREACH (other, &disk->luns, link)
        if (other != lun)
            scsi_raise(other, ATTENTION_MODE_CHANGED);
}

void scsi_mode_select(struct scsi_command *command)
{
    const uint8_t *cdb = command->cdb;
    bool is_short = cdb_bytes(cdb[0]) == 6;
    size_t bytes = is_short ? cdb[4] : get_be(cdb + 7, 2);
    struct scsi_modes modes = command->lun->disk->modes;
    uint8_t data[DATA_BYTES_MAX] = {0};

    if (bytes > sizeof(data) || (bytes && !cdb[1])) {
        scsi_fail_field(command, cdb[1] ? 7 : 1);
        return;
    }
    if (!scsi_take_data(command, bytes))
        return;
    scsi_copy_data(command, data, 0, bytes);

    int fault = bytes ? parse_list(command->lun, data, bytes, is_short ? 1 : 2, &modes) : 0;
    if (fault == CUT_SHORT) {
        scsi_fail(command, SENSE_LIST_LENGTH);
    } else if (fault) {
        scsi_fail_parameter(command, fault - 1);
    } else {
        apply(command->lun, modes);
        scsi_end(command);
    }
}
