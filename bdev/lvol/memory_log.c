/* The files of memory logs. The simulator links its own in place of these. */
#include "bdev/lvol/memory_log.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "base/host_id.h"
#include "base/log.h"

#define PREFIX ".store-"

static int folder = -1;
static uuid_t boot;

struct name {
    char text[sizeof(PREFIX) + 16 + 1 + UUID_STR_LEN];
};

/* With no `id`, how the names of all the store's logs begin. A copy keeps these 8 bytes. */
static struct name name_of(const uuid_t store, const uuid_t id)
{
    struct name name;
    uint64_t start;

    memcpy(&start, store, sizeof(start));

    int length = snprintf(name.text, sizeof(name.text), PREFIX "%016lx-", be64toh(start));
    if (id)
        uuid_unparse_lower(id, name.text + length);
    return name;
}

static size_t bytes_for(uint32_t capacity)
{
    return sizeof(struct lvol_memory_log) + capacity * sizeof(struct lvol_note);
}

/* The mapping keeps the file's lock, if it has one. */
static struct lvol_memory_log *map(int fd, size_t bytes)
{
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, 0);

    return start == MAP_FAILED ? NULL : start;
}

static void unmap(struct lvol_memory_log *log)
{
    munmap(log, bytes_for(log->capacity));
}

/*
 * Others may be able to write to the folder, so only a file of our own counts. The
 * lock of a daemon that is dead, but stuck in I/O to another drive, must not keep a store closed.
 */
static struct lvol_memory_log *open_log(const char *name, bool only_if_unused)
{
    int fd = openat(folder, name, O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    struct lvol_memory_log head, *log = NULL;
    struct stat status;

    if (fd >= 0 && fstat(fd, &status) == 0 && status.st_uid == geteuid() &&
        !(status.st_mode & (S_IWGRP | S_IWOTH)) &&
        pread(fd, &head, sizeof(head), 0) == sizeof(head) &&
        memcmp(head.magic, LVOL_MEMORY_LOG_MAGIC, sizeof(head.magic)) == 0 &&
        head.capacity <= LVOL_NOTES_MAX && (size_t)status.st_size == bytes_for(head.capacity) &&
        (flock(fd, LOCK_EX | LOCK_NB) == 0 || !only_if_unused))
        log = map(fd, status.st_size);
    close_fd(&fd);
    return log;
}

static void visit_unused(const char *prefix,
                         void (*visit)(const char *name, struct lvol_memory_log *log))
{
    struct dirent **entries;
    int count = folder < 0 ? -1 : scandirat(folder, ".", &entries, NULL, NULL);

    for (int i = 0; i < count; free(entries[i++])) {
        const char *name = entries[i]->d_name;
        struct lvol_memory_log *log =
            strncmp(name, prefix, strlen(prefix)) == 0 ? open_log(name, true) : NULL;

        if (log) {
            visit(name, log);
            unmap(log);
        }
    }
    if (count >= 0)
        free(entries);
}

static void remove_unless_needed(const char *name, struct lvol_memory_log *log)
{
    if (!log->is_needed)
        unlinkat(folder, name, 0);
}

void lvol_memory_logs_start(const char *path)
{
    struct statfs status;

    folder = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (uuid_parse(boot_id(), boot) < 0 || fstatfs(folder, &status) < 0 ||
        status.f_type != TMPFS_MAGIC)
        close_fd(&folder);
    visit_unused(PREFIX, remove_unless_needed);
}

bool lvol_pointer_is_current(const struct lvol_log_pointer *pointer)
{
    uuid_t now;

    return uuid_parse(boot_id(), now) == 0 && uuid_compare(pointer->boot, now) == 0;
}

struct lvol_memory_log *lvol_memory_log_create(const uuid_t store, uint32_t capacity)
{
    struct lvol_memory_log head = {LVOL_MEMORY_LOG_MAGIC, capacity}, *log = NULL;

    if (folder < 0)
        return NULL;
    uuid_copy(head.pointer.boot, boot);
    uuid_generate_random(head.pointer.id);

    struct name name = name_of(store, head.pointer.id);
    int fd = openat(folder, name.text, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    /* A page that a full tmpfs refused later would kill the daemon. */
    if (fd >= 0 && flock(fd, LOCK_EX) == 0 && fallocate(fd, 0, 0, (off_t)bytes_for(capacity)) == 0)
        log = map(fd, bytes_for(capacity));
    if (log) {
        *log = head;
    } else {
        log_warning("cannot make '%s' in the folder of sockets: %s. First writes to that store "
                    "wait for its drive's log instead",
                    name.text, strerror(errno));
        unlinkat(folder, name.text, 0);
    }
    close_fd(&fd);
    return log;
}

struct lvol_memory_log *lvol_memory_log_find(const uuid_t store,
                                             const struct lvol_log_pointer *pointer)
{
    return folder < 0 ? NULL : open_log(name_of(store, pointer->id).text, false);
}

void lvol_memory_log_close(const uuid_t store, struct lvol_memory_log *log, bool remove)
{
    if (!log)
        return;

    struct name name = name_of(store, log->pointer.id);
    unmap(log);
    if (remove && (log = open_log(name.text, true))) {
        unlinkat(folder, name.text, 0);
        unmap(log);
    }
}

static void doubt(const char *name, struct lvol_memory_log *log)
{
    log->is_in_doubt = true;
}

void lvol_memory_logs_doubt(const uuid_t store)
{
    visit_unused(name_of(store, NULL).text, doubt);
}
