#include "target/state_dir.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "target/raid_witness.h"
#include "target/sweeper.h"
#include "target/usage/usage.h"
#include "vhost/scsi/store.h"
#include "vhost/session/holder.h"

/* A killed daemon's descriptors are closed a moment after its death (target/sweeper.h). */
#define LOCK_TRIES 150
#define LOCK_RETRY_US 10000

static int folder_fd = -1;

static int lock_folder(void)
{
    for (int tries = 1; flock(folder_fd, LOCK_EX | LOCK_NB) < 0; tries++) {
        if (errno != EWOULDBLOCK || tries == LOCK_TRIES)
            return -1;
        usleep(LOCK_RETRY_US);
    }
    return 0;
}

static int sync_parent(void)
{
    int parent = openat(folder_fd, "..", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int rc = parent < 0 || fsync(parent) < 0 ? last_errno() : 0;

    close_fd(&parent);
    return rc;
}

int state_dir_open(const char *path, struct error *error)
{
    if (!path)
        return usage_open(NULL, error);

    /* On a frozen file system, mkdir() waits even for a folder that is there. */
    bool is_there = access(path, F_OK) == 0, created = !is_there && mkdir(path, 0700) == 0;
    if ((!is_there && !created && errno != EEXIST) ||
        (folder_fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0)
        return fail(error, last_errno(), "cannot use the state folder '%s'", path);
    if (lock_folder() < 0)
        return errno == EWOULDBLOCK
                   ? fail(error, -EBUSY, "another daemon uses the state folder '%s'", path)
                   : fail(error, last_errno(), "cannot lock the state folder '%s'", path);

    int rc = created ? sync_parent() : 0;
    if (rc < 0)
        return fail(error, rc, "cannot make the state folder '%s' durable", path);
    raid_witness_start(folder_fd);
    return holders_open(path, error) ?: scsi_store_open(path, error) ?: usage_open(path, error);
}

void state_dir_set_writing(bool writing)
{
    /*
     * On a frozen file system we wait here, where a death leaves nothing that could land later. By
     * path, since futimens() would hold the descriptor open, and its lock.
     */
    if (writing)
        utimensat(folder_fd, ".", NULL, 0);
    sweeper_spare(writing ? folder_fd : -1);
}

void state_dir_close(void)
{
    usage_close();
    scsi_store_close();
    holders_close();
    close_fd(&folder_fd);
}
