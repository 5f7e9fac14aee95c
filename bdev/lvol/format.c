#include "bdev/lvol/format.h"

#include <string.h>
#ifdef __x86_64__
#include <xxh_x86dispatch.h>
#else
#include <xxhash.h>
#endif

#include "base/crc32c.h"

static bool is_region(uint32_t bytes, uint32_t unit)
{
    return bytes && bytes % unit == 0 && bytes <= LVOL_REGION_BYTES_MAX;
}

bool lvol_geometry_is_valid(const struct lvol_super *super)
{
    return is_power_of_two(super->block_size) && super->block_size >= LVOL_SECTOR &&
           super->block_size <= LVOL_PAGE && is_power_of_two(super->cluster_bytes) &&
           super->cluster_bytes >= LVOL_PAGE && super->cluster_bytes <= LVOL_CLUSTER_BYTES_MAX &&
           is_region(super->catalog_bytes, LVOL_PAGE) &&
           is_region(super->table_bytes, super->block_size);
}

struct lvol_layout lvol_layout_of(const struct lvol_super *super)
{
    struct lvol_layout layout = {
        .shift = __builtin_ctz(super->cluster_bytes),
        .header_clusters = howmany(2 * (LVOL_PAGE + super->catalog_bytes), super->cluster_bytes),
        .table_clusters = howmany(super->table_bytes, super->cluster_bytes),
        .table_sectors = super->table_bytes / LVOL_SECTOR,
    };

    layout.group_clusters = layout.table_clusters + layout.table_sectors * LVOL_SECTOR_OWNERS;
    return layout;
}

unsigned lvol_default_part_shift(const struct lvol_layout *layout)
{
    return __builtin_ctzll(MAX(LVOL_PAGE, BIT(layout->shift) / LVOL_PARTS));
}

uint32_t lvol_clusters_in(const struct lvol_layout *layout, uint64_t bytes)
{
    uint32_t count = MIN(bytes >> layout->shift, LVOL_STORE_CLUSTERS_MAX);

    if (count <= layout->header_clusters + layout->table_clusters)
        return 0;

    uint32_t rest = (count - layout->header_clusters) % layout->group_clusters;
    return rest <= layout->table_clusters ? count - rest : count;
}

uint32_t lvol_sector_of(const struct lvol_layout *layout, uint32_t cluster)
{
    uint32_t group = (cluster - layout->header_clusters) / layout->group_clusters;
    uint32_t place = (cluster - layout->header_clusters) % layout->group_clusters;

    return group * layout->table_sectors + (place - layout->table_clusters) / LVOL_SECTOR_OWNERS;
}

static uint32_t group_start(const struct lvol_layout *layout, uint32_t sector)
{
    return layout->header_clusters + sector / layout->table_sectors * layout->group_clusters;
}

uint32_t lvol_first_cluster_of(const struct lvol_layout *layout, uint32_t sector)
{
    return group_start(layout, sector) + layout->table_clusters +
           sector % layout->table_sectors * LVOL_SECTOR_OWNERS;
}

uint64_t lvol_sector_offset(const struct lvol_layout *layout, uint32_t sector)
{
    return ((uint64_t)group_start(layout, sector) << layout->shift) +
           sector % layout->table_sectors * LVOL_SECTOR;
}

uint32_t lvol_sector_crc(const void *sector)
{
    return crc32c(0, sector, LVOL_SECTOR - sizeof(uint32_t));
}

/* A table and its copy have the same sectors. */
static uint32_t stored_number(enum lvol_area area, uint32_t number)
{
    return (uint32_t)area / 2 << 30 | number;
}

void lvol_sector_sign(struct lvol_sector *sector, const uuid_t store, enum lvol_area area,
                      uint32_t number)
{
    memcpy(sector->store, store, sizeof(sector->store));
    sector->number = stored_number(area, number);
    sector->crc = lvol_sector_crc(sector);
}

bool lvol_sector_is_whole(const struct lvol_sector *sector, const uuid_t store, enum lvol_area area,
                          uint32_t number)
{
    return sector->number == stored_number(area, number) &&
           memcmp(sector->store, store, sizeof(sector->store)) == 0 &&
           sector->crc == lvol_sector_crc(sector);
}

bool lvol_sector_correct(struct lvol_sector *sector, const uuid_t store, enum lvol_area area,
                         uint32_t number)
{
    struct lvol_sector trial = *sector;

    if (!crc32c_correct_byte(&trial, sizeof(trial)) ||
        !lvol_sector_is_whole(&trial, store, area, number))
        return false;
    *sector = trial;
    return true;
}

uint64_t lvol_hash_parts(uint64_t hash, const char *data, size_t bytes, unsigned part_shift)
{
    for (const char *end = data + bytes; data < end; data += BIT(part_shift))
        hash = XXH3_64bits_withSeed(data, BIT(part_shift), hash);
    return hash;
}
