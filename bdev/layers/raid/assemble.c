/* Starting an array from the legs that are there, if that is safe, and stopping it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/control.h"
#include "base/dma.h"
#include "base/log.h"
#include "bdev/core/children.h"
#include "bdev/core/extents.h"
#include "bdev/layers/raid/mirror.h"

/* Legs appear one by one at a start, and a mirror that starts without one has to catch it up. */
#define TIMEOUT_NS (3 * NS_PER_S)

#define foreach_present(raid, index, each)                                                         \
    for (unsigned(index) = 0; (index) < RAID_LEGS_MAX; (index)++)                                  \
        for (struct raid_leg * (each) = (raid)->slots[index].leg; each; (each) = NULL)

/* What a start is made from. */
struct plan {
    struct raid_super super;
    uint8_t dirty[RAID_REGIONS_MAX / 8];
    bool writes_supers; /* a stripe's; a mirror always writes its own */
};

int raid_gather(struct raid *raid, struct error *error)
{
    struct error refusal;
    int rc = 0;

    for (unsigned i = 0; i < RAID_LEGS_MAX; i++) {
        struct raid_slot *slot = &raid->slots[i];
        struct bdev *bdev = slot->name[0] && !slot->leg ? bdev_find(slot->name, NULL) : NULL;

        if (!bdev || (bdev_claim(bdev, &refusal) == 0 && leg_open(raid, i, bdev, &refusal) == 0))
            continue;
        snprintf(slot->trouble, sizeof(slot->trouble), "%.255s", refusal.text);
        if (rc == 0)
            rc = (*error = refusal).code;
    }
    return rc;
}

static int wait_for_all(struct raid *raid)
{
    for (const struct raid_slot *slot = raid->slots; slot < raid->slots + RAID_LEGS_MAX; slot++)
        if (slot->name[0] && !slot->leg)
            return wait_for(raid, "raid_incomplete", "it waits for bdev '%s'%s%s", slot->name,
                            slot->trouble[0] ? ": " : "", slot->trouble);
    return 0;
}

static bool reads_as_zeros(struct bdev *bdev, uint64_t offset, uint64_t end)
{
    struct bdev_extent extent;

    CONTROL_UNLOCKED("its storage");
    for (; offset < end; offset += extent.length)
        if (bdev_extent(bdev, NULL, offset, end - offset, &extent) < 0 ||
            !(extent.flags & BDEV_EXTENT_ZEROS))
            return false;
    return true;
}

static int lay_out(struct raid *raid, struct raid_super *super)
{
    const struct raid_settings *settings = &raid->settings;
    uint64_t smallest = UINT64_MAX;

    *super = (struct raid_super){RAID_MAGIC, RAID_VERSION, settings->level,
                                 .strip_bytes = settings->strip_bytes};
    foreach_present (raid, index, leg) {
        super->leg_count++;
        super->block_size = MAX(super->block_size, leg->user.bdev->block_size);
        smallest = MIN(smallest, leg->user.bdev->size);
    }
    if (settings->level == RAID_MIRROR && super->leg_count < 2)
        return fail(&raid->why, -EINVAL, "a new mirror needs at least two bdevs");
    if (settings->level == RAID_STRIPE && super->strip_bytes < super->block_size)
        return fail(&raid->why, -EINVAL, "a strip must hold a whole block, of %u bytes",
                    super->block_size);
    super->data_offset = settings->superblock ? settings->data_offset ?: RAID_DATA_OFFSET : 0;
    super->data_bytes = align_down(smallest - MIN(smallest, super->data_offset),
                                   super->strip_bytes ?: super->block_size);
    if (super->strip_bytes)
        super->data_bytes = MIN(super->data_bytes,
                                align_down(BDEV_SIZE_MAX / super->leg_count, super->strip_bytes));
    if (!super->data_bytes)
        return fail(&raid->why, -EINVAL, "a bdev of %lu bytes is too small for array '%s'",
                    smallest, raid->name);
    return 0;
}

static void plan_new_mirror(struct raid *raid, struct plan *plan)
{
    struct raid_super *super = &plan->super;
    uint64_t end = super->data_offset + super->data_bytes;
    bool are_alike = true;

    super->region_bytes = raid->settings.region_bytes ?: RAID_REGION_BYTES_MIN;
    while (howmany(super->data_bytes, super->region_bytes) > (uint64_t)RAID_REGIONS_MAX)
        super->region_bytes *= 2;
    uuid_generate_random(super->lineage);
    foreach_present (raid, index, leg) {
        uuid_generate_random(super->members[index].id);
        super->in_sync |= BIT(index);
        are_alike = are_alike && reads_as_zeros(leg->user.bdev, super->data_offset, end);
    }
    memset(plan->dirty, are_alike ? 0 : 0xff, sizeof(plan->dirty));
}

static int plan_new(struct raid *raid, struct plan *plan)
{
    int rc = wait_for_all(raid) ?: lay_out(raid, &plan->super);

    foreach_present (raid, index, leg)
        if (rc == 0 && leg->label.kind == LABEL_UNREADABLE)
            rc = fail(&raid->why, -EIO, "bdev '%s' cannot be read, or does not answer",
                      leg->user.bdev->name);
    foreach_present (raid, index, leg)
        if (rc == 0 && !raid->overwrites &&
            (raid->settings.superblock || leg->label.kind != LABEL_NONE))
            rc = leg_check_blank(leg, &raid->why);
    /* An old superblock on one leg must not outlive a crash beside a new one on another. */
    foreach_present (raid, index, leg)
        if (rc == 0 && leg->label.kind != LABEL_NONE)
            rc = raid_label_erase(leg->user.bdev, &raid->why);
    if (rc < 0 || !raid->settings.superblock)
        return rc;
    uuid_generate_random(plan->super.id);
    plan->writes_supers = true;
    if (raid->settings.level == RAID_MIRROR)
        plan_new_mirror(raid, plan);
    return 0;
}

/* Once a lineage has been chosen, only a start by force from it can supersede it. */
static bool is_candidate(const struct raid *raid, const struct raid_leg *leg, bool adopt)
{
    const unsigned char *lineage = raid->settings.lineage;

    return !leg_objection(raid, leg, adopt) &&
           (uuid_is_null(lineage) || uuid_compare(leg->label.super.lineage, lineage) == 0 ||
            uuid_compare(leg->label.super.parent_lineage, lineage) == 0);
}

static int explain_absence(struct raid *raid, bool adopt, const char *what)
{
    foreach_present (raid, index, leg) {
        const char *objection = leg_objection(raid, leg, adopt);
        bool is_foreign = objection && !leg_objection(raid, leg, true);

        if (objection)
            return wait_for(raid, is_foreign ? "raid_foreign" : "raid_incomplete",
                            "%s. Bdev '%s' does not count: %s", what, raid->slots[index].name,
                            objection);
    }
    for (const struct raid_slot *slot = raid->slots; slot < raid->slots + RAID_LEGS_MAX; slot++)
        if (slot->name[0] && !slot->leg)
            return wait_for(raid, "raid_incomplete", "%s. It waits for bdev '%s'%s%s", what,
                            slot->name, slot->trouble[0] ? ": " : "", slot->trouble);
    return wait_for(raid, "raid_incomplete", "%s", what);
}

/* The leg whose history contains that of all others. */
static int find_head(struct raid *raid, struct raid_decision decision, const struct raid_leg **head)
{
    const struct raid_leg *one = NULL, *rival = NULL;

    foreach_present (raid, index, leg) {
        const struct raid_super *super = &leg->label.super;
        bool leads = decision.from ? leg->user.bdev == decision.from &&
                                         !leg_objection(raid, leg, decision.adopt)
                                   : is_candidate(raid, leg, decision.adopt);

        foreach_present (raid, other_index, other) {
            if (!leads || decision.from || !is_candidate(raid, other, decision.adopt))
                continue;
            if (uuid_compare(super->id, other->label.super.id) != 0)
                return fail(&raid->why, -EINVAL, "bdevs '%s' and '%s' belong to different arrays",
                            leg->user.bdev->name, other->user.bdev->name);
            if (super->level == RAID_MIRROR && other->label.super.level == RAID_MIRROR &&
                raid_has_diverged(super, &other->label.super)) {
                one = leg;
                rival = other;
                leads = false;
            }
        }
        if (leads) {
            *head = leg;
            return 0;
        }
    }
    if (!rival)
        return explain_absence(raid, decision.adopt, "no leg with its current superblock is there");
    return wait_for(raid, "raid_split_brain",
                    "bdevs '%s' and '%s' have each been used without the other, and either may "
                    "hold writes that the other lacks",
                    one->user.bdev->name, rival->user.bdev->name);
}

static int check_settings(struct raid *raid, const struct raid_super *super)
{
    const struct raid_settings *settings = &raid->settings;

    if (super->level != settings->level || super->strip_bytes != settings->strip_bytes ||
        (!uuid_is_null(settings->uuid) && uuid_compare(settings->uuid, super->uuid) != 0))
        return fail_for(&raid->why, -EEXIST, "holds_data", "bdev", raid->name,
                        "the bdevs of '%s' hold a raid%u with strips of %u KiB, or with another "
                        "uuid; ask for that, or set force to overwrite it",
                        raid->name, super->level, super->strip_bytes / 1024);
    return 0;
}

/* Moves each member to the slot that its superblock names, and returns those slots. */
static uint64_t seat_members(struct raid *raid, const struct raid_super *head, bool adopt)
{
    uint64_t seated = 0;

    for (unsigned i = 0; i < RAID_LEGS_MAX;) {
        struct raid_slot slot = raid->slots[i];
        unsigned seat = slot.leg ? slot.leg->label.super.slot : 0;

        if (!slot.leg || leg_objection(raid, slot.leg, adopt) || seated & BIT(seat) ||
            !raid_is_member(head, &slot.leg->label.super)) {
            i++;
            continue;
        }
        seated |= BIT(seat);
        raid->slots[i] = raid->slots[seat];
        raid->slots[seat] = slot;
    }
    return seated;
}

bool raid_wait_has_expired(const struct raid *raid)
{
    return reactor_self || clock_ns() >= raid->waiting_since_ns + TIMEOUT_NS;
}

static uint64_t recall(const struct raid_super *super)
{
    CONTROL_UNLOCKED("the state folder");

    return raid_witness.recall ? raid_witness.recall(super->id) : 0;
}

static int dismiss_witness(struct raid *raid, const struct raid_super *super)
{
    CONTROL_UNLOCKED("the state folder");

    return raid_witness.note ? raid_witness.note(super->id, 0) : 0;
}

static void fork_lineage(struct raid_super *super, unsigned in_sync)
{
    uuid_copy(super->parent_lineage, super->lineage);
    uuid_generate_random(super->lineage);
    super->fork_generation = super->generation;
    for (unsigned i = 0; i < MIRROR_LEGS_MAX; i++)
        if (!(in_sync & BIT(i)))
            super->members[i] = (struct raid_member){0};
}

static int plan_mirror(struct raid *raid, struct plan *plan, unsigned seated,
                       struct raid_decision decision)
{
    struct raid_super *super = &plan->super;
    unsigned in_sync = super->in_sync & seated;

    if (decision.from && !(in_sync & BIT(super->slot)))
        return fail(&raid->why, -EINVAL,
                    "bdev '%s' was being rebuilt, and holds only a part of the mirror's data",
                    decision.from->name);
    if (!decision.from && in_sync != super->in_sync &&
        !(in_sync && raid_wait_has_expired(raid) && recall(super) == super->generation))
        return explain_absence(raid, decision.adopt,
                               "a leg that may hold newer data than the others is absent");

    /* A note that stayed would vouch for a leg that fails from now on. */
    int rc = dismiss_witness(raid, super);
    if (rc < 0 && recall(super) >= super->generation)
        return wait_for(raid, "state_unwritable",
                        "its note in the state folder cannot be removed: %s", strerror(-rc));
    if (decision.from)
        fork_lineage(super, in_sync);
    super->in_sync = in_sync;
    foreach_leg (index, in_sync)
        for (size_t i = 0; i < sizeof(plan->dirty); i++)
            plan->dirty[i] |= raid->slots[index].leg->label.dirty[i];
    return 0;
}

static int plan_existing(struct raid *raid, struct plan *plan, struct raid_decision decision)
{
    const struct raid_leg *head = NULL;
    int rc = find_head(raid, decision, &head);

    if (rc < 0 || !head || (rc = check_settings(raid, &head->label.super)) < 0)
        return rc;
    plan->super = head->label.super;
    plan->writes_supers = decision.adopt;

    uint64_t seated = seat_members(raid, &plan->super, decision.adopt);
    if (plan->super.level == RAID_MIRROR)
        return plan_mirror(raid, plan, seated, decision);
    if (seated != BIT(plan->super.leg_count) - 1)
        return explain_absence(raid, decision.adopt, "a stripe needs all of its legs");
    foreach_present (raid, index, leg)
        if (index >= plan->super.leg_count)
            return fail(&raid->why, -EINVAL, "bdev '%s' is no leg of this stripe",
                        leg->user.bdev->name);
    return 0;
}

static int write_stripe_supers(struct raid *raid, const struct raid_super *super)
{
    size_t bytes = (size_t)RAID_PAGES * raid_page_bytes(super->block_size);
    char *pages = dma_alloc(bytes), buffer[HOST_ID_BYTES];
    int rc = 0;

    ASSERT(pages);
    CONTROL_UNLOCKED("its legs");
    for (unsigned i = 0; rc == 0 && i < super->leg_count; i++) {
        raid_put_super(pages, *super, i, host_id(buffer));
        rc = bdev_io_wait(raid->slots[i].leg->user.bdev, BDEV_WRITE, BDEV_FUA, 0, bytes, pages);
    }
    dma_free(pages, bytes);
    return rc;
}

static void inherit(struct bdev *bdev, struct raid *raid, const struct raid_super *super)
{
    *container_of(bdev, struct raid_bdev, bdev) =
        (struct raid_bdev){*bdev, raid, super->data_offset, super->data_bytes};
    /* A store's seal covers this, so it must not depend on which legs are there. */
    bdev->height = 1;
    bdev->physical_block_size = bdev->block_size;
    foreach_present (raid, index, leg) {
        const struct bdev *child = leg->user.bdev;

        bdev->on_volume |= child->on_volume;
        bdev->numa_nodes |= child->numa_nodes;
        bdev->remote |= child->remote && super->level == RAID_STRIPE;
        if ((super->data_offset | super->strip_bytes) % child->physical_block_size == 0)
            bdev->physical_block_size = MAX(bdev->physical_block_size, child->physical_block_size);
    }
}

/* Returns a mirror's generation, or 0 if its superblocks could not be written. */
static uint64_t close_mirror(struct mirror *mirror)
{
    uint64_t generation = ledger_close(mirror) == 0 ? ledger_super(mirror).generation : 0;

    mirror_put(mirror);
    return generation;
}

static int make_bdev(struct raid *raid, struct plan *plan, struct bdev **made)
{
    struct raid_super *super = &plan->super;
    struct mirror *mirror =
        super->level == RAID_MIRROR ? mirror_new(raid, super, plan->dirty) : NULL;
    struct bdev *bdev = *made = mirror ? &mirror->common.bdev : stripe_new(raid, super);
    int rc = mirror                ? ledger_commit(mirror)
             : plan->writes_supers ? write_stripe_supers(raid, super)
                                   : 0;

    inherit(bdev, raid, super);
    if (rc < 0)
        error_format(&raid->why, rc, "cannot write the superblocks of array '%s'", raid->name);
    else if ((rc = bdev_register(bdev, raid->name, super->uuid, &raid->why)) == 0)
        return 0;
    if (mirror)
        close_mirror(mirror);
    else
        bdev->ops->destroy(bdev);
    /* Their labels are out of date, and are read again with the next try. */
    for (unsigned i = 0; i < RAID_LEGS_MAX; i++)
        leg_release(raid, i);
    return rc;
}

static int go_online(struct raid *raid, struct plan *plan, bool adopt)
{
    struct raid_super *super = &plan->super;
    struct bdev *bdev;
    struct error error;

    if (uuid_is_null(super->uuid))
        bdev_choose_uuid("raid", raid->name, raid->settings.uuid, super->uuid);

    int rc = make_bdev(raid, plan, &bdev);
    if (rc < 0)
        return rc;
    raid->bdev = bdev;
    raid->was_online = true;
    raid->overwrites = raid->paused = false;
    raid->why = (struct error){0};
    raid->leg_count = super->leg_count;
    uuid_copy(raid->settings.id, super->id);
    uuid_copy(raid->settings.uuid, super->uuid);
    uuid_copy(raid->settings.lineage, super->lineage);
    foreach_present (raid, index, leg)
        if (super->level == RAID_STRIPE || leg->mirrored) {
            leg->state = LEG_ACTIVE;
            bdev_add_child(bdev, leg->user.bdev);
        }
    log_info("array '%s' is online", raid->name);
    foreach_present (raid, index, leg)
        if (leg->state == LEG_WAITING)
            raid_welcome(raid, index, adopt);
    if (raid_start_job(raid, &error) < 0)
        log_error("%s", error.text);
    return 0;
}

int raid_assemble(struct raid *raid, struct raid_decision decision)
{
    bool is_new = uuid_is_null(raid->settings.id);

    foreach_present (raid, index, leg)
        if (raid->settings.superblock && !raid->overwrites && leg->label.kind == LABEL_VALID)
            is_new = false;
    raid->has_news = false;

    struct plan *plan = must_alloc(sizeof(*plan));
    int rc = is_new ? plan_new(raid, plan) : plan_existing(raid, plan, decision);
    rc = rc ?: go_online(raid, plan, decision.adopt);
    free(plan);
    return rc;
}

uint64_t raid_stop(struct raid *raid)
{
    struct bdev *bdev = raid->bdev;
    struct mirror *mirror = bdev && bdev->ops == &raid_mirror_ops ? mirror_of(bdev) : NULL;

    if (bdev) {
        raid_stop_job(raid, "its array is stopping");
        bdev_evict_users(bdev);
        raid->bdev = NULL;
        bdev_remove(bdev);
    }

    uint64_t generation = mirror ? close_mirror(mirror) : 0;
    for (unsigned i = 0; i < RAID_LEGS_MAX; i++)
        leg_release(raid, i);
    raid->waiting_since_ns = clock_ns();
    return generation;
}
