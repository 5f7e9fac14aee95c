#include "target/raid_witness.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "bdev/layers/raid.h"

#define PREFIX "raid-"

static int folder;

struct file_name {
    char text[sizeof(PREFIX) + UUID_STR_LEN];
};

static struct file_name name_for(const uuid_t id)
{
    struct file_name name = {PREFIX};

    uuid_unparse_lower(id, name.text + sizeof(PREFIX) - 1);
    return name;
}

/* A note that was cut short has no newline. */
static uint64_t recall(const uuid_t id)
{
    int fd = openat(folder, name_for(id).text, O_RDONLY | O_CLOEXEC);
    char text[32] = "", *end;
    bool was_read = fd >= 0 && read(fd, text, sizeof(text) - 1) > 0;
    uint64_t generation = strtoull(text, &end, 10);

    close_fd(&fd);
    return was_read && *end == '\n' ? generation : 0;
}

static int note(const uuid_t id, uint64_t generation)
{
    struct file_name name = name_for(id);

    /* On a frozen file system, a removal waits even for a file that is not there. */
    if (!generation && faccessat(folder, name.text, F_OK, 0) < 0 && errno == ENOENT)
        return 0;
    if (!generation)
        return unlinkat(folder, name.text, 0) < 0 || fsync(folder) < 0 ? last_errno() : 0;

    int fd = openat(folder, name.text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    int rc = fd < 0 || dprintf(fd, "%lu\n", generation) < 0 || fsync(fd) < 0 || fsync(folder) < 0
                 ? last_errno()
                 : 0;
    close_fd(&fd);
    return rc;
}

void raid_witness_start(int folder_fd)
{
    folder = folder_fd;
    raid_witness = (struct raid_witness){recall, note};
}
