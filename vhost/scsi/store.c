/*
 * A file is named by its bdev's UUID. It holds a header, a struct reservations without its unused
 * registrants, and a CRC-32C of both, all little-endian. It is replaced by a rename.
 */
#include "vhost/scsi/store.h"

#include <fcntl.h>
#include <limits.h>
#include <semaphore.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/control.h"
#include "base/crc32c.h"
#include "base/draft.h"
#include "base/log.h"
#include "vhost/scsi/barrier.h"

#define FOLDER "reservations"
#define MAGIC "RWAYRESV"
#define VERSION 1

struct image {
    char magic[8];
    uint32_t version, reserved;
    uuid_t uuid;
    struct reservations state;
    uint64_t room; /* for the checksum, and to see that a file is too long */
};

_Static_assert(offsetof(struct image, state.registrants) == 40 && sizeof(struct registrant) == 136,
               "the stored format is fixed");

static char folder[PATH_MAX];
static int folder_fd = -1;
static pthread_t saver;
static struct mailbox jobs;
static sem_t wake;
static bool stopping, has_old_drafts;

bool scsi_store_is_open(void)
{
    return folder_fd >= 0;
}

static size_t checked_bytes(const struct image *image)
{
    return offsetof(struct image, state) + reservations_bytes(&image->state);
}

static bool is_consistent(const struct reservations *state)
{
    for (unsigned i = 0; i < state->count; i++)
        if (!state->registrants[i].key || state->registrants[i].initiator[NAME_BYTES - 1])
            return false;
    return state->type ? reservation_type_is_valid(state->type) && state->holder < state->count
                       : !state->holder;
}

static const char *find_fault(const struct image *image, size_t bytes, const uuid_t uuid)
{
    uint32_t checksum;

    if (memcmp(image->magic, MAGIC, sizeof(image->magic)) != 0)
        return "is damaged: it does not start as a file of reservations does";
    if (image->version > VERSION)
        return "was written by a newer version of Ringway";
    if (image->state.count > REGISTRANTS_MAX || bytes != checked_bytes(image) + sizeof(checksum))
        return "is damaged: it has the wrong length";
    memcpy(&checksum, (const char *)image + checked_bytes(image), sizeof(checksum));
    if (checksum != crc32c(0, image, checked_bytes(image)))
        return "is damaged: its checksum is wrong";
    if (uuid_compare(image->uuid, uuid) != 0)
        return "belongs to another disk";
    return is_consistent(&image->state) ? NULL : "is damaged: its contents make no sense";
}

int scsi_store_load(const struct bdev *bdev, struct reservations *state, struct error *error)
{
    struct image image = {0};
    char name[UUID_STR_LEN];

    if (!scsi_store_is_open())
        return 0;
    uuid_unparse_lower(bdev->uuid, name);

    CONTROL_UNLOCKED("the state folder");
    int fd = openat(folder_fd, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    ssize_t bytes = fd < 0 ? -1 : read(fd, &image, sizeof(image));
    int rc = bytes < 0 ? last_errno() : 0;
    close_fd(&fd);
    if (rc == -ENOENT)
        return 0;
    if (rc < 0)
        return fail(error, rc, "cannot read the reservations of bdev '%s' from '%.200s/%s'",
                    bdev->name, folder, name);

    const char *fault = find_fault(&image, bytes, bdev->uuid);
    if (fault)
        return fail(error, -EBADMSG,
                    "bdev '%s' is not served, since '%.200s/%s' %s; to remove that file lifts "
                    "the disk's reservations",
                    bdev->name, folder, name, fault);
    memcpy(state, &image.state, reservations_bytes(&image.state));
    return 0;
}

static int replace_file(const char *name, const void *data, size_t bytes)
{
    char draft[UUID_STR_LEN + DRAFT_ENDING_BYTES];

    snprintf(draft, sizeof(draft), "%s%s", name, draft_ending());

    int fd = openat(folder_fd, draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600), rc = 0;
    if (fd < 0)
        return last_errno();
    errno = ENOSPC; /* what a short write means */
    if (write(fd, data, bytes) != (ssize_t)bytes || fsync(fd) < 0 ||
        renameat(folder_fd, draft, folder_fd, name) < 0) {
        rc = last_errno();
        unlinkat(folder_fd, draft, 0);
    }
    close(fd);
    return rc;
}

static int remove_file(const char *name)
{
    /* On a frozen file system we wait here, where a death leaves nothing that could land later. */
    utimensat(folder_fd, ".", NULL, 0);
    return unlinkat(folder_fd, name, 0) < 0 && errno != ENOENT ? last_errno() : 0;
}

/* The change is visible, but is durable only once the folder is. */
static int put(const struct scsi_disk *disk, const struct reservations *state)
{
    struct image image = {MAGIC, VERSION};
    char name[UUID_STR_LEN];
    int rc = has_old_drafts ? drafts_remove(folder, "") : 0;

    if (rc < 0)
        return rc;
    has_old_drafts = false;
    uuid_unparse_lower(disk->uuid, name);
    if (!state->count)
        return remove_file(name);
    uuid_copy(image.uuid, disk->uuid);
    memcpy(&image.state, state, reservations_bytes(state));

    size_t bytes = checked_bytes(&image);
    uint32_t checksum = crc32c(0, &image, bytes);
    memcpy((char *)&image + bytes, &checksum, sizeof(checksum));
    return replace_file(name, &image, bytes + sizeof(checksum));
}

static int save(const struct scsi_disk *disk)
{
    int rc = put(disk, &disk->proposed);

    if (rc == 0 && fsync(folder_fd) < 0) {
        rc = last_errno();
        put(disk, &disk->reservations); /* the command fails, so these stay in force */
    }
    if (rc < 0)
        log_limited(LOG_LEVEL_ERROR,
                    "a change to the reservations of bdev '%s' is refused, since it cannot be "
                    "saved in '%s': %s",
                    disk->name, folder, strerror(-rc));
    return rc;
}

/* A barrier that is held has no use for its message, so a job travels in that. */
static struct scsi_command *command_in(struct message *message)
{
    return container_of(message, struct scsi_command, barrier.message);
}

static void resume(struct message *message)
{
    command_in(message)->step(command_in(message));
}

static void *saver_main(void *unused)
{
    while (!load_acquire(&stopping)) {
        sem_wait(&wake);
        for (struct mail *mail = mailbox_take(&jobs); mail;) {
            struct message *message = container_of(mail, struct message, mail);
            struct scsi_command *command = command_in(message);

            mail = mail->next;
            command->io.status = save(command->lun->disk);
            message->run = resume;
            reactor_send(command->barrier.origin, message);
        }
    }
    return NULL;
}

void scsi_store_save(struct scsi_command *command, void (*next)(struct scsi_command *))
{
    command->step = next;
    mailbox_post(&jobs, &command->barrier.message.mail);
    sem_post(&wake);
}

int scsi_store_open(const char *state_dir, struct error *error)
{
    int parent = open(state_dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC), rc;

    snprintf(folder, sizeof(folder), "%s/" FOLDER, state_dir);
    stopping = false;
    has_old_drafts = true;
    sem_init(&wake, 0, 0);
    /* One that cannot be written is still read. Each change is then refused, with the cause. */
    if (parent < 0 ||
        (faccessat(parent, FOLDER, F_OK, 0) < 0 && /* mkdirat() waits for a frozen file system */
         (mkdirat(parent, FOLDER, 0700) == 0 ? fsync(parent) < 0 : errno != EEXIST)) ||
        (folder_fd = openat(parent, FOLDER, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0)
        rc = last_errno();
    else
        rc = -pthread_create(&saver, NULL, saver_main, NULL);
    close_fd(&parent);
    if (rc < 0) {
        close_fd(&folder_fd);
        return fail(error, rc, "cannot keep reservations in '%.300s'", folder);
    }
    pthread_setname_np(saver, "reservations");
    return 0;
}

void scsi_store_close(void)
{
    if (!scsi_store_is_open())
        return;
    store_release(&stopping, true);
    sem_post(&wake);
    pthread_join(saver, NULL);
    close_fd(&folder_fd);
}
