/* The superblocks of three legs, and requests on the array that they make. */
#include <string.h>

#include "base/host_id.h"
#include "bdev/backends/memory.h"
#include "bdev/layers/raid/format.h"
#include "tests/fuzz/support/fuzz.h"

#define LEG_BYTES (256 * KIB)

/* A superblock may be given its checksum and this host's seal, so that its fields are reached. */
static struct bdev *make_leg(struct input *input, const char *name)
{
    struct bdev_memory_options options = {name, .num_blocks = LEG_BYTES / 512, .block_size = 512};
    static char pages[LEG_BYTES];
    bool repairs = take_number(input, 1) & 1;
    char buffer[HOST_ID_BYTES];
    struct raid_super super;
    struct error error;
    struct bdev *bdev;

    take_bytes(input, &super, sizeof(super));
    memset(pages, 0, sizeof(pages));
    memcpy(pages, &super, sizeof(super));
    if (repairs && super.block_size <= 64 * KIB)
        raid_put_super(pages, super, super.slot, host_id(buffer));
    CHECK(bdev_malloc_create(&options, &bdev, &error) == 0);
    CHECK(bdev_io_wait(bdev, BDEV_WRITE, 0, 0, sizeof(pages), pages) == 0);
    return bdev;
}

/* Whatever comes online must lie within its legs. */
static void use(struct bdev *bdev)
{
    static char written[64 * KIB], read[64 * KIB];
    uint64_t last = bdev->size - bdev->block_size;

    memset(written, 'w', sizeof(written));
    CHECK(bdev_io_wait(bdev, BDEV_DISCARD, 0, 0, bdev->size, NULL) == 0);
    CHECK(bdev_io_wait(bdev, BDEV_WRITE, 0, last, bdev->block_size, written) == 0);
    CHECK(bdev_io_wait(bdev, BDEV_READ, 0, last, bdev->block_size, read) == 0);
    CHECK(memcmp(written, read, bdev->block_size) == 0);
}

void fuzz_one(struct input *input)
{
    static const char *const names[] = {"a", "b", "c"};
    unsigned choices = take_number(input, 1);
    struct raid_settings settings = {choices & 1, choices & 1 ? 0 : 4096, true,
                                     RAID_TIMEOUT_MS_DEFAULT};
    struct bdev *legs[ARRAY_SIZE(names)];
    struct error error;
    struct raid *raid;

    for (size_t i = 0; i < ARRAY_SIZE(names); i++)
        legs[i] = make_leg(input, names[i]);
    if (raid_create("md", &settings, names, ARRAY_SIZE(names), false, &raid, &error) < 0)
        return;
    if (!raid->bdev)
        raid_start(raid, (struct raid_decision){choices & 2 ? legs[0] : NULL, true}, &error);
    if (raid->bdev)
        use(raid->bdev);
    if (choices & 4)
        bdev_remove(legs[1]);
    CHECK(raid_delete(raid, choices & 8, false, &error) == 0);
    for (unsigned turn = 0; turn < 4; turn++)
        fuzz_turn();
    raids_reap();
}
