/* A disk is a bdev that the program has opened. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "lib/internal.h"

#define CLAIM_TIMEOUT_NS (20 * NS_PER_S)
#define DRAIN_POLL_US 1000

struct census {
    const struct ringway_disk *disk;
    unsigned in_flight;
};

static void count_here(void *argument)
{
    struct census *census = argument;

    census->in_flight += census->disk->reactors[reactor_self->index].in_flight;
}

/* The count is taken on each reactor, so no submission is half done there. */
static void drain(const struct ringway_disk *disk)
{
    CONTROL_UNLOCKED("its requests");

    for (;; usleep(DRAIN_POLL_US)) {
        struct census census = {disk};

        for (unsigned i = 0; i < reactor_count; i++)
            reactor_call(reactors[i], count_here, &census);
        if (!census.in_flight)
            return;
    }
}

static void removed(struct bdev_user *user)
{
    struct ringway_disk *disk = container_of(user, struct ringway_disk, user);

    store_relaxed(&disk->bdev, NULL);
    store_relaxed(&disk->geometry.size, 0);
    drain(disk);
    bdev_close(user);
}

static void resized(struct bdev_user *user)
{
    struct ringway_disk *disk = container_of(user, struct ringway_disk, user);

    store_relaxed(&disk->geometry.size, bdev_size(user->bdev));
}

static int refuse_unknown(const char *name, struct error *error)
{
    char known[256] = "none";
    const struct bdev *bdev;
    size_t length = 0;

    bdev_foreach (bdev)
        if (length < sizeof(known) && !bdev->is_cover)
            length += snprintf(known + length, sizeof(known) - length, "%s%s", length ? ", " : "",
                               bdev_title(bdev));
    return fail(error, -ENODEV, "there is no bdev '%.127s'; there are: %s%s", name, known,
                length < sizeof(known) ? "" : "...");
}

/* A task of our own, such as one that starts a mirror's rebuild, may have the bdev's stack. */
static struct bdev *find_in_turn(const char *name, struct error *error)
{
    uint64_t deadline = clock_ns() + CLAIM_TIMEOUT_NS;
    struct bdev *bdev;

    while (!(bdev = library_hooks.find(name, error)) && error_is(error, "busy") &&
           clock_ns() < deadline)
        control_wait_until(deadline);
    return bdev;
}

static int open_disk(const char *name, struct ringway_disk **opened, struct error *error)
{
    struct bdev *bdev;

    if (library_check_running() < 0)
        return error->code;
    if (!bdev_find(name, NULL))
        return refuse_unknown(name, error);
    if (!(bdev = find_in_turn(name, error)))
        return error->code;

    struct ringway_disk *disk =
        must_alloc(sizeof(*disk) + reactor_count * sizeof(disk->reactors[0]));
    disk->bdev = bdev;
    disk->geometry = (struct ringway_geometry){bdev_size(bdev), bdev->block_size, bdev->read_only};
    disk->user = (struct bdev_user){
        .name = "this program",
        .claim = bdev->read_only ? BDEV_CLAIM_READ : BDEV_CLAIM_SHARED,
        .removed = removed,
        .resized = resized,
    };
    if (bdev_open(bdev, &disk->user, error) < 0) {
        free(disk);
        return error->code;
    }
    library_users++;
    *opened = disk;
    return 0;
}

int ringway_open(const char *name, struct ringway_disk **disk)
{
    struct library_call call;

    library_enter(&call);
    return library_leave(&call, open_disk(name, disk, library_error()));
}

void ringway_close(struct ringway_disk *disk)
{
    struct library_call call;

    library_enter(&call);
    /* removed() may be under way, and still needs the disk. */
    while (disk->user.bdev && !disk->bdev)
        control_wait_until(UINT64_MAX);
    if (disk->user.bdev)
        bdev_close(&disk->user);
    free(disk);
    library_users--;
    library_leave(&call, 0);
}

struct ringway_geometry ringway_geometry(const struct ringway_disk *disk)
{
    return (struct ringway_geometry){load_relaxed(&disk->geometry.size), disk->geometry.block_size,
                                     disk->geometry.read_only};
}
