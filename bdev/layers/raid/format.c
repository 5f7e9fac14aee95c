#include "bdev/layers/raid/format.h"

#include <stdlib.h>
#include <string.h>

#include "base/control.h"
#include "base/crc32c.h"
#include "base/host_id.h"

#define SECTOR_BYTES 512
#define PAYLOAD_BYTES (RAID_REGIONS_PER_SECTOR / 8)
#define PAGE_BYTES_MIN 4096
#define PAGE_BYTES_MAX 65536

static void make_seal(const struct raid_super *super, const char *host, uuid_t seal)
{
    char text[HOST_ID_BYTES + offsetof(struct raid_super, seal)] = {0};

    memcpy(text, host, strnlen(host, HOST_ID_BYTES));
    memcpy(text + HOST_ID_BYTES, super, offsetof(struct raid_super, seal));
    uuid_generate_sha1(seal, super->id, text, sizeof(text));
}

static void put_crc(char *sector)
{
    uint32_t crc = crc32c(0, sector, PAYLOAD_BYTES);

    memcpy(sector + PAYLOAD_BYTES, &crc, sizeof(crc));
}

static bool has_crc(const char *sector)
{
    uint32_t crc = crc32c(0, sector, PAYLOAD_BYTES);

    return memcmp(sector + PAYLOAD_BYTES, &crc, sizeof(crc)) == 0;
}

void raid_put_super(char *pages, struct raid_super super, unsigned slot, const char *host)
{
    super.slot = slot;
    make_seal(&super, host, super.seal);
    put_crc((char *)&super);
    memcpy(pages, &super, sizeof(super));
    memcpy(pages + raid_page_bytes(super.block_size), &super, sizeof(super));
}

void raid_put_bitmap(char *pages, uint32_t block_size, const uint8_t *dirty)
{
    char *sector = pages + (size_t)RAID_BITMAP_PAGE * raid_page_bytes(block_size);

    for (size_t i = 0; i < RAID_BITMAP_SECTORS; i++, sector += SECTOR_BYTES) {
        memcpy(sector, dirty + i * PAYLOAD_BYTES, PAYLOAD_BYTES);
        put_crc(sector);
    }
}

static bool is_sound_mirror(const struct raid_super *super)
{
    for (unsigned i = 0; i < MIRROR_LEGS_MAX; i++)
        if ((super->in_sync & BIT(i) || i == super->slot) && uuid_is_null(super->members[i].id))
            return false;
    return super->leg_count <= MIRROR_LEGS_MAX && super->slot < MIRROR_LEGS_MAX && super->in_sync &&
           super->in_sync < BIT(MIRROR_LEGS_MAX) && !super->strip_bytes &&
           is_power_of_two(super->region_bytes) && super->region_bytes >= super->block_size &&
           super->region_bytes <= BDEV_SIZE_MAX &&
           howmany(super->data_bytes, super->region_bytes) <= (uint64_t)RAID_REGIONS_MAX &&
           super->generation && super->generation < BIT(62) && !uuid_is_null(super->lineage);
}

static bool is_sound_stripe(const struct raid_super *super)
{
    return super->leg_count <= RAID_LEGS_MAX && super->slot < super->leg_count &&
           is_power_of_two(super->strip_bytes) && super->strip_bytes >= super->block_size &&
           super->strip_bytes <= GIB && super->data_bytes % super->strip_bytes == 0 &&
           super->data_bytes <= BDEV_SIZE_MAX / super->leg_count;
}

static bool is_sound(const struct raid_super *super, const struct bdev *bdev)
{
    return bdev_check_block_size(super->block_size, &(struct error){0}) == 0 &&
           super->block_size >= bdev->block_size && super->leg_count && !uuid_is_null(super->id) &&
           super->data_offset >= (uint64_t)RAID_PAGES * raid_page_bytes(super->block_size) &&
           super->data_bytes && range_fits(super->data_offset, super->data_bytes, bdev->size) &&
           (super->data_offset | super->data_bytes) % super->block_size == 0 &&
           (super->level == RAID_MIRROR ? is_sound_mirror(super)
                                        : super->level == RAID_STRIPE && is_sound_stripe(super));
}

static void consider(struct raid_label *label, const char *pages, size_t at,
                     const struct bdev *bdev)
{
    struct raid_super super;

    memcpy(&super, pages + at, sizeof(super));
    if (memcmp(super.magic, RAID_MAGIC, sizeof(super.magic)) != 0)
        return;
    label->kind = MAX(label->kind, LABEL_DAMAGED);
    if (!has_crc(pages + at))
        return;
    if (super.version > RAID_VERSION)
        label->kind = MAX(label->kind, LABEL_NEWER);
    else if (super.version && is_sound(&super, bdev) &&
             (!at || at == raid_page_bytes(super.block_size)) &&
             (label->kind != LABEL_VALID || super.generation > label->super.generation)) {
        label->kind = LABEL_VALID;
        label->super = super;
    }
}

size_t raid_label_bytes(const struct bdev *bdev)
{
    return MIN(bdev->size, (size_t)RAID_PAGES * PAGE_BYTES_MAX);
}

void raid_label_parse(struct raid_label *label, const char *pages, const struct bdev *bdev)
{
    size_t bytes = raid_label_bytes(bdev);
    char buffer[HOST_ID_BYTES];
    const char *host = host_id(buffer);
    uuid_t seal;

    *label = (struct raid_label){LABEL_NONE};
    /* The second copy is a page further on, and only the first could say how large that is. */
    for (size_t at = 0; at <= PAGE_BYTES_MAX && at < bytes; at = at ? 2 * at : PAGE_BYTES_MIN)
        if (label->kind != LABEL_VALID || at == raid_page_bytes(label->super.block_size))
            consider(label, pages, at, bdev);
    if (label->kind != LABEL_VALID)
        return;
    make_seal(&label->super, host, seal);
    label->sealed = uuid_compare(seal, label->super.seal) == 0;

    const char *sector =
        pages + (size_t)RAID_BITMAP_PAGE * raid_page_bytes(label->super.block_size);
    for (size_t i = 0; i < RAID_BITMAP_SECTORS; i++, sector += SECTOR_BYTES)
        if (has_crc(sector))
            memcpy(label->dirty + i * PAYLOAD_BYTES, sector, PAYLOAD_BYTES);
        else
            memset(label->dirty + i * PAYLOAD_BYTES, 0xff, PAYLOAD_BYTES);
}

int raid_label_erase(struct bdev *bdev, struct error *error)
{
    CONTROL_UNLOCKED("its storage");
    int rc = bdev_io_wait(bdev, BDEV_WRITE_ZEROES, BDEV_FUA, 0, raid_label_bytes(bdev), NULL);

    return rc < 0 ? fail(error, rc, "cannot write to bdev '%s'", bdev->name) : 0;
}
