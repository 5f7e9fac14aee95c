/* What a leg's superblock is worth, alone and beside another. */
#include "bdev/core/blank.h"
#include "bdev/layers/raid/mirror.h"

const char *leg_objection(const struct raid *raid, const struct raid_leg *leg, bool adopt)
{
    static const char *const objections[] = {
        [LABEL_NONE] = "it has no superblock",
        [LABEL_UNREADABLE] = "its superblock cannot be read",
        [LABEL_DAMAGED] = "its superblock is damaged, or is for a larger bdev",
        [LABEL_NEWER] = "its superblock is of a newer version of Ringway",
    };
    const struct raid_label *label = &leg->label;
    bool id_is_known = !uuid_is_null(raid->settings.id);
    char buffer[HOST_ID_BYTES];

    if (label->kind != LABEL_VALID)
        return objections[label->kind];
    if (id_is_known && uuid_compare(label->super.id, raid->settings.id) != 0)
        return "it belongs to another array";
    /* On a host without an id anyone can make the seal, but no guest knows the array's id. */
    if (!adopt && !(label->sealed && (host_id(buffer)[0] || id_is_known)))
        return "its superblock was not written by this host, and could be a guest's";
    return NULL;
}

static bool is_listed(const struct raid_super *head, const struct raid_super *other)
{
    return uuid_compare(head->members[other->slot].id, other->members[other->slot].id) == 0;
}

static bool has_same_shape(const struct raid_super *a, const struct raid_super *b)
{
    return uuid_compare(a->id, b->id) == 0 && a->level == b->level &&
           a->block_size == b->block_size && a->strip_bytes == b->strip_bytes &&
           a->data_offset == b->data_offset && a->data_bytes == b->data_bytes &&
           a->region_bytes == b->region_bytes;
}

bool raid_has_diverged(const struct raid_super *head, const struct raid_super *other)
{
    if (uuid_compare(other->lineage, head->lineage) != 0)
        return uuid_compare(other->lineage, head->parent_lineage) != 0 ||
               other->generation > head->fork_generation;
    /* Within one lineage, only copies of legs or of the witness can have run apart. */
    return other->generation > head->generation ||
           (other->in_sync & BIT(other->slot) && is_listed(head, other) &&
            other->generation > head->members[other->slot].until);
}

bool raid_is_member(const struct raid_super *head, const struct raid_super *other)
{
    if (!has_same_shape(head, other))
        return false;
    if (head->level == RAID_STRIPE)
        return other->leg_count == head->leg_count;
    return is_listed(head, other) && other->generation >= head->members[other->slot].since &&
           !raid_has_diverged(head, other);
}

int leg_check_blank(const struct raid_leg *leg, struct error *error)
{
    const char *name = leg->user.bdev->name;

    if (leg->label.kind > LABEL_UNREADABLE)
        return fail_for(error, -EEXIST, "holds_data", "bdev", name,
                        "bdev '%s' holds a leg of an array; set force to overwrite it", name);
    return bdev_check_blank(leg->user.bdev, error);
}
