#include "nvme/core/identify.h"

#include <stdio.h>
#include <string.h>

#include "nvme/core/status.h"

#define BLOCK_SHIFT_MIN 9
#define BLOCK_SHIFT_MAX 16
#define SIZE_SHIFT_MAX 60
#define COMMAND_SET_ZONED 2

static void copy_text(char *to, const char *from, size_t length)
{
    while (length && (from[length - 1] == ' ' || !from[length - 1]))
        length--;
    for (size_t i = 0; i < length; i++)
        to[i] = from[i] >= ' ' && from[i] <= '~' ? from[i] : '?';
    to[length] = '\0';
}

/* Limits are given as a power of two of pages, where 0 means none. */
static uint32_t limit_bytes(uint8_t shift)
{
    return shift && shift < 18 ? NVME_PAGE << shift : GIB;
}

static int ask(const struct nvme_identifier *source, enum nvme_identify_kind kind, uint32_t nsid,
               void *page, struct error *error)
{
    return nvme_check(source->identify(source->context, kind, nsid, page), source->name, "Identify",
                      error);
}

/* For pages that a drive may refuse, or Linux without CAP_SYS_ADMIN. They then read as zeros. */
static int ask_if_there(const struct nvme_identifier *source, enum nvme_identify_kind kind,
                        uint32_t nsid, void *page, struct error *error)
{
    int status = source->identify(source->context, kind, nsid, page);

    if (status <= 0 && status != -EACCES)
        return nvme_check(status, source->name, "Identify", error);
    memset(page, 0, NVME_PAGE);
    return 0;
}

int nvme_identify_controller(const struct nvme_identifier *source, struct nvme_identity *identity,
                             struct error *error)
{
    union nvme_id_controller raw;
    union nvme_id_set_limits limits = {0};
    int rc = ask(source, NVME_ID_CONTROLLER, 0, &raw, error);

    if (rc == 0 && raw.version >= NVME_VERSION(1, 4))
        rc = ask_if_there(source, NVME_ID_SET_LIMITS, 0, &limits, error);
    if (rc < 0)
        return rc;
    *identity = (struct nvme_identity){
        .id = raw.cntlid,
        .version = raw.version,
        .namespace_count = raw.nn,
        .events = NVME_EVENTS_HEALTH | (raw.oaes & NVME_EVENTS_NAMESPACES),
        .shutdown_us = raw.rtd3e,
        .max_transfer_bytes = limit_bytes(raw.mdts),
        .volatile_cache = raw.vwc & 1,
        .sgl = (raw.sgls & 3) && !(source->quirks & NVME_QUIRK_NO_SGL),
        .shadow_doorbells = raw.oacs & NVME_OACS_SHADOWS,
        .has_siblings = raw.cmic & NVME_CMIC_CONTROLLERS,
        .traffic_keeps_alive = raw.ctratt & NVME_CTRATT_TRAFFIC_KEEPS_ALIVE,
        .max_commands = raw.maxcmd,
        .quiesce_ms = raw.cqt,
        .keep_alive_step_ms = raw.kas * 100,
    };
    if (raw.ioccsz * 16ULL > sizeof(struct nvme_command) && !raw.icdoff)
        identity->capsule_data_bytes = MIN(raw.ioccsz * 16ULL - sizeof(struct nvme_command), GIB);
    /* A drive that names no limit for Write Zeroes often applies its transfer limit. */
    if ((raw.oncs & NVME_ONCS_ZEROES) && !(source->quirks & NVME_QUIRK_NO_WRITE_ZEROES))
        identity->max_zeroes_bytes = limit_bytes(limits.wzsl ?: raw.mdts);
    if (raw.oncs & NVME_ONCS_DATASET)
        identity->max_discard_blocks = MIN(limits.dmrsl ?: UINT32_MAX, limits.dmsl ?: UINT32_MAX);
    copy_text(identity->serial, raw.serial, sizeof(raw.serial));
    copy_text(identity->model, raw.model, sizeof(raw.model));
    copy_text(identity->firmware, raw.firmware, sizeof(raw.firmware));
    return 0;
}

/* NULL when the list has none. Each is a type, a length, two reserved bytes and the value. */
static const uint8_t *find_descriptor(const uint8_t *page, uint8_t type, uint8_t length)
{
    for (size_t at = 0; at + 4 + length <= NVME_PAGE && page[at + 1]; at += 4 + page[at + 1])
        if (page[at] == type && page[at + 1] == length)
            return page + at + 4;
    return NULL;
}

static void judge(struct nvme_geometry *geometry, const struct nvme_identity *identity,
                  const union nvme_id_namespace *raw, struct nvme_format format, unsigned set)
{
    char *text = geometry->refusal;
    size_t size = sizeof(geometry->refusal);

    if (set == COMMAND_SET_ZONED)
        snprintf(text, size, "it is zoned");
    else if (set)
        snprintf(text, size, "it has command set %u, not NVM", set);
    else if (raw->dps & 7)
        snprintf(text, size, "its format has protection information of type %u", raw->dps & 7);
    else if (format.metadata_bytes)
        snprintf(text, size, "its format has %u bytes of metadata a block", format.metadata_bytes);
    else if (format.block_shift < BLOCK_SHIFT_MIN || format.block_shift > BLOCK_SHIFT_MAX ||
             BIT(format.block_shift) > identity->max_transfer_bytes)
        snprintf(text, size, "its format has blocks of 2^%u bytes", format.block_shift);
    else if (raw->nsze > BIT(SIZE_SHIFT_MAX - format.block_shift))
        snprintf(text, size, "it is larger than 1 EiB");
}

int nvme_identify_namespace(const struct nvme_identifier *source,
                            const struct nvme_identity *identity, uint32_t nsid,
                            struct nvme_geometry *geometry, struct error *error)
{
    static const uint8_t no_guid[16];
    union nvme_id_namespace raw;
    uint8_t descriptors[NVME_PAGE] = {0};
    int rc = ask(source, NVME_ID_NAMESPACE, nsid, &raw, error);

    if (rc == 0 && raw.nsze && identity->version >= NVME_VERSION(1, 3) &&
        !(source->quirks & NVME_QUIRK_NO_DESCRIPTORS))
        rc = ask_if_there(source, NVME_ID_DESCRIPTORS, nsid, descriptors, error);
    if (rc < 0)
        return rc;

    unsigned index = (raw.flbas & 0xf) | (raw.nlbaf >= 16 ? (raw.flbas & 0x60) >> 1 : 0);
    struct nvme_format format = raw.formats[index];
    const uint8_t *uuid = find_descriptor(descriptors, NVME_DESCRIPTOR_UUID, 16);
    const uint8_t *set = find_descriptor(descriptors, NVME_DESCRIPTOR_COMMAND_SET, 1);

    *geometry = (struct nvme_geometry){
        .nsid = nsid,
        .block_shift = format.block_shift,
        .read_only = raw.nsattr & 1,
        /* Freed blocks read as zeros, and Write Zeroes can free them. */
        .zeroes_may_unmap = (raw.dlfeat & 0xf) == 9,
        .blocks = raw.nsze,
        .boundary_blocks = is_power_of_two(raw.noiob) ? raw.noiob : 0,
        .eui64 = raw.eui64,
    };
    memcpy(geometry->uuid, uuid && memcmp(raw.nguid, no_guid, 16) == 0 ? uuid : raw.nguid, 16);
    judge(geometry, identity, &raw, format, set ? *set : 0);
    if (geometry->refusal[0])
        return 0;

    /* Guests' file systems refuse a physical block that is larger than a page. */
    unsigned granule = (raw.nsfeat & 0x10) && is_power_of_two(raw.npwg + 1) ? raw.npwg + 1 : 1;
    geometry->physical_block_bytes =
        MAX(BIT(format.block_shift), MIN((uint64_t)granule << format.block_shift, NVME_PAGE));
    return 0;
}

bool nvme_geometry_continues(const struct nvme_geometry *before, const struct nvme_geometry *now)
{
    return now->blocks >= before->blocks && now->block_shift == before->block_shift &&
           now->eui64 == before->eui64 && memcmp(now->uuid, before->uuid, sizeof(now->uuid)) == 0 &&
           strcmp(now->refusal, before->refusal) == 0;
}
