/* The arrays, and what can be asked of one. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/control.h"
#include "base/log.h"
#include "bdev/layers/raid/mirror.h"

#define TIMEOUT_MS_MIN 10
#define TIMEOUT_MS_MAX 3600000

struct raid_list raids = TAILQ_HEAD_INITIALIZER(raids);
struct raid_witness raid_witness;
static unsigned raid_count;

struct raid *raid_find(const char *name, struct error *error)
{
    struct raid *raid;

    TAILQ_FOREACH (raid, &raids, link)
        if (strcmp(raid->name, name) == 0)
            return raid;
    if (error)
        fail_for(error, -ENODEV, "not_found", "bdev", name,
                 "there is no array '%.140s'; bdev_raid_get_bdevs lists them", name);
    return NULL;
}

struct raid *raid_with_slot(const char *bdev_name, unsigned *slot)
{
    struct raid *raid;

    TAILQ_FOREACH (raid, &raids, link)
        for (unsigned i = 0; *bdev_name && i < RAID_LEGS_MAX; i++)
            if (strcmp(raid->slots[i].name, bdev_name) == 0) {
                if (slot)
                    *slot = i;
                return raid;
            }
    return NULL;
}

struct raid *raid_of(const struct bdev *bdev)
{
    return container_of(bdev, struct raid_bdev, bdev)->raid;
}

/* Failed legs are left out, so that one which hangs holds up no change. */
int raid_claim(struct raid *raid, struct error *error)
{
    int rc = control_claim("bdev", raid->name, error);

    for (const struct raid_slot *slot = raid->slots; slot < raid->slots + RAID_LEGS_MAX; slot++)
        if (rc == 0 && slot->leg && slot->leg->state <= LEG_ACTIVE)
            rc = bdev_claim(slot->leg->user.bdev, error);
    return rc;
}

static int check_settings(const struct raid_settings *settings, unsigned count, struct error *error)
{
    unsigned most = settings->level == RAID_MIRROR ? MIRROR_LEGS_MAX : RAID_LEGS_MAX;

    if (count == 0 || count > most)
        return fail(error, -EINVAL, "raid%d takes from %d to %u base_bdevs", settings->level,
                    1 + settings->level, most);
    if (settings->level == RAID_MIRROR && settings->strip_bytes)
        return fail(error, -EINVAL, "raid1 has no strips; leave strip_size_kb out");
    if (settings->level == RAID_STRIPE &&
        (!is_power_of_two(settings->strip_bytes) || settings->strip_bytes > GIB))
        return fail(error, -EINVAL,
                    "raid0 needs a strip_size_kb that is a power of two, up to 1 GiB");
    if (settings->timeout_ms < TIMEOUT_MS_MIN || settings->timeout_ms > TIMEOUT_MS_MAX)
        return fail(error, -EINVAL, "timeout_ms must be from %d to %d", TIMEOUT_MS_MIN,
                    TIMEOUT_MS_MAX);
    if (!settings->superblock && !uuid_is_null(settings->id))
        return fail(error, -EINVAL, "only an array with superblocks has an array_id");
    return 0;
}

static int check_untaken(const char *name, struct error *error)
{
    const struct raid *other = raid_with_slot(name, NULL);

    if (other)
        return fail_for(error, -EBUSY, "in_use", "bdev", name,
                        "bdev '%s' is a leg of array '%s' already", name, other->name);
    return 0;
}

static int name_slots(struct raid *raid, const char *const *names, unsigned count,
                      struct error *error)
{
    for (unsigned i = 0; i < count; i++) {
        const struct bdev *bdev = bdev_find(names[i], NULL);
        const char *name = bdev ? bdev->name : names[i];

        if (!name[0] || strlen(name) >= NAME_BYTES || strcmp(name, raid->name) == 0)
            return fail(error, -EINVAL, "'%.140s' cannot be the name of a leg of '%s'", name,
                        raid->name);
        if (check_untaken(name, error) < 0)
            return error->code;
        snprintf(raid->slots[i].name, NAME_BYTES, "%s", name);
    }
    return 0;
}

static void raid_free(struct raid *raid)
{
    TAILQ_REMOVE(&raids, raid, link);
    raid_count--;
    free(raid);
}

int raid_create(const char *name, const struct raid_settings *settings, const char *const *names,
                unsigned count, bool overwrite, struct raid **created, struct error *error)
{
    int rc = name_check("bdev", name, error) ?: check_settings(settings, count, error);

    if (rc < 0 || (rc = control_claim("bdev", name, error)) < 0)
        return rc;
    if (raid_find(name, NULL))
        return fail_for(error, -EEXIST, "exists", "bdev", name,
                        "there is already an array '%s'; choose another name", name);
    if (raid_count == RAIDS_MAX)
        return fail_for(error, -ENOSPC, "limit", "bdev", name,
                        "cannot add array '%s': the limit is %d arrays", name, RAIDS_MAX);
    if ((rc = bdev_check_name(name, error)) < 0)
        return rc;

    struct raid *raid = must_alloc(sizeof(*raid));
    bool is_known = !uuid_is_null(settings->id);
    *raid = (struct raid){.settings = *settings,
                          .leg_count = count,
                          .overwrites = overwrite && !is_known,
                          .waiting_since_ns = clock_ns()};
    snprintf(raid->name, sizeof(raid->name), "%s", name);
    wait_for(raid, "waiting", "its legs are being read");
    TAILQ_INSERT_TAIL(&raids, raid, link);
    raid_count++;

    /* An array that has run is kept whatever is wrong with its legs, and says so. */
    rc = name_slots(raid, names, count, error);
    if (rc == 0 && (raid_gather(raid, error) == 0 || is_known)) {
        rc = raid_assemble(raid, (struct raid_decision){0});
        *error = raid->why;
        rc = rc == -EAGAIN || is_known ? 0 : rc;
    } else {
        rc = error->code;
    }
    if (rc < 0) {
        raid_stop(raid);
        raid_free(raid);
    } else {
        *created = raid;
    }
    return rc;
}

static void note_stop(const struct raid *raid, uint64_t generation)
{
    CONTROL_UNLOCKED("the state folder");

    if (raid_witness.note && !uuid_is_null(raid->settings.id))
        raid_witness.note(raid->settings.id, generation);
}

int raid_delete(struct raid *raid, bool erase, bool force, struct error *error)
{
    struct bdev *own[RAID_LEGS_MAX];
    unsigned count = 0;
    int rc = raid->bdev ? bdev_check_no_vm(raid->bdev, force, error) : 0;

    if (rc < 0)
        return rc;
    for (unsigned i = 0; erase && raid->settings.superblock && i < RAID_LEGS_MAX; i++) {
        const struct raid_leg *leg = raid->slots[i].leg;

        if (leg &&
            (leg->state == LEG_WAITING
                 ? !leg_objection(raid, leg, true)
                 : leg->state == LEG_ACTIVE && strcmp(raid_leg_info(raid, i).state, "failed") != 0))
            own[count++] = leg->user.bdev;
    }
    raid_stop(raid);
    note_stop(raid, 0);
    while (count--)
        if (raid_label_erase(own[count], error) < 0)
            log_error("a superblock of array '%s' is left: %s", raid->name, error->text);
    raid_free(raid);
    return 0;
}

/* One that is built on another must stop first, or it would take the other's stop for a failure. */
static struct raid *topmost(void)
{
    struct bdev *bdev;

    TAILQ_FOREACH_REVERSE (bdev, &bdevs, bdev_list, link)
        if (bdev->ops == &raid_mirror_ops || bdev->ops == &raid_stripe_ops)
            return raid_of(bdev);
    return TAILQ_FIRST(&raids);
}

static void stop_all(void)
{
    for (struct raid *raid; !TAILQ_EMPTY(&raids) && (raid = topmost());) {
        uint64_t generation = raid_stop(raid);

        if (generation)
            note_stop(raid, generation);
        raid_free(raid);
    }
}

BDEV_MODULE(.before_stop = stop_all)

int raid_start(struct raid *raid, struct raid_decision decision, struct error *error)
{
    if (raid->bdev && (decision.from || decision.adopt))
        return fail(error, -EINVAL, "array '%s' is online already", raid->name);
    if (raid->bdev)
        return raid_start_job(raid, error);
    if (decision.from && raid->settings.level != RAID_MIRROR)
        return fail(error, -EINVAL, "a stripe cannot start without all of its legs");
    if (raid_gather(raid, error) < 0 && error_is(error, "busy"))
        return error->code;

    int rc = raid_assemble(raid, decision);
    if (rc < 0)
        *error = raid->why;
    return rc;
}

static int check_is_online_mirror(const struct raid *raid, struct error *error)
{
    if (raid->settings.level != RAID_MIRROR)
        return fail(error, -EINVAL, "array '%s' is a stripe, whose legs cannot change", raid->name);
    if (!raid->bdev)
        return fail_for(error, -EINVAL, raid->why.reason, "bdev", raid->name,
                        "mirror '%s' is not online: %.300s", raid->name, raid->why.text);
    return 0;
}

static bool was_dropped(const struct raid *raid, unsigned slot)
{
    const struct raid_leg *leg = raid->slots[slot].leg;

    return leg && leg->state == LEG_ACTIVE && leg->mirrored &&
           !(mirror_live(leg->mirrored->mirror) & BIT(slot));
}

static void retire_dropped(struct raid *raid)
{
    for (unsigned i = 0; i < MIRROR_LEGS_MAX; i++)
        if (was_dropped(raid, i))
            leg_retire(raid, i, NULL);
}

/*
 * The name of a leg that was absent at the start need not be in that member's slot. But once every
 * name has an active leg, no other member can come back, and none need keep regions dirty.
 */
static void forget_absent_members(struct raid *raid)
{
    struct mirror *mirror = mirror_of(raid->bdev);
    struct raid_super super = ledger_super(mirror);

    for (const struct raid_slot *slot = raid->slots; slot < raid->slots + RAID_LEGS_MAX; slot++)
        if (slot->name[0] && !(slot->leg && slot->leg->state == LEG_ACTIVE))
            return;
    for (unsigned i = 0; i < MIRROR_LEGS_MAX; i++)
        if (!raid->slots[i].name[0] && !uuid_is_null(super.members[i].id))
            ledger_forget(mirror, i);
}

/* A new leg takes the place of one that is lost. Only if there is none does the mirror grow. */
static int choose_slot(const struct raid *raid)
{
    int lost = -1, empty = -1;
    unsigned named = 0;

    for (int i = MIRROR_LEGS_MAX; i-- > 0;) {
        const struct raid_slot *slot = &raid->slots[i];

        named += slot->name[0] != '\0';
        if (!slot->name[0])
            empty = i;
        else if (!slot->leg || slot->leg->state != LEG_ACTIVE)
            lost = i;
    }
    return lost < 0 || named < raid->leg_count ? empty : lost;
}

/* Says whether the leg, whose label is fresh, needs all of the data. */
static int judge(struct raid *raid, const struct raid_leg *leg, unsigned slot, bool overwrite,
                 bool *whole, struct error *error)
{
    const struct raid_super *own = &leg->label.super;
    struct raid_super head = ledger_super(mirror_of(raid->bdev));
    bool is_ours = !leg_objection(raid, leg, false) && own->level == RAID_MIRROR;
    const char *name = leg->user.bdev->name;

    *whole = overwrite || !is_ours || own->slot != slot || !raid_is_member(&head, own);
    if (leg->label.kind == LABEL_UNREADABLE)
        return fail(error, -EIO, "bdev '%s' cannot be read, or does not answer", name);
    if (raid_check_fit(raid, leg->user.bdev, error) < 0)
        return error->code;
    if (is_ours && !overwrite && raid_has_diverged(&head, own))
        return fail_for(error, -EEXIST, "holds_data", "bdev", name,
                        "bdev '%s' has been used without the other legs, and may hold writes that "
                        "they lack; set force to overwrite it",
                        name);
    return is_ours || overwrite ? 0 : leg_check_blank(leg, error);
}

static int enlist(struct raid *raid, unsigned slot, bool whole, struct error *error)
{
    int rc = raid_enlist(raid, slot, whole, error);

    if (rc < 0 && raid->slots[slot].leg->state == LEG_WAITING)
        leg_leave_out(raid, slot, error->text);
    return rc;
}

/* The bdev was in this slot before. If it is refused, it stays there, and is not tried again. */
static int readmit(struct raid *raid, unsigned slot, struct bdev *bdev, bool overwrite,
                   struct error *error)
{
    bool whole;

    leg_release(raid, slot);
    if (leg_open(raid, slot, bdev, error) < 0)
        return error->code;
    if (judge(raid, raid->slots[slot].leg, slot, overwrite, &whole, error) == 0)
        return enlist(raid, slot, whole, error);
    leg_leave_out(raid, slot, error->text);
    return error->code;
}

/* The bdev is looked at in a slot that no mirror uses, so that a refusal changes nothing. */
static int admit(struct raid *raid, unsigned slot, struct bdev *bdev, bool overwrite,
                 struct error *error)
{
    struct raid_slot *bench = &raid->slots[RAID_LEGS_MAX - 1];
    bool whole;
    int rc = leg_open(raid, RAID_LEGS_MAX - 1, bdev, error)
                 ?: judge(raid, bench->leg, slot, overwrite, &whole, error);

    leg_release(raid, rc < 0 ? RAID_LEGS_MAX - 1 : slot);
    if (rc == 0)
        raid->slots[slot] = *bench;
    *bench = (struct raid_slot){0};
    return rc ?: enlist(raid, slot, whole, error);
}

int raid_add_leg(struct raid *raid, struct bdev *bdev, bool overwrite, struct error *error)
{
    unsigned own_slot;
    int rc = check_is_online_mirror(raid, error);

    if (rc < 0)
        return rc;
    retire_dropped(raid);

    bool is_back = raid_with_slot(bdev->name, &own_slot) == raid;
    int slot = is_back ? (int)own_slot : choose_slot(raid);
    if (slot < 0)
        return fail_for(error, -ENOSPC, "limit", "bdev", raid->name,
                        "mirror '%s' has its limit of %d legs; remove one first", raid->name,
                        MIRROR_LEGS_MAX);

    const struct raid_leg *old = raid->slots[slot].leg;
    if ((!is_back || (old && old->state == LEG_ACTIVE)) && check_untaken(bdev->name, error) < 0)
        return error->code;
    if (is_back && old && !leg_is_idle(old))
        return fail_for(error, -EBUSY, "in_use", "bdev", bdev->name,
                        "bdev '%s' has yet to answer the requests from before it was dropped",
                        bdev->name);
    /* A lost leg may be overwritten or forgotten only once no superblock relies on it. */
    if ((rc = ledger_commit(mirror_of(raid->bdev))) < 0)
        return fail(error, rc, "cannot write the superblocks of mirror '%s'", raid->name);
    rc = is_back ? readmit(raid, slot, bdev, overwrite, error)
                 : admit(raid, slot, bdev, overwrite, error);
    forget_absent_members(raid);
    return rc ?: raid_start_job(raid, error);
}

int raid_remove_leg(struct raid *raid, unsigned slot, struct error *error)
{
    struct raid_leg *leg = raid->slots[slot].leg;
    int rc = check_is_online_mirror(raid, error);

    if (rc < 0)
        return rc;
    if (leg && leg->state == LEG_ACTIVE && !leg_retire(raid, slot, "it was removed"))
        return fail_for(error, -EBUSY, "in_use", "bdev", raid->slots[slot].name,
                        "bdev '%s' is the only leg of mirror '%s' that has all of its data",
                        raid->slots[slot].name, raid->name);
    if ((rc = ledger_forget(mirror_of(raid->bdev), slot)) < 0)
        return fail(error, rc, "cannot write the superblocks of mirror '%s'", raid->name);
    leg_release(raid, slot);
    raid->slots[slot] = (struct raid_slot){0};
    forget_absent_members(raid);
    return 0;
}

static bool is_worth_rereading(const struct raid_slot *slot)
{
    return slot->leg && slot->leg->state == LEG_WAITING &&
           slot->leg->label.kind == LABEL_UNREADABLE && leg_is_idle(slot->leg);
}

bool raid_needs_maintenance(const struct raid *raid)
{
    for (unsigned i = 0; i < RAID_LEGS_MAX; i++) {
        const struct raid_slot *slot = &raid->slots[i];
        const struct bdev *bdev = slot->name[0] && !slot->leg ? bdev_find(slot->name, NULL) : NULL;

        if (was_dropped(raid, i) || is_worth_rereading(slot) || (bdev && TAILQ_EMPTY(&bdev->users)))
            return true;
    }
    if (raid->bdev)
        return !raid->paused && raid_has_work(raid);
    return raid->has_news || (raid->waiting_since_ns && raid_wait_has_expired(raid)) ||
           error_is(&raid->why, "state_unwritable");
}

void raid_maintain(struct raid *raid)
{
    struct error error, before = raid->why;

    retire_dropped(raid);
    for (unsigned i = 0; i < RAID_LEGS_MAX; i++)
        if (is_worth_rereading(&raid->slots[i]))
            leg_release(raid, i);
    raid_gather(raid, &error);
    if (!raid->bdev) {
        if (raid_wait_has_expired(raid))
            raid->waiting_since_ns = 0;
        if (raid_assemble(raid, (struct raid_decision){0}) < 0 && !raid->waiting_since_ns &&
            (!raid->has_been_told || strcmp(before.text, raid->why.text) != 0)) {
            log_error("array '%s' is not online: %s", raid->name, raid->why.text);
            raid->has_been_told = true;
        }
        return;
    }
    for (unsigned i = 0; i < MIRROR_LEGS_MAX; i++)
        if (raid->slots[i].leg && raid->slots[i].leg->state == LEG_WAITING)
            raid_welcome(raid, i, false);
    if (!raid->paused && raid_start_job(raid, &error) < 0)
        log_limited(LOG_LEVEL_ERROR, "%s", error.text);
}
