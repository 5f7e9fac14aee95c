#include "tests/lvol/simulator/memory_logs.h"

#include <string.h>

#include "bdev/lvol/memory_log.h"

#define NOTES_MAX 128

bool has_memory_logs;
uint64_t memory_logs_found;

/* A crash can leave one that nothing points to, so the oldest is used again. */
static struct file {
    bool exists;
    _Alignas(8) char bytes[sizeof(struct lvol_memory_log) + NOTES_MAX * sizeof(struct lvol_note)];
} files[3], at_crash[ARRAY_SIZE(files)];
static uint8_t boot, last_id;

static struct lvol_memory_log *log_in(struct file *file)
{
    return (struct lvol_memory_log *)file->bytes;
}

void memory_logs_start(bool enabled)
{
    has_memory_logs = enabled;
    for (size_t i = 0; i < ARRAY_SIZE(files); i++)
        files[i].exists = false;
}

void memory_logs_crash(void)
{
    if (has_memory_logs)
        memcpy(at_crash, files, sizeof(files));
}

/* Some power cuts hit only the drive, which then fails a flush. */
void memory_logs_restart(enum crash crash)
{
    if (!has_memory_logs)
        return;
    memcpy(files, at_crash, sizeof(files));
    if (crash == CRASH_POWER && pick(4)) {
        boot++;
        memory_logs_start(true);
    } else if (crash == CRASH_POWER) {
        lvol_memory_logs_doubt(NULL);
    }
}

bool memory_logs_are_in_doubt(void)
{
    for (size_t i = 0; i < ARRAY_SIZE(files); i++)
        if (files[i].exists && log_in(&files[i])->is_in_doubt)
            return true;
    return false;
}

bool lvol_pointer_is_current(const struct lvol_log_pointer *pointer)
{
    return pointer->boot[0] == boot;
}

struct lvol_memory_log *lvol_memory_log_create(const uuid_t store, uint32_t capacity)
{
    if (!has_memory_logs)
        return NULL;

    struct file *file = &files[++last_id % ARRAY_SIZE(files)];
    ASSERT(capacity <= NOTES_MAX);
    *file = (struct file){true};
    *log_in(file) = (struct lvol_memory_log){.capacity = capacity, .pointer = {{boot}, {last_id}}};
    return log_in(file);
}

struct lvol_memory_log *lvol_memory_log_find(const uuid_t store,
                                             const struct lvol_log_pointer *pointer)
{
    struct file *file = &files[pointer->id[0] % ARRAY_SIZE(files)];

    memory_logs_found++;
    return file->exists && log_in(file)->pointer.id[0] == pointer->id[0] ? log_in(file) : NULL;
}

void lvol_memory_log_close(const uuid_t store, struct lvol_memory_log *log, bool remove)
{
    if (log && remove)
        container_of(log, struct file, bytes)->exists = false;
}

void lvol_memory_logs_doubt(const uuid_t store)
{
    for (size_t i = 0; i < ARRAY_SIZE(files); i++)
        log_in(&files[i])->is_in_doubt = true;
}
