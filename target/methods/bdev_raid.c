/* Methods for RAID arrays. */
#include "target/methods/bdev_raid.h"

#include <string.h>

#include "bdev/backends/memory.h"
#include "bdev/core/children.h"
#include "target/methods/jobs.h"
#include "target/methods/kinds.h"
#include "target/objects/sync.h"
#include "target/rpc/reasons.h"

/** @section Mirrors and stripes (raid.md) */

static const char *const level_names[] = {"raid0", "raid1"};

void raid_changed(struct raid *raid, const struct bdev *before)
{
    objects_touch(SUBJECT_BDEV, raid->name);
    if (raid->bdev && raid->bdev != before)
        json_decref(announce_bdev(raid->bdev));
}

static int parse_level(const char *text, enum raid_level *level, struct error *error)
{
    for (*level = RAID_STRIPE; *level <= RAID_MIRROR; ++*level)
        if (strcasecmp(text, level_names[*level]) == 0 ||
            strcmp(text, level_names[*level] + 4) == 0)
            return 0;
    return fail(error, -EINVAL, "raid_level '%.40s' is not offered; there are raid0 and raid1",
                text);
}

static int parse_names(json_t *list, const char *names[RAID_LEGS_MAX], struct error *error)
{
    size_t count = json_array_size(list);
    bool is_valid = count && count <= RAID_LEGS_MAX;

    for (size_t i = 0; is_valid && i < count; i++)
        is_valid = (names[i] = json_string_value(json_array_get(list, i)));
    return is_valid ? (int)count
                    : fail(error, -EINVAL, "base_bdevs is a list of 1 to %d names", RAID_LEGS_MAX);
}

/**
 * Make an array, or assemble the one on these bdevs.
 *
 * @param raid_level: `raid0` or `raid1`
 * @param base_bdevs (list of strings)
 * @param strip_size_kb: Needed for raid0
 * @param array_id, lineage: For the saved state
 * @returns None: true, also if it has yet to come online
 */
RPC_METHOD(bdev_raid_create)
{
    struct raid_settings settings = {.timeout_ms = RAID_TIMEOUT_MS_DEFAULT};
    const char *name, *level, *uuid = NULL, *id = NULL, *lineage = NULL, *names[RAID_LEGS_MAX];
    uint32_t strip_kib = 0;
    bool force = false;
    struct raid *raid;
    json_t *list;
    int count;

    if (!rpc_parse(params, error, REQUIRED("name", &name), REQUIRED("raid_level", &level),
                   REQUIRED("base_bdevs", &list), OPTIONAL("strip_size_kb", &strip_kib),
                   OPTIONAL("uuid", &uuid), OPTIONAL("superblock", &settings.superblock),
                   OPTIONAL("timeout_ms", &settings.timeout_ms), OPTIONAL("force", &force),
                   OPTIONAL("array_id", &id), OPTIONAL("lineage", &lineage)) ||
        parse_level(level, &settings.level, error) < 0 ||
        (count = parse_names(list, names, error)) < 0 || !parse_uuid(uuid, settings.uuid, error) ||
        !parse_uuid(id, settings.id, error) || !parse_uuid(lineage, settings.lineage, error))
        return NULL;
    settings.strip_bytes = MIN(strip_kib * KIB, UINT32_MAX);
    settings.superblock |= settings.level == RAID_MIRROR;
    if (raid_monitor_start(error) < 0 ||
        raid_create(name, &settings, names, count, force, &raid, error) < 0)
        return NULL;
    raid_changed(raid, NULL);
    return json_true();
}

static struct raid *claim(struct raid *raid, struct error *error)
{
    if (!raid || raid_claim(raid, error) < 0)
        return NULL;
    objects_touch(SUBJECT_BDEV, raid->name);
    return raid;
}

/** Stop an array. Without `clear_sb`, its legs can be assembled again. */
RPC_METHOD(bdev_raid_delete)
{
    bool erase = false, force = false;
    struct raid *raid;
    const char *name;

    if (!rpc_parse(params, error, REQUIRED("name", &name), OPTIONAL("clear_sb", &erase),
                   OPTIONAL("force", &force)) ||
        !(raid = claim(raid_find(name, error), error)))
        return NULL;
    return rpc_true_unless(raid_delete(raid, erase, force, error));
}

/**
 * Start an array that cannot decide to by itself, or resume its rebuild.
 *
 * @returns None: true. On a mirror that is online, it resumes a rebuild
 */
RPC_METHOD(bdev_raid_start)
{
    struct raid_decision decision = {0};
    const char *name, *from = NULL;
    struct raid *raid;

    if (!rpc_parse(params, error, REQUIRED("name", &name), OPTIONAL("from_base_bdev", &from),
                   OPTIONAL("adopt", &decision.adopt)) ||
        !(raid = claim(raid_find(name, error), error)) ||
        (from && !(decision.from = bdev_find(from, error))))
        return NULL;
    if (from && raid_with_slot(decision.from->name, NULL) != raid)
        return rpc_true_unless(
            fail(error, -EINVAL, "bdev '%.140s' is no leg of array '%s'", from, raid->name));

    const struct bdev *before = raid->bdev;
    int rc = raid_start(raid, decision, error);
    raid_changed(raid, before);
    return rpc_true_unless(rc);
}

/**
 * Give a mirror a leg, and start to rebuild it. `force` overwrites what that holds.
 *
 * @returns None: true, once the rebuild has started
 */
RPC_METHOD(bdev_raid_add_base_bdev)
{
    const char *raid_name, *name;
    bool force = false;
    struct raid *raid;
    struct bdev *bdev;

    if (!rpc_parse(params, error, REQUIRED("base_bdev", &name), REQUIRED("raid_bdev", &raid_name),
                   OPTIONAL("force", &force)) ||
        !(raid = claim(raid_find(raid_name, error), error)) || !(bdev = bdev_find(name, error)))
        return NULL;
    return rpc_true_unless(raid_add_leg(raid, bdev, force, error));
}

/* It does not claim the leg's own stack, since a leg that hangs is just what is to be removed. */

/**
 * Take a leg out of its mirror for good.
 *
 * @returns None: true. -16 for the last leg in sync
 */
RPC_METHOD(bdev_raid_remove_base_bdev)
{
    const char *name;
    unsigned slot;

    if (!rpc_parse(params, error, REQUIRED("name", &name)))
        return NULL;

    const struct bdev *bdev = bdev_find(name, NULL);
    struct raid *raid = raid_with_slot(bdev ? bdev->name : name, &slot);
    if (!raid)
        fail_for(error, -ENODEV, "not_found", "bdev", name, "no array has a leg '%.140s'", name);
    return claim(raid, error) ? rpc_true_unless(raid_remove_leg(raid, slot, error)) : NULL;
}

/**
 * Limit the rate of the rebuilds that start from now on.
 *
 * @param process_max_bandwidth_mb_sec: MiB a second, or 0 for no limit
 */
RPC_METHOD(bdev_raid_set_options)
{
    uint32_t mib = raid_rebuild_rate / MIB;

    if (!rpc_parse(params, error, OPTIONAL("process_max_bandwidth_mb_sec", &mib),
                   IGNORED("process_window_size_kb")) ||
        check_job_rate(mib * MIB, error) < 0)
        return NULL;
    raid_rebuild_rate = mib * MIB;
    return json_true();
}

void save_raid_options(json_t *calls)
{
    if (raid_rebuild_rate)
        save_call(calls, "bdev_raid_set_options",
                  json_pack("{sI}", "process_max_bandwidth_mb_sec",
                            (json_int_t)(raid_rebuild_rate / MIB)));
}

static const char *state_of(const struct raid *raid)
{
    return raid->bdev ? "online" : raid->was_online ? "offline" : "configuring";
}

static json_t *describe_leg(const struct raid *raid, unsigned index)
{
    const struct raid_slot *slot = &raid->slots[index];
    struct raid_leg_info info = raid_leg_info(raid, index);
    bool is_used = !strcmp(info.state, "in_sync") || !strcmp(info.state, "rebuilding");
    uint32_t block = raid->bdev ? raid->bdev->block_size : 1;

    return json_pack("{so? so sb sI sI ss so?}", "name",
                     slot->name[0] ? text_to_json(slot->name) : NULL, "uuid",
                     uuid_to_json(info.bdev ? info.bdev->uuid : (uuid_t){0}), "is_configured",
                     is_used || !strcmp(info.state, "waiting"), "data_offset",
                     (json_int_t)(info.data_offset / block), "data_size",
                     (json_int_t)(info.data_bytes / block), "state", info.state, "cause",
                     slot->trouble[0] && !is_used ? text_to_json(slot->trouble) : NULL);
}

static json_t *describe_process(const struct raid *raid)
{
    struct job_info info;

    if (!raid->job || !raid->bdev)
        return NULL;
    job_describe(raid->job, &info);

    uint64_t done = MIN(info.done_bytes, info.total_bytes);
    return json_pack("{ss so s{sI si} sI}", "type", info.kind, "target",
                     text_to_json(info.objects[info.object_count > 1]), "progress", "blocks",
                     (json_int_t)(done / raid->bdev->block_size), "percent",
                     (int)(100.0 * (double)done / (double)MAX(info.total_bytes, 1)), "job",
                     (json_int_t)info.id);
}

static json_t *describe_why(const struct raid *raid)
{
    json_t *why = describe_reason(&raid->why);

    json_object_set_new(why, "message", text_to_json(raid->why.text));
    return why;
}

static json_t *describe_raid(const struct raid *raid)
{
    const struct raid_settings *settings = &raid->settings;
    unsigned named = 0, configured = 0, in_sync = 0;
    json_t *legs = json_array();

    for (unsigned i = 0; i < RAID_LEGS_MAX; i++)
        named += raid->slots[i].name[0] != '\0';
    for (unsigned i = 0, empty = raid->leg_count - MIN(raid->leg_count, named); i < RAID_LEGS_MAX;
         i++) {
        if (!raid->slots[i].name[0] && !empty)
            continue;

        json_t *leg = describe_leg(raid, i);
        empty -= !raid->slots[i].name[0];
        configured += json_is_true(json_object_get(leg, "is_configured"));
        in_sync += strcmp(raid_leg_info(raid, i).state, "in_sync") == 0;
        json_array_append_new(legs, leg);
    }

    bool mirrors = raid->bdev && settings->level == RAID_MIRROR;
    return json_pack(
        "{so si ss ss sb si si si so* so si sb sb sI si so*}", "uuid", uuid_to_json(settings->uuid),
        "strip_size_kb", settings->strip_bytes / 1024, "state", state_of(raid), "raid_level",
        level_names[settings->level], "superblock", settings->superblock, "num_base_bdevs",
        (int)json_array_size(legs), "num_base_bdevs_discovered", configured,
        "num_base_bdevs_operational", raid->bdev ? configured : raid->leg_count, "process",
        describe_process(raid), "base_bdevs_list", legs, "num_base_bdevs_in_sync", in_sync,
        "degraded", mirrors && in_sync < raid->leg_count, "paused", raid_is_paused(raid),
        "dirty_bytes", (json_int_t)(mirrors ? raid_dirty_bytes(raid) : 0), "timeout_ms",
        settings->timeout_ms, "error", raid->bdev ? NULL : describe_why(raid));
}

/**
 * Describe all arrays, or those that are online, configuring or offline.
 *
 * @param category: `all`, `online`, `configuring` or `offline`
 * @returns list[Raid]: a [list](raid.md#methods)
 * @python category="all"
 */
RPC_METHOD(bdev_raid_get_bdevs)
{
    const char *category = "all";
    const struct raid *raid;

    if (!rpc_parse(params, error, OPTIONAL("category", &category)))
        return NULL;

    bool all = strcmp(category, "all") == 0;
    if (!all && strcmp(category, "online") != 0 && strcmp(category, "configuring") != 0 &&
        strcmp(category, "offline") != 0)
        return rpc_true_unless(
            fail(error, -EINVAL, "category is all, online, configuring or offline"));

    json_t *list = json_array();
    TAILQ_FOREACH (raid, &raids, link)
        if (all || strcmp(category, state_of(raid)) == 0) {
            json_t *entry = json_pack("{ss}", "name", raid->name);

            json_object_update_new(entry, describe_raid(raid));
            json_array_append_new(list, entry);
        }
    return list;
}

static bool starts_empty(const struct bdev *bdev)
{
    while (!TAILQ_EMPTY(&bdev->children))
        bdev = TAILQ_FIRST(&bdev->children)->child;
    return bdev->ops == &bdev_null_ops || bdev->ops == &bdev_malloc_ops;
}

static void save_raid(const struct raid *raid, json_t *calls)
{
    const struct raid_settings *settings = &raid->settings;
    json_t *names = json_array();
    bool is_lasting = false;

    for (unsigned i = 0; i < RAID_LEGS_MAX; i++) {
        const struct bdev *bdev = raid_leg_info(raid, i).bdev;

        if (raid->slots[i].name[0]) {
            json_array_append_new(names, text_to_json(raid->slots[i].name));
            is_lasting |= !bdev || !starts_empty(bdev);
        }
    }

    json_t *params =
        json_pack("{ss ss so sb}", "name", raid->name, "raid_level", level_names[settings->level],
                  "base_bdevs", names, "superblock", settings->superblock);
    if (settings->strip_bytes)
        json_object_set_new(params, "strip_size_kb", json_integer(settings->strip_bytes / 1024));
    if (!uuid_is_null(settings->uuid))
        json_object_set_new(params, "uuid", uuid_to_json(settings->uuid));
    if (settings->timeout_ms != RAID_TIMEOUT_MS_DEFAULT)
        json_object_set_new(params, "timeout_ms", json_integer(settings->timeout_ms));
    /* On RAM disks an array is made anew at each start. */
    if (saving_state && is_lasting && !uuid_is_null(settings->id))
        json_object_set_new(params, "array_id", uuid_to_json(settings->id));
    if (saving_state && is_lasting && !uuid_is_null(settings->lineage))
        json_object_set_new(params, "lineage", uuid_to_json(settings->lineage));
    save_call(calls, "bdev_raid_create", params);
}

void save_raid_named(const char *name, json_t *calls)
{
    const struct raid *raid = raid_find(name, NULL);

    if (raid && !raid->bdev)
        save_raid(raid, calls);
}

void save_waiting_raids(json_t *calls)
{
    const struct raid *raid;

    TAILQ_FOREACH (raid, &raids, link)
        if (!raid->bdev)
            save_raid(raid, calls);
}

static json_t *describe(const struct bdev *bdev)
{
    return describe_raid(raid_of(bdev));
}

static void save(const struct bdev *bdev, json_t *calls)
{
    if (raid_of(bdev)->bdev)
        save_raid(raid_of(bdev), calls);
}

__attribute__((constructor)) static void register_kinds(void)
{
    static struct bdev_kind stripe = {&raid_stripe_ops, describe, save,
                                      BDEV_RECORD("raid", .children_key = "base_bdevs")};
    static struct bdev_kind mirror = {&raid_mirror_ops, describe, save};

    bdev_kind_register(&stripe);
    bdev_kind_register(&mirror);
}
