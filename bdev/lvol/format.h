/*
 * A store as it is on the drive. docs/volume-format.md is the specification. Any thread may use
 * this.
 */
#pragma once

#include <uuid/uuid.h>

#include "base/labels.h"
#include "bdev/lvol/parts.h"

#define LVOL_VERSION 1
#define LVOL_SUPER_MAGIC "RINGWAYV"
#define LVOL_CATALOG_MAGIC "RINGWAYC"
#define LVOL_MAGIC_BYTES 8
#define LVOL_SECTOR 512
#define LVOL_PAGE 4096UL /* the largest block size, and the room for each superblock */
#define LVOL_SECTOR_OWNERS 62
#define LVOL_SECTOR_SLOTS 12
#define LVOL_SECTOR_INTENTS 8
#define LVOL_RECORD_BYTES 128
#define LVOL_HEAD_RUNS 5
#define LVOL_RUNS_MAX 192
#define LVOL_NAME_BYTES 64

#define LVOL_DEFAULT_CATALOG_BYTES MIB
#define LVOL_CLUSTER_BYTES_MAX (256 * MIB)
#define LVOL_REGION_BYTES_MAX (2 * MIB) /* of a catalog, and of one group's table */
#define LVOL_STORE_CLUSTERS_MAX BIT(30)
#define LVOL_VOLUME_CLUSTERS_MAX BIT(26)
#define LVOL_PART_BYTES_MAX (LVOL_CLUSTER_BYTES_MAX / LVOL_PARTS)
#define LVOL_SLOTS_MAX (BIT(30) - LVOL_PAGE)
#define LVOL_INTENTS_MAX 4096
#define LVOL_INTENT_BYTES_MAX MIB

/* A feature that readers must know. A store that has it is of format 2, and otherwise of 1. */
#define LVOL_FEATURE_PARTS 1UL

/* Changes only when a copy of a store is given its own UUID. */
struct lvol_super {
    char magic[LVOL_MAGIC_BYTES];
    uint32_t version;
    uint32_t block_size;
    uuid_t uuid;
    uint32_t cluster_bytes;
    uint32_t catalog_bytes;
    uint32_t table_bytes;
    uint8_t reserved[464];
    uint32_t crc;
};

/* What is done to a cluster after it is freed. No promise depends on it. */
enum lvol_clear {
    LVOL_CLEAR_DEFAULT,
    LVOL_CLEAR_NONE,
    LVOL_CLEAR_UNMAP,
    LVOL_CLEAR_ZEROES,
};

enum lvol_on_full {
    LVOL_ON_FULL_WAIT,
    LVOL_ON_FULL_ERROR,
};

enum lvol_flag {
    LVOL_THICK = 1,
    LVOL_READ_ONLY = 2,
    LVOL_SNAPSHOT = 4,
    LVOL_HIDDEN = 8, /* deleted, but other layers still read through it */
    LVOL_IMPORTING = 16,
    LVOL_DAMAGED = 32,  /* it may have lost clusters, so only those that it owns are certain */
    LVOL_EXTERNAL = 64, /* hidden, and empty: it stands for the bdev that its `source` names */
    LVOL_KNOWN_FLAGS = 127,
};

/* bdev/lvol/transit.h says what these mean. */
enum lvol_transit_state {
    LVOL_NOT_IN_TRANSIT,
    LVOL_ARRIVING,
    LVOL_ARRIVED,
    LVOL_LEAVING,
    LVOL_HANDED_OVER,
    LVOL_TRANSIT_STATES,
};

struct lvol_transit {
    uint8_t state;
    uint8_t remote; /* the other side is on another host */
    uint8_t hidden; /* it is the copy of a deleted snapshot, and is hidden once it is kept */
    uint8_t reserved[13];
    uuid_t id;   /* random, for one move, and the same on both sides */
    uuid_t peer; /* the other store, or between hosts the VM */
    uint8_t reserved_too[16];
};

/* What a lazy image's source is found by, and known to be unchanged by. */
struct lvol_source_id {
    uuid_t uuid;
    uint64_t fingerprint, stamp;
};

/* Of a volume that holds a LUKS device. The record's size includes the header. */
struct lvol_encryption {
    uint64_t header_bytes; /* 0 for a plain volume */
    uuid_t uuid;           /* the header's */
    uint8_t allow_discards;
    uint8_t reserved[7];
    char key_file[200];
};

struct lvol_record {
    uint32_t id, parent; /* a parent's id is lower; 0 for none */
    uint64_t size;
    uint32_t flags;
    uint8_t clear;
    uint8_t block_shift; /* 0 for the store's block size */
    uint8_t reserved[2];
    uint64_t created; /* in seconds since 1970; 0 when it is not known */
    uuid_t taken_of;  /* the volume that a snapshot was taken of */
    uuid_t uuid;
    char name[LVOL_NAME_BYTES];

    /* The rest is stored as attributes, which catalog.c lists. A field of zeros takes no room. */
    uuid_t image_id; /* of a restored backup: the snapshot that it is a copy of */
    struct lvol_transit transit;
    struct lvol_source_id source;
    struct labels labels;
    struct lvol_encryption encryption;
};

/* Followed by `length` bytes, and then by zeros up to a multiple of 8. */
struct lvol_attribute {
    uint32_t layer;
    uint16_t kind, length;
};

/* The owner table has fixed places. Each of the others consists of its runs, in their order. */
enum lvol_area {
    LVOL_OWNERS,
    LVOL_OWNERS_COPY,
    LVOL_SLOTS,
    LVOL_SLOTS_COPY,
    LVOL_LOG,
    LVOL_AREAS,
};

struct lvol_run {
    uint64_t offset;
    uint32_t pages;
    uint32_t area;
};

/* The records follow, in order of id, and then the tail: any further runs, and the attributes. */
struct lvol_catalog {
    char magic[LVOL_MAGIC_BYTES];
    uint32_t crc; /* of all that follows it, up to the tail */
    uint32_t record_count;
    uuid_t uuid;
    uint64_t generation;
    uint64_t features_to_read, features_to_write;
    uint32_t cluster_count; /* from the start of the base */
    uint32_t next_id;
    char name[LVOL_NAME_BYTES];
    uuid_t seal;
    uint8_t clear;
    uint8_t part_shift; /* from parts to bytes */
    uint8_t on_full;
    uint8_t reserved;
    uint32_t run_count;
    uint32_t slot_sectors; /* how many are in use */
    uint32_t tail_bytes, tail_crc;
    uint32_t max_overcommit; /* in percent; 0 for no cap */
    uint8_t reserved_too[8];
    struct lvol_run runs[LVOL_HEAD_RUNS];
};

/* In an owner's index: only the parts that the cluster's slot lists are valid. */
#define LVOL_OWNER_PARTIAL 0x80000000U
/* As an owner's layer: damage has hidden whose the cluster is. It is kept until a repair. */
#define LVOL_LEAKED UINT32_MAX

struct lvol_owner {
    uint32_t layer; /* 0, or an id that is no longer in the catalog: free */
    uint32_t index;
};

/*
 * With no layer, `key` is a cluster and the bits are its valid parts; a key of 0 is a free slot.
 * With one, each bit is a zero mark of that layer, for the indexes from `key` times LVOL_PARTS.
 */
struct lvol_stored_slot {
    uint32_t layer, key;
    struct lvol_parts bits;
};

/* A record of the log: these parts of a cluster are valid if their contents have this hash. */
struct lvol_intent {
    uint32_t layer, index, cluster, reserved;
    uint64_t hash;
    struct lvol_parts parts;
};

/* In each sector of the log, if further intents may be in a memory log (memory_log.h). */
struct lvol_log_pointer {
    uuid_t boot, id;
    uint64_t origin; /* the lowest position that counts there; 0 if there is no pointer */
};

struct lvol_sector {
    union {
        struct lvol_owner owners[LVOL_SECTOR_OWNERS];
        struct lvol_stored_slot slots[LVOL_SECTOR_SLOTS];
        struct {
            struct lvol_intent intents[LVOL_SECTOR_INTENTS];
            struct lvol_log_pointer pointer;
        };
    };
    uint8_t store[8]; /* the start of its UUID */
    uint32_t number;
    uint32_t crc;
};

_Static_assert(sizeof(struct lvol_super) == LVOL_SECTOR, "released format");
_Static_assert(offsetof(struct lvol_record, image_id) == LVOL_RECORD_BYTES, "released format");
_Static_assert(sizeof(struct lvol_catalog) == 256, "released format");
_Static_assert(sizeof(struct lvol_sector) == LVOL_SECTOR, "released format");

/* Where things are. After the header come groups: a table, and then the clusters that it lists. */
struct lvol_layout {
    unsigned shift; /* from clusters to bytes */
    uint32_t header_clusters, table_clusters, group_clusters;
    uint32_t table_sectors;
};

/* Returns whether the sizes in a superblock are ones that the format allows. */
bool lvol_geometry_is_valid(const struct lvol_super *super);
struct lvol_layout lvol_layout_of(const struct lvol_super *super);
/* Returns the shift for parts of 4 KiB, or for larger ones where a cluster would have too many. */
unsigned lvol_default_part_shift(const struct lvol_layout *layout);
/*
 * Returns how many clusters a store on `bytes` has, or 0 when none fits. A store ends with a data
 * cluster.
 */
uint32_t lvol_clusters_in(const struct lvol_layout *layout, uint64_t bytes);
/* Table sectors are numbered through all groups. */
uint32_t lvol_sector_of(const struct lvol_layout *layout, uint32_t cluster);
uint32_t lvol_first_cluster_of(const struct lvol_layout *layout, uint32_t sector);
uint64_t lvol_sector_offset(const struct lvol_layout *layout, uint32_t sector);
/* Returns the checksum of a superblock or of a sector of an area, which both end in it. */
uint32_t lvol_sector_crc(const void *sector);

/* Fills in the last three fields, for sector `number` of the area. */
void lvol_sector_sign(struct lvol_sector *sector, const uuid_t store, enum lvol_area area,
                      uint32_t number);
bool lvol_sector_is_whole(const struct lvol_sector *sector, const uuid_t store, enum lvol_area area,
                          uint32_t number);
/*
 * Repairs a sector that is not whole if only one of its bytes is wrong, and returns whether it did.
 */
bool lvol_sector_correct(struct lvol_sector *sector, const uuid_t store, enum lvol_area area,
                         uint32_t number);

/* Adds consecutive parts to an intent's hash, which starts as 0. */
uint64_t lvol_hash_parts(uint64_t hash, const char *data, size_t bytes, unsigned part_shift);
