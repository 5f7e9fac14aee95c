#include "bdev/layers/split.h"

#include <stdio.h>
#include <stdlib.h>

#include "bdev/core/extents.h"

struct part {
    struct bdev bdev;
    uint64_t offset;
    struct split *split;
};

struct split {
    struct bdev_user user;
    unsigned count; /* registered so far */
    struct part parts[];
};

static void part_submit(struct bdev *bdev, struct bdev_io *io)
{
    struct part *part = container_of(bdev, struct part, bdev);

    if (io->op != BDEV_FLUSH)
        io->offset += part->offset;
    bdev_forward((struct bdev *)load_acquire(&bdev->base), io);
}

static int part_extent(struct bdev *bdev, struct bdev *since, uint64_t offset,
                       struct bdev_extent *extent)
{
    const struct part *part = container_of(bdev, struct part, bdev);

    if (since)
        return -EINVAL;
    /* A volume can be replaced, and freed, while it is being asked. */
    if (bdev->on_volume)
        return 0;
    return bdev_extent((struct bdev *)load_acquire(&bdev->base), NULL, part->offset + offset,
                       extent->length, extent);
}

static void part_destroy(struct bdev *bdev)
{
    /* Parts are removed only together, and are freed with their split. */
}

const struct bdev_ops bdev_split_ops = {"split", "Split Disk", part_submit, part_destroy,
                                        .extent = part_extent};

static void split_remove(struct bdev_user *user)
{
    struct split *split = container_of(user, struct split, user);

    for (unsigned i = split->count; i-- > 0;)
        bdev_remove(&split->parts[i].bdev);
    bdev_close(user);
    free(split);
}

static void split_follow(struct bdev_user *user)
{
    /* A part goes by its `base`, which has been renewed. */
}

static struct split *split_of(const struct bdev *base)
{
    struct bdev_user *user = TAILQ_FIRST(&base->users);

    return user && user->removed == split_remove ? container_of(user, struct split, user) : NULL;
}

static int add_part(struct split *split, uint64_t part_bytes, struct error *error)
{
    struct part *part = &split->parts[split->count];
    struct bdev *base = split->user.bdev;
    char name[NAME_BYTES + 16], seed[16];
    uuid_t uuid;

    part->bdev.ops = &bdev_split_ops;
    part->bdev.size = part_bytes;
    part->offset = split->count * part_bytes;
    part->split = split;
    snprintf(name, sizeof(name), "%sp%u", base->name, split->count);
    uuid_generate_sha1(uuid, base->uuid, seed, snprintf(seed, sizeof(seed), "p%u", split->count));

    int rc = bdev_inherit(&part->bdev, base, error);
    if (rc < 0)
        return rc;
    if (part->offset % base->physical_block_size)
        part->bdev.physical_block_size = base->block_size;
    rc = bdev_register(&part->bdev, name, uuid, error);
    if (rc == 0)
        split->count++;
    return rc;
}

int bdev_split_create(struct bdev *base, unsigned count, uint64_t part_bytes, struct error *error)
{
    if (count == 0 || count > BDEV_SPLIT_PARTS_MAX)
        return fail(error, -EINVAL, "split_count must be from 1 to %d", BDEV_SPLIT_PARTS_MAX);
    if (split_of(base))
        return fail(error, -EEXIST, "bdev '%s' is already split", base->name);
    if (part_bytes == 0)
        part_bytes = MAX(align_down(base->size / count, base->block_size), base->block_size);
    if (part_bytes > base->size / count)
        return fail(error, -EINVAL,
                    "bdev '%s' has %lu bytes, too few for a split_count of %u parts of %lu bytes",
                    base->name, base->size, count, part_bytes);

    struct split *split = must_alloc(sizeof(*split) + count * sizeof(split->parts[0]));
    split->user =
        (struct bdev_user){.name = "its split", .removed = split_remove, .replaced = split_follow};
    int rc = bdev_open(base, &split->user, error);
    while (rc == 0 && split->count < count)
        rc = add_part(split, part_bytes, error);
    if (rc < 0)
        split_remove(&split->user);
    return rc;
}

int bdev_split_delete(struct bdev *base, bool force, struct error *error)
{
    struct split *split = split_of(base);

    if (!split)
        return fail(error, -ENOENT, "bdev '%s' is not split", base->name);

    int rc = bdev_check_no_vm(base, force, error);
    if (rc == 0)
        split_remove(&split->user);
    return rc;
}

struct bdev *bdev_split_part(const struct bdev *base, unsigned index)
{
    struct split *split = split_of(base);

    return split && index < split->count ? &split->parts[index].bdev : NULL;
}

struct bdev_split_info bdev_split_info(const struct bdev *bdev)
{
    const struct part *part = container_of(bdev, struct part, bdev);

    return (struct bdev_split_info){part->split->user.bdev, part - part->split->parts,
                                    part->split->count, part->offset};
}
