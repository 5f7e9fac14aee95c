/* The life of a LUKS layer. */
#include <stdio.h>
#include <stdlib.h>

#include "base/control.h"
#include "bdev/layers/luks/internal.h"

static LIST_HEAD(, luks) covers;

static void destroy(struct bdev *bdev)
{
    struct luks *luks = luks_of(bdev);

    if (bdev->is_cover)
        LIST_REMOVE(luks, cover_link);
    bdev_close(&luks->user);
    luks_ciphers_close(luks);
    luks_stocks_free(luks);
    free(luks);
}

/* It tells of no extents: a hole in the base does not read as zeros here. */
const struct bdev_ops luks_ops = {"luks", "LUKS Disk", luks_submit, destroy};

static uint64_t data_bytes(const struct luks *luks, const struct bdev *base)
{
    return align_down(base->size - luks->geometry.offset, luks->bdev.block_size);
}

static void on_base_removed(struct bdev_user *user)
{
    bdev_remove(&container_of(user, struct luks, user)->bdev);
}

static void on_base_resized(struct bdev_user *user)
{
    struct luks *luks = container_of(user, struct luks, user);

    ASSERT(bdev_grow(&luks->bdev, data_bytes(luks, user->bdev), &(struct error){0}) == 0);
}

static void on_base_replaced(struct bdev_user *user)
{
    /* Requests go by `base`, which has been renewed. */
}

static int describe(struct luks *luks, const struct bdev *base, struct error *error)
{
    const struct luks_geometry *geometry = &luks->geometry;
    struct bdev *bdev = &luks->bdev;
    int rc = bdev_inherit(bdev, base, error);

    if (rc < 0)
        return rc;
    bdev->block_size = MAX(base->block_size, geometry->sector_bytes);
    if (geometry->offset % base->block_size)
        return fail(error, -EINVAL,
                    "the data of '%s' starts at byte %lu, within one of its blocks of %u bytes; "
                    "give that bdev smaller blocks",
                    bdev_title(base), geometry->offset, base->block_size);
    if (!range_fits(geometry->offset, bdev->block_size, base->size))
        return fail(error, -EINVAL, "'%s' has %lu bytes, and its LUKS header leaves none for data",
                    bdev_title(base), base->size);
    if (geometry->offset % base->physical_block_size)
        bdev->physical_block_size = base->block_size;
    bdev->physical_block_size = MAX(bdev->physical_block_size, bdev->block_size);
    bdev->size = data_bytes(luks, base);
    bdev->limits =
        (struct bdev_limits){.max_transfer_bytes = LUKS_TRANSFER_BYTES, .zeroes_by_writing = true};
    return 0;
}

int luks_create(struct bdev *base, const struct luks_options *options, const struct luks_key *key,
                struct bdev **created, struct error *error)
{
    struct luks *luks = must_alloc(sizeof(*luks));
    char cover_name[NAME_BYTES + 8];
    int rc;

    luks->bdev.ops = &luks_ops;
    luks->geometry = options->geometry;
    luks->settings = options->settings;
    if ((luks->bdev.is_cover = !options->name)) {
        LIST_INSERT_HEAD(&covers, luks, cover_link);
        snprintf(luks->user_name, sizeof(luks->user_name), "a disk that has unlocked it");
    } else {
        snprintf(luks->user_name, sizeof(luks->user_name), "LUKS bdev '%s'", options->name);
    }
    luks->user = (struct bdev_user){
        .name = luks->user_name,
        .claim = base->read_only && !options->name ? BDEV_CLAIM_READ : BDEV_CLAIM_EXCLUSIVE,
        .removed = on_base_removed,
        .resized = on_base_resized,
        .replaced = on_base_replaced,
        .for_ciphertext = true};
    luks_stocks_init(luks);
    /* A guest knows its disk by this name, and by the UUID that is derived from it. */
    snprintf(cover_name, sizeof(cover_name), "%s.luks", base->name);
    if ((rc = describe(luks, base, error)) < 0 || (rc = luks_ciphers_open(luks, key, error)) < 0 ||
        (rc = bdev_open(base, &luks->user, error)) < 0 ||
        (rc = bdev_register(&luks->bdev, options->name ?: cover_name, options->uuid, error)) < 0) {
        destroy(&luks->bdev);
        return rc;
    }
    *created = &luks->bdev;
    return 0;
}

struct bdev *luks_on(const struct bdev *base)
{
    struct bdev_user *user;

    TAILQ_FOREACH (user, &base->users, link)
        if (user->removed == on_base_removed)
            return &container_of(user, struct luks, user)->bdev;
    return NULL;
}

struct bdev *luks_cover_of(const struct bdev *base)
{
    struct bdev *layer = luks_on(base);

    return layer && layer->is_cover ? layer : NULL;
}

static struct bdev *claim_idle_cover(void)
{
    struct luks *luks;

    LIST_FOREACH (luks, &covers, cover_link)
        if (TAILQ_EMPTY(&luks->bdev.users) && bdev_claim(&luks->bdev, &(struct error){0}) == 0)
            return &luks->bdev;
    return NULL;
}

void luks_close_idle_covers(void)
{
    for (struct bdev *cover; control_task && (cover = claim_idle_cover());)
        bdev_remove(cover);
}

const struct luks_geometry *luks_geometry(const struct bdev *bdev)
{
    return &luks_of(bdev)->geometry;
}

const struct luks_settings *luks_settings(const struct bdev *bdev)
{
    return &luks_of(bdev)->settings;
}

void luks_change_settings(struct bdev *bdev, const struct luks_settings *settings)
{
    struct luks_settings *own = &luks_of(bdev)->settings;

    snprintf(own->key_file, sizeof(own->key_file), "%s", settings->key_file);
    store_relaxed(&own->allow_discards, settings->allow_discards);
}
