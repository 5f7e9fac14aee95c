/*
 * What a leg holds in front of its data: two copies of the superblock, and a mirror's bitmap of
 * dirty regions, one page each. docs/raid.md describes the format. Reactors must not call these
 * functions, unless a function says otherwise.
 */
#pragma once

#include "bdev/layers/raid.h"

#define RAID_MAGIC "RINGRAID"
#define RAID_VERSION 1
#define RAID_DATA_OFFSET MIB
#define RAID_REGION_BYTES_MIN (16 * MIB)
#define RAID_PAGES 3
#define RAID_BITMAP_PAGE 2
#define RAID_BITMAP_SECTORS 8
#define RAID_REGIONS_PER_SECTOR (508 * 8)
#define RAID_REGIONS_MAX (RAID_BITMAP_SECTORS * RAID_REGIONS_PER_SECTOR)

/* A leg of a mirror, which differs from those in sync only within dirty regions. */
struct raid_member {
    uuid_t id; /* random; null for none */
    /* The generation of its own superblock is at least the first, and at most the second. */
    uint64_t since, until;
};

/* It fits in one sector, so that no write can tear it. */
struct raid_super {
    char magic[8];
    uint32_t version;
    uint8_t level, leg_count;
    uint8_t slot;    /* of this leg */
    uint8_t in_sync; /* a bit for each member that has all acknowledged writes */
    uuid_t id;       /* of the array; random */
    uuid_t uuid;     /* of its bdev */
    uint32_t block_size, strip_bytes;
    uint64_t data_offset, data_bytes; /* on each leg */
    uint64_t region_bytes;
    uint64_t generation; /* grows with each write of the superblocks */
    /* A start by force begins a new lineage, at that generation of the old one. */
    uuid_t lineage, parent_lineage;
    uint64_t fork_generation;
    struct raid_member members[MIRROR_LEGS_MAX];
    uint8_t reserved[236];
    uuid_t seal; /* a hash of all before it and of the host's id */
    uint32_t crc;
};

_Static_assert(sizeof(struct raid_super) == 512, "a superblock is one sector");

/* What was read from a leg. */
struct raid_label {
    enum {
        LABEL_NONE,
        LABEL_UNREADABLE,
        LABEL_DAMAGED,
        LABEL_NEWER,
        LABEL_VALID,
    } kind;
    bool sealed; /* by this host */
    struct raid_super super;
    uint8_t dirty[RAID_REGIONS_MAX / 8]; /* set also for each region of a damaged sector */
};

static inline uint32_t raid_page_bytes(uint32_t block_size)
{
    return MAX(block_size, 4096);
}

/* Returns how many bytes from a bdev's start raid_label_parse() needs. */
size_t raid_label_bytes(const struct bdev *bdev);
/* Fills in the label from `pages`, which are not trusted. */
void raid_label_parse(struct raid_label *label, const char *pages, const struct bdev *bdev);
/* Erases the label. It waits for the bdev, with no deadline. */
int raid_label_erase(struct bdev *bdev, struct error *error);

/* Any thread may call these. These fill their part of a leg's pages. `host` is the host's id. */
void raid_put_super(char *pages, struct raid_super super, unsigned slot, const char *host);
void raid_put_bitmap(char *pages, uint32_t block_size, const uint8_t *dirty);
